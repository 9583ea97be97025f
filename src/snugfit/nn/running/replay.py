"""Running a module again in the backward pass, and checking that it computed the same."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.nn.running.execution import Execution, SharedError, entered
from snugfit.nn.running.saved_tensors import is_ordinary
from snugfit.nn.training.snapshot import Snapshot, autocast_as_now

LEAST_STRIDE, _LEAST_SAMPLED = 256, 1024


class MismatchError(SharedError):
    """A module computed something else the second time. Its argument is the module's name."""

    def __str__(self) -> str:
        return f"{self.args[0] or 'the model'} computed something else when run again"


class Replay:
    """The generators, attributes, autocast and context variables that a module's call sees."""

    def __init__(self, execution: Execution, module: nn.Module) -> None:
        place, self._around = execution.device.place, execution.around_replay
        self.state, self.autocast = Snapshot(place, [module]), autocast_as_now(place.type)
        self._context = contextvars.copy_context()

    @contextmanager
    def reinstated(self) -> Iterator[Callable[..., Any]]:
        """Yields `call(function, *args, **kwargs)`. What is changed in this block is lost."""
        with self.state.reinstated():
            yield lambda *args, **kwargs: self._context.run(self._call, *args, **kwargs)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad(), self.autocast(), entered(self._around):
            return function(*args, **kwargs)


class Fingerprint(NamedTuple):
    form: tuple[torch.Size, torch.dtype, torch.device]
    values: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Fingerprint":
        """About a value of each row, each from another column."""
        form, count = (tensor.shape, tensor.dtype, tensor.device), tensor.numel()
        # Kernels save workspaces of bytes and seeds, which they need not fill.
        is_opaque = tensor.dtype in (torch.uint8, torch.uint64) or not tensor.ndim
        if not (is_ordinary(tensor) and count) or (is_opaque and not tensor.is_floating_point()):
            return cls(form, None)
        stride = min(max(*tensor.shape[-1:], LEAST_STRIDE, 0), count // _LEAST_SAMPLED) + 1
        places = torch.arange(0, count, stride, device=tensor.device)
        return cls(form, tensor.detach().take(places))


def match(first: list[Fingerprint], second: list[Fingerprint], eps: float) -> bool:
    """To the bit, as is usual, or else to rounding: a GPU adds some sums in any order."""
    if [each.form for each in first] != [each.form for each in second]:
        return False
    pairs = [
        (ours.values, theirs.values)
        for ours, theirs in zip(first, second, strict=True)
        if ours.values is not None and theirs.values is not None
    ]
    for device in {ours.device for ours, _ in pairs}:
        sides = zip(*(pair for pair in pairs if pair[0].device == device), strict=True)
        if not torch.equal(*(torch.cat([x.view(torch.uint8) for x in side]) for side in sides)):
            return all(_is_close(*pair, max(1e-5, 2 * eps)) for pair in pairs)
    return True


def _is_close(ours: Tensor, theirs: Tensor, share: float) -> bool:
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    return bool((ours - theirs).norm() <= share * ours.norm())

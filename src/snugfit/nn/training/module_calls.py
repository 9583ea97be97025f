"""A call of a module that another's loop makes, as a batch to plan for."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.nn.training.graph import leaves_of
from snugfit.nn.training.trees import map_tensors, tensors_in


class NoGradientError(InputError):
    """None of a call's outputs takes a gradient."""


class ModuleCall(NamedTuple):
    name: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # detached
    differentiable: tuple[bool, ...]  # which of their tensors were
    autocast: torch.dtype | None

    @classmethod
    def of(cls, name: str, arguments: Any, device_type: str) -> Self:
        is_cast = torch.is_autocast_enabled(device_type)
        return cls(
            name,
            map_tensors(Tensor.detach, arguments),
            tuple(each.requires_grad for each in tensors_in(arguments)),
            torch.get_autocast_dtype(device_type) if is_cast else None,
        )

    @property
    def form(self) -> object:
        """What calls that run the same graph have in common."""
        given = [*enumerate(self.arguments[0]), *self.arguments[1].items()]
        flags = {k: bool(x) if isinstance(x, int | float | None) else ... for k, x in given}
        return self.name, flags, self.differentiable, self.autocast


def surrogate_loss(model: nn.Module, call: ModuleCall, *, keeps_outputs: bool) -> Tensor:
    """It stands for the loop's own loss, which planning must not call.

    It is the module's loss, if that returns one. Otherwise it depends on all the outputs.
    """
    flags, module = iter(call.differentiable), model.get_submodule(call.name)

    def as_given(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_().clone() if next(flags) else tensor

    args, kwargs = map_tensors(as_given, call.arguments)
    kind = next(each.device.type for each in tensors_in(call.arguments))
    with torch.autocast(kind, call.autocast, call.autocast is not None, cache_enabled=False):
        outputs = [each for each in tensors_in(module(*args, **kwargs)) if each.requires_grad]
    if not outputs:
        raise NoGradientError
    terms = [each for each in outputs if not each.ndim]
    if leaves_of(*outputs) - leaves_of(*terms) or not terms:
        layers = (each for each in module.modules() if isinstance(each, nn.Linear))
        classes = {each.out_features for each in layers if each.out_features > each.in_features}
        terms += [_reduced(each, classes) for each in outputs if each.ndim]
    loss = torch.stack([each.float() for each in terms]).sum()
    vars(loss)["outputs"] = outputs * keeps_outputs
    return loss


def _reduced(output: Tensor, classes: set[int]) -> Tensor:
    if (width := output.shape[-1]) in classes:
        logits = output.reshape(-1, width)
        return F.cross_entropy(logits, torch.arange(len(logits), device=output.device) % width)
    values = torch.view_as_real(output) if output.is_complex() else output
    direction = torch.arange(values.shape[-1], device=output.device).cos().to(values.dtype)
    return ((values @ direction).float() - 1).square().mean()

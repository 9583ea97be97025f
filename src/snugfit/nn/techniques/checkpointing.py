"""Checkpointing: a block saves only its inputs, and runs again in the backward pass.

It saves the block's activations, and costs its forward pass. The second run sees the generators,
attributes and arguments as the first did, and changes none of them. A sample of each tensor that it
saves must match the first run's.
"""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.memory.arrays import Array
from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.timeline import Category, Timeline, operator_seconds
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.execution import Execution, SharedError
from snugfit.nn.running.saved_tensors import Unpack, first_of, is_ordinary, saving_by
from snugfit.nn.techniques.strategy import BlockTechnique
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.snapshot import Snapshot, autocast_as_now
from snugfit.nn.training.trees import map_tensors

_LEAST_SAMPLED, _LEAST_STRIDE = 1024, 256


class MismatchError(SharedError):
    """A block computed something else the second time."""


class Checkpointing(BlockTechnique):
    name, errors = "Checkpointing", (MismatchError,)

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        # cuDNN draws an RNN's dropout from a state that cannot be saved.
        blocks = frozenset(
            place
            for place, block in enumerate(workload.training.blocks.values())
            if not (workload.hardware.is_accelerator and any(map(_drops_out, block.modules())))
        )
        return [cls(blocks - workload.trace.unrepeatable)]

    @classmethod
    def prices(cls, workload: Workload, prediction: Prediction) -> dict[int, float]:
        trace, blocks = prediction.trace, prediction.trace.calls["block"]
        sizes = trace.storages["size"][trace.saves["storage"]] * trace.is_inner
        gains = np.bincount(trace.saves["call"], sizes, blocks.size)
        seconds, allowed = _forward_seconds(trace, workload), cls.options(workload)[0].blocks
        prices = {
            block: float(f"{seconds[blocks == block].sum() / gains[blocks == block].sum():.0e}")
            for block in blocks[:-1].tolist()
            if block in allowed and gains[blocks == block].any()
        }
        if blocks.size > 1 and (last := blocks[-2]) in prices:  # it is needed again at once
            prices[last] = max(prices.values())
        return prices

    def price(self, timeline: Timeline) -> None:
        trace, saves, calls = timeline.trace, timeline.trace.saves, timeline.trace.calls
        again = timeline.calls_of(self.blocks) & (calls["needed"] <= calls["released"])
        theirs, timeline.recomputed = again[saves["call"]], again
        timeline.kept_saves[theirs] = saves["is_input"][theirs]
        remade = saves[theirs & trace.is_inner]
        sizes, needed = trace.storages["size"][remade["storage"]], calls["needed"][remade["call"]]
        timeline.hold(Category.ACTIVATIONS, needed, remade["released"], sizes)
        timeline.hold(Category.WORKSPACE, 0, trace.end - 1, sizes.sum() / _LEAST_STRIDE)
        moments = calls["needed"][again]
        timeline.hold(Category.WORKSPACE, moments, moments, trace.passing_bytes[again])
        timeline.spend_each_pass(_forward_seconds(trace, timeline.workload)[again].sum())

    def apply(self, execution: Execution) -> None:
        execution.around_step.append(partial(self._wrapped, execution))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"checkpointing of {self.names(workload)}"

    @contextmanager
    def _wrapped(self, execution: Execution) -> Iterator[None]:
        with ExitStack() as stack:
            for place, (name, block) in enumerate(execution.training.blocks.items()):
                if place in self.blocks:
                    wrapper = partial(_checkpointed, execution, name, block)
                    stack.enter_context(wrapped_forward(block, wrapper))
            yield


def _drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.training and module.dropout > 0


def _forward_seconds(trace: Trace, workload: Workload) -> Array:
    """Of each call."""
    so_far = np.append(0, operator_seconds(trace, workload).cumsum())
    return so_far.take(trace.calls["end"] + 1, mode="clip") - so_far[trace.calls["start"]]


def _checkpointed(
    execution: Execution,
    name: str,
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with saving_by(_Replay(execution, name, block, forward, (args, kwargs)).promise):
        return forward(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _Input:
    unpack: Unpack
    requires_grad: bool


class _Sample(NamedTuple):
    form: tuple[torch.Size, torch.dtype, torch.device]
    values: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor) -> "_Sample":
        """About a value of each row, each from another column."""
        form, count = (tensor.shape, tensor.dtype, tensor.device), tensor.numel()
        # Kernels save workspaces of bytes and seeds, which they need not fill.
        is_opaque = tensor.dtype in (torch.uint8, torch.uint64) or not tensor.ndim
        if not (is_ordinary(tensor) and count) or (is_opaque and not tensor.is_floating_point()):
            return cls(form, None)
        stride = min(max(*tensor.shape[-1:], _LEAST_STRIDE, 0), count // _LEAST_SAMPLED) + 1
        places = torch.arange(0, count, stride, device=tensor.device)
        return cls(form, tensor.detach().take(places))


class _AllRemade(BaseException):
    """The rest of the block saves nothing."""


class _Replay:
    def __init__(
        self,
        execution: Execution,
        name: str,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: Any,
    ) -> None:
        self._execution, self._name, self._forward = execution, name, forward
        self._pack, place = first_of(execution.claims), execution.device.place
        inputs: dict[Tensor, _Input] = {}  # attention asks whether its query is its key

        def saved(tensor: Tensor) -> _Input:
            if tensor not in inputs:
                inputs[tensor] = _Input(self._pack(tensor), tensor.requires_grad)
            return inputs[tensor]

        self._arguments = map_tensors(saved, arguments)
        self._state: Snapshot | None = Snapshot(place, [block])
        self._autocast, self._context = autocast_as_now(place.type), contextvars.copy_context()
        self._samples: list[_Sample] = []
        self._remade: list[Unpack | None] | None = None

    def promise(self, tensor: Tensor) -> Unpack:
        self._samples.append(_Sample.of(tensor))
        return _Promise(self, len(self._samples) - 1)

    def take(self, number: int) -> Unpack:
        if self._remade is None:
            self._remade = self._run_again()
        unpack, self._remade[number] = self._remade[number], None
        assert unpack is not None
        return unpack

    def _run_again(self) -> list[Unpack | None]:
        remade, samples, loaded = list[Unpack | None](), list[_Sample](), dict[_Input, Tensor]()

        def collect(tensor: Tensor) -> Unpack:
            samples.append(_Sample.of(tensor))
            remade.append(self._pack(tensor))
            if len(remade) == len(self._samples):
                raise _AllRemade
            return _never

        def load(each: _Input) -> Tensor:
            if each not in loaded:
                loaded[each] = each.unpack().detach().requires_grad_(each.requires_grad)
            return loaded[each]

        (args, kwargs), self._arguments = map_tensors(load, self._arguments, _Input), None
        state, self._state, first = self._state, None, self._samples
        assert state is not None
        with (
            state.reinstated(),
            torch.enable_grad(),
            self._autocast(),
            saving_by(collect),
            suppress(_AllRemade),
        ):
            self._context.run(self._forward, *args, **kwargs)
        self._samples = []
        if _match(first, samples, self._execution.workload.trace.eps):
            return remade
        self._execution.fail(MismatchError(f"{self._name} computed something else when run again"))
        forms = (each.form for each in first)
        return [partial(torch.zeros, shape, dtype=kind, device=on) for shape, kind, on in forms]


class _Promise:
    """It holds its tensor from the first use on, so that autograd frees that as usual."""

    def __init__(self, replay: _Replay, number: int) -> None:
        self._replay, self._number = replay, number
        self._unpack: Unpack | None = None

    def __call__(self) -> Tensor:
        self._unpack = self._unpack or self._replay.take(self._number)
        return self._unpack()


def _match(first: list[_Sample], second: list[_Sample], eps: float) -> bool:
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


def _never() -> Tensor:
    raise RuntimeError("A checkpointed block cannot run a backward pass of its own.")

"""Checkpointing: a block saves only its inputs, and runs again in the backward pass.

It saves the block's activations, and costs its forward pass. The second run sees the generators,
attributes and arguments as the first did, and changes none of them. A sample of each tensor that it
saves must match the first run's.

Selective checkpointing also keeps the results of matrix products, and dropout masks, so that only
the cheap operators run again.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.memory.arrays import Array
from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.timeline import Category, StepTimeline, operator_seconds
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.products import Products
from snugfit.nn.running.replay import LEAST_STRIDE, Fingerprint, MismatchError, Replay, match
from snugfit.nn.running.saved_tensors import Unpack, first_of, saving_by
from snugfit.nn.techniques.strategy import BlockTechnique
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.trees import map_tensors


class Checkpointing(BlockTechnique):
    name, errors = "Checkpointing", (MismatchError,)
    keeps_products: ClassVar[bool] = False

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
        signs = trace.is_inner - 1.0 * cls.keeps_products * trace.saves["is_product"]
        sizes = trace.storages["size"][trace.saves["storage"]] * signs
        gains = np.bincount(trace.saves["call"], sizes, blocks.size)
        seconds, allowed = cls._seconds(trace, workload), cls.options(workload)[0].blocks
        prices = {
            block: float(f"{seconds[blocks == block].sum() / gains[blocks == block].sum():.0e}")
            for block in blocks[:-1].tolist()
            if block in allowed and gains[blocks == block].sum() > 0
        }
        if blocks.size > 1 and (last := blocks[-2]) in prices:  # it is needed again at once
            prices[last] = max(prices.values())
        return prices

    def price(self, timeline: StepTimeline) -> None:
        trace, saves, calls = timeline.trace, timeline.trace.saves, timeline.trace.calls
        again = timeline.calls_of(self.blocks) & (calls["needed"] <= calls["released"])
        again &= ~timeline.recomputed
        theirs, timeline.recomputed = again[saves["call"]], timeline.recomputed | again
        kept = saves["is_input"] | (saves["is_product"] & self.keeps_products)
        timeline.kept_saves[theirs] = kept[theirs]
        timeline.allocation_counts += trace.made_in(again) * trace.storages["count"]
        remade = saves[theirs & trace.is_inner]
        sizes, needed = trace.storages["size"][remade["storage"]], calls["needed"][remade["call"]]
        timeline.hold(Category.ACTIVATIONS, needed, remade["released"], sizes)
        timeline.hold(Category.WORKSPACE, 0, trace.end - 1, sizes.sum() / LEAST_STRIDE)
        moments = calls["needed"][again]
        timeline.hold(Category.WORKSPACE, moments, moments, trace.passing_bytes[again])
        timeline.spend_each_pass(self._seconds(trace, timeline.workload)[again].sum())

    def apply(self, execution: Execution) -> None:
        """A block that is checkpointed already stays as it is."""
        blocks = self.blocks - execution.checkpointed
        execution.checkpointed |= blocks
        execution.around_step.append(partial(self._wrapped, execution, blocks))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"checkpointing of {self.names(workload)}"

    @classmethod
    def _seconds(cls, trace: Trace, workload: Workload) -> Array:
        """Of running each call again."""
        is_kept = trace.operators["is_product"] & cls.keeps_products
        so_far = np.append(0, (operator_seconds(trace, workload) * ~is_kept).cumsum())
        return so_far.take(trace.calls["end"] + 1, mode="clip") - so_far[trace.calls["start"]]

    @contextmanager
    def _wrapped(self, execution: Execution, blocks: frozenset[int]) -> Iterator[None]:
        with ExitStack() as stack:
            for place, (name, block) in enumerate(execution.training.blocks.items()):
                if place in blocks:
                    wrapper = partial(_checkpointed, execution, name, block, self.keeps_products)
                    stack.enter_context(wrapped_forward(block, wrapper))
            yield


class SelectiveCheckpointing(Checkpointing):
    name, keeps_products = "Selective checkpointing", True

    @classmethod
    def beside(cls, chosen: Mapping[Any, set[int]]) -> Self:
        return cls(frozenset(chosen[cls].difference(chosen.get(Checkpointing, ()))))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"recomputing all but the matrix products in {self.names(workload)}"


def _drops_out(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.training and module.dropout > 0


def _checkpointed(
    execution: Execution,
    name: str,
    block: nn.Module,
    keeps_products: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    products = Products() if keeps_products else None
    checkpoint = _CheckpointedCall(execution, name, block, forward, (args, kwargs), products)
    noting = products.noted(first_of(execution.claims)) if products else nullcontext()
    with saving_by(checkpoint.promise), noting:
        return forward(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _Input:
    unpack: Unpack
    requires_grad: bool


class _AllRemade(BaseException):
    """The rest of the block saves nothing."""


class _CheckpointedCall:
    def __init__(
        self,
        execution: Execution,
        name: str,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: Any,
        products: Products | None,
    ) -> None:
        self._execution, self._name, self._forward = execution, name, forward
        self._pack, self._products = first_of(execution.claims), products
        inputs: dict[Tensor, _Input] = {}  # attention asks whether its query is its key

        def saved(tensor: Tensor) -> _Input:
            if tensor not in inputs:
                inputs[tensor] = _Input(self._pack(tensor), tensor.requires_grad)
            return inputs[tensor]

        self._arguments = map_tensors(saved, arguments)
        self._replay: Replay | None = Replay(execution, block)
        self._samples: list[Fingerprint] = []
        self._remade: list[Unpack | None] | None = None

    def promise(self, tensor: Tensor) -> Unpack:
        self._samples.append(Fingerprint.of(tensor))
        if self._products:
            self._products.need_all_so_far()
        return _Promise(self, len(self._samples) - 1)

    def take(self, number: int) -> Unpack:
        if self._remade is None:
            self._remade = self._run_again()
        unpack, self._remade[number] = self._remade[number], None
        assert unpack is not None
        return unpack

    def _run_again(self) -> list[Unpack | None]:
        remade, samples, loaded = list[Unpack | None](), list[Fingerprint](), dict[_Input, Tensor]()

        def collect(tensor: Tensor) -> Unpack:
            samples.append(Fingerprint.of(tensor))
            remade.append(self._pack(tensor))
            if len(remade) == len(self._samples):
                raise _AllRemade
            return _never

        def load(each: _Input) -> Tensor:
            if each not in loaded:
                loaded[each] = each.unpack().detach().requires_grad_(each.requires_grad)
            return loaded[each]

        (args, kwargs), self._arguments = map_tensors(load, self._arguments, _Input), None
        replay, self._replay, first = self._replay, None, self._samples
        assert replay is not None
        reusing = self._products.reused() if self._products else nullcontext()

        def run() -> None:
            with reusing, saving_by(collect), suppress(_AllRemade):
                self._forward(*args, **kwargs)

        with replay.reinstated() as call:
            call(run)
        self._samples = []
        if match(first, samples, self._execution.workload.trace.eps):
            return remade
        self._execution.fail(MismatchError(self._name))
        forms = (each.form for each in first)
        return [partial(torch.zeros, shape, dtype=kind, device=on) for shape, kind, on in forms]


class _Promise:
    """It holds its tensor from the first use on, so that autograd frees that as usual."""

    def __init__(self, checkpoint: _CheckpointedCall, number: int) -> None:
        self._checkpoint, self._number = checkpoint, number
        self._unpack: Unpack | None = None

    def __call__(self) -> Tensor:
        self._unpack = self._unpack or self._checkpoint.take(self._number)
        return self._unpack()


def _never() -> Tensor:
    raise RuntimeError("A checkpointed block cannot run a backward pass of its own.")

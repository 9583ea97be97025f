"""Offloaded activations: what a block saves waits in the slower tier for the backward pass.

It saves those tensors, and costs a write and a read of each. Of a block that is checkpointed too,
it takes the inputs.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.timeline import Category, Timeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.tier import LEAST_BYTES, TierFullError
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.saved_tensors import Unpack
from snugfit.nn.techniques.strategy import BlockTechnique
from snugfit.nn.tracing.operators import strided
from snugfit.nn.tracing.trace import OUTSIDE
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.trees import tensors_in


class ActivationOffload(BlockTechnique):
    name, errors, only_moves_data = "Offloaded activations", (TierFullError,), True

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        group, blocks = workload.training.group, range(len(workload.training.blocks))
        return [] if group.is_sharded or group.is_pipeline else [cls(frozenset([*blocks, OUTSIDE]))]

    @classmethod
    def prices(cls, workload: Workload, prediction: Prediction) -> dict[int, float]:
        """The earlier a block runs, the longer its activations are away."""
        blocks = prediction.trace.calls["block"].tolist()
        return dict.fromkeys(blocks, 2 / workload.hardware.transfer)

    def price(self, timeline: Timeline) -> None:
        trace, saves = timeline.trace, timeline.trace.saves
        sizes = trace.storages["size"][saves["storage"]]
        moved = timeline.kept_saves & timeline.calls_of(self.blocks)[saves["call"]]
        moved &= sizes >= LEAST_BYTES
        timeline.kept_saves &= ~moved
        saves, sizes = saves[moved], sizes[moved]
        timeline.hold(Category.ACTIVATIONS, saves["needed"], saves["released"], sizes)
        if timeline.hardware.is_accelerator:  # the one that is on its way
            timeline.hold(
                Category.WORKSPACE, trace.backward_start, trace.end - 1, sizes.max(initial=0)
            )
        timeline.offload(sizes, 2 * timeline.passes)

    def apply(self, execution: Execution) -> None:
        offload = _Offload(execution, self.blocks)
        execution.claims.append(offload.claim)
        execution.around_step.append(offload.step)
        execution.around_forward.append(offload.forward)

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"activations {workload.hardware.tier} for {self.names(workload)}"


class _Offload:
    """A storage moves whole and once, however many views of it are saved."""

    def __init__(self, execution: Execution, blocks: frozenset[int]) -> None:
        self._training, self._device, self._blocks = execution.training, execution.device, blocks
        self._is_on, self._staying = False, set[int]()
        self._moved = weakref.WeakKeyDictionary[object, tuple[int, Callable[[], Any]]]()

    @contextmanager
    def step(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._device.tier.forget_stashes)
            for place, block in enumerate(self._training.blocks.values()):
                stack.enter_context(wrapped_forward(block, functools.partial(self._run, place)))
            yield

    @contextmanager
    def forward(self, batch: Any) -> Iterator[None]:
        self._device.tier.forget_stashes()
        with internals.as_plain_tensors():
            held = [*self._training.weights(), *self._training.model.buffers(), *tensors_in(batch)]
            self._staying = set(map(internals.storage_key, strided(held)))
        with self._switched(OUTSIDE):
            yield

    def claim(self, tensor: Tensor) -> Unpack | None:
        storage, place = tensor.untyped_storage(), self._device.place
        if not self._is_on or storage.nbytes() < LEAST_BYTES or tensor.device != place:
            return None
        if internals.storage_key(tensor) in self._staying or tensor.is_conj() or tensor.is_neg():
            return None
        version, earlier = self._moved.get(storage, (None, lambda: None))
        load = earlier() if version == internals.version(tensor) else None
        if not load:
            data = torch.empty(0, dtype=torch.uint8, device=place).set_(storage)
            load = _Once(self._device.tier.stash(data))
            self._moved[storage] = internals.version(tensor), weakref.ref(load)
        empty, view = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())
        return lambda: empty.new_empty(0).set_(load().untyped_storage(), *view)

    def _run(self, place: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._switched(place):
            return forward(*args, **kwargs)

    @contextmanager
    def _switched(self, block: int) -> Iterator[None]:
        before, self._is_on = self._is_on, block in self._blocks
        try:
            yield
        finally:
            self._is_on = before


class _Once:
    def __init__(self, load: Callable[[], Tensor]) -> None:
        self._load, self._loaded = load, list[Tensor]()

    def __call__(self) -> Tensor:
        self._loaded = self._loaded or [self._load()]
        return self._loaded[0]

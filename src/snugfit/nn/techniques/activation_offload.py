"""Offloaded activations: what a block saves waits in the slower tier for the backward pass.

It saves those tensors, and costs a write and a read of each. Of a block that is checkpointed too,
it takes the inputs.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from torch import Tensor

from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.tier import LEAST_BYTES, TierFullError
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.saved_tensors import Unpack
from snugfit.nn.techniques.strategy import BlockTechnique
from snugfit.nn.tracing.trace import OUTSIDE
from snugfit.nn.training.blocks import wrapped_forward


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

    def price(self, timeline: StepTimeline) -> None:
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
        execution.around_forward.append(functools.partial(offload.switched, OUTSIDE))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"activations {workload.hardware.tier} for {self.names(workload)}"


class _Offload:
    def __init__(self, execution: Execution, blocks: frozenset[int]) -> None:
        self._training, self._stashes, self._blocks = execution.training, execution.stashes, blocks
        self._is_on = False

    @contextmanager
    def step(self) -> Iterator[None]:
        with ExitStack() as stack:
            for place, block in enumerate(self._training.blocks.values()):
                stack.enter_context(wrapped_forward(block, functools.partial(self._run, place)))
            yield

    def claim(self, tensor: Tensor) -> Unpack | None:
        return self._stashes.stash(tensor) if self._is_on else None

    @contextmanager
    def switched(self, block: int) -> Iterator[None]:
        before, self._is_on = self._is_on, block in self._blocks
        try:
            yield
        finally:
            self._is_on = before

    def _run(self, place: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.switched(place):
            return forward(*args, **kwargs)

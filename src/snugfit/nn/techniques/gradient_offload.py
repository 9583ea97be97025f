"""Offloaded gradients: each goes to the slower tier as soon as the backward pass has made it.

It saves the gradients, and costs a write and a read of them in each pass. No weight changes before
the last has arrived, so a step that fails can start again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

from snugfit.nn import internals
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.tier import LEAST_BYTES, SLICE_BYTES, TierFullError
from snugfit.nn.running.execution import Execution
from snugfit.nn.techniques.sliced_update import SlicedUpdate
from snugfit.nn.techniques.strategy import Strategy, Technique


class GradientOffload(Technique):
    name, errors, only_moves_data = "Offloaded gradients", (TierFullError,), True

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        training = workload.training
        causes = {
            "the loop, which may clip them,": training.hosting,
            "the exchange between processes": training.group.size > 1,
            "a hook": any(map(internals.post_accumulate_hooks, training.weights())),
        }
        return next((f"{each} needs all the gradients" for each in causes if causes[each]), None)

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        can_move = workload.hardware.can_store and not workload.trace.sparse_bytes_per_row
        return [cls()] * (can_move and not SlicedUpdate.obstacle(workload))

    def suits(self, strategy: Strategy, workload: Workload) -> bool:
        return SlicedUpdate in strategy.kinds

    def price(self, timeline: StepTimeline) -> None:
        sizes = timeline.workload.sizes
        moved = timeline.kept_gradients & (sizes >= LEAST_BYTES)
        timeline.kept_gradients &= ~moved
        timeline.offload(sizes[moved], 2 * timeline.passes)
        piece = sizes[moved].max(initial=0).clip(max=SLICE_BYTES)
        timeline.hold(Category.WORKSPACE, timeline.trace.backward_start, timeline.trace.end, piece)

    def apply(self, execution: Execution) -> None:
        execution.around_step.append(partial(_hooked, execution))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"gradients {workload.hardware.tier}"


@contextmanager
def _hooked(execution: Execution) -> Iterator[None]:
    offload, place = execution.gradients.offload, execution.device.place
    with ExitStack() as hooks:
        with internals.as_plain_tensors():
            for weight in execution.training.weights():
                if weight.requires_grad and weight.nbytes >= LEAST_BYTES and weight.device == place:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(offload))
        yield

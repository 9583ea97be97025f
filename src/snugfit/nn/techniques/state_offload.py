"""The optimizer's state lies in the slower tier, and the update fetches a slice at a time.

It saves the state, and costs a read and a write of it in each step.
"""

from collections.abc import Iterator
from typing import Any, Self

from snugfit.memory.arrays import Array
from snugfit.nn.costs.timeline import StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.tier import LEAST_BYTES, TierFullError
from snugfit.nn.running.execution import Execution
from snugfit.nn.techniques.sliced_update import SlicedUpdate
from snugfit.nn.techniques.strategy import Strategy, Technique


class StateOffload(Technique):
    name, errors = "Offloaded optimizer state", (TierFullError,)
    only_moves_data, acts_on_passes, is_lasting = True, False, True

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        can_move = workload.hardware.can_store and _is_large(workload).any()
        return [cls()] * bool(can_move and not SlicedUpdate.obstacle(workload))

    def suits(self, strategy: Strategy, workload: Workload) -> bool:
        return SlicedUpdate in strategy.kinds

    def price(self, timeline: StepTimeline) -> None:
        moved = timeline.kept_state & _is_large(timeline.workload)
        timeline.kept_state &= ~moved
        timeline.offload(timeline.workload.optimizer.state[moved], 2)

    def apply(self, execution: Execution) -> None:
        weights = zip(execution.training.weights(), execution.workload.sizes, strict=True)
        execution.offloaded_state.update(each for each, size in weights if size >= LEAST_BYTES)

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"optimizer state {workload.hardware.tier}"


def _is_large(workload: Workload) -> Array:
    return (workload.sizes >= LEAST_BYTES) & (workload.optimizer.state >= workload.sizes)

"""Control of fragmentation: what a step frees does not count against the limit.

malloc's heap reuses memory without page faults, but holds more than is alive, and by how much
cannot be foreseen. Either tensors are kept out of it, which costs a fault for each of their pages.
Or it is trimmed before any operator that would pass the predicted peak, which costs a look at each.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from snugfit.memory.heap import Heap
from snugfit.memory.limits import MB
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.hardware import TENSORS_USE_GLIBC
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.trimming import Trimming
from snugfit.nn.techniques.strategy import Technique

_THRESHOLD = 2**16
_SLACK = 24 * MB  # of huge pages that are partly used, and of small blocks, between two trims
_FAULTS_LEFT, _SECONDS_TO_LOOK = 0.15, 3e-5


@dataclass(frozen=True)
class AllocatorControl(Technique):
    name, only_moves_data, acts_on_passes = "Control of malloc", True, False
    trims: bool = False

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        training = workload.training
        may_trim = not (training.compile or training.group.is_sharded or training.group.is_pipeline)
        options = [cls(trims=True)] * may_trim + [cls()]
        return options * (TENSORS_USE_GLIBC and not workload.hardware.is_accelerator)

    def joined(self, other: Self) -> Self:
        return other if self.trims else self

    def price(self, timeline: StepTimeline) -> None:
        timeline.mmap_threshold = _THRESHOLD
        if self.trims:
            timeline.is_trimmed, timeline.fault_share = True, _FAULTS_LEFT
            timeline.hold_always(Category.WORKSPACE, _SLACK)
            copied = timeline.trace.operators["copied"]
            timeline.hold(
                Category.WORKSPACE, moments := copied.nonzero()[0], moments, copied[moments]
            )
            timeline.spend_each_pass(_SECONDS_TO_LOOK * timeline.operator_count)

    def apply(self, execution: Execution) -> None:
        (heap := Heap()).keep_below(_THRESHOLD)
        execution.lasting.callback(heap.keep_below, None)
        if self.trims:
            trimming = Trimming(heap, lambda: execution.peak - _SLACK)
            execution.around_step.append(trimming.applied)
            execution.between_passes.append(trimming.applied)
            execution.before_backward.append(trimming.apply_in_backward)

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        if self.trims:
            yield "malloc gives back freed memory whenever the peak is near"
        else:
            yield f"malloc gives back freed blocks of {_THRESHOLD // 1024}KiB or more at once"

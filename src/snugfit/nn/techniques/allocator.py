"""Control of fragmentation: tensors from some size on are kept out of malloc's heap.

The heap reuses memory without page faults, but holds more than is alive, and by how much cannot be
foreseen. A low threshold saves that, and costs the faults.
"""

from collections.abc import Iterator
from typing import Any, Self

from snugfit.memory.heap import IS_GLIBC, Heap
from snugfit.nn.costs.timeline import Timeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.execution import Execution
from snugfit.nn.techniques.strategy import Technique

_THRESHOLD = 2**16


class MmapThreshold(Technique):
    name, only_moves_data, acts_on_passes = "A lower threshold for malloc", True, False

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        return [cls()] * (IS_GLIBC and not workload.hardware.is_accelerator)

    def price(self, timeline: Timeline) -> None:
        timeline.mmap_threshold = _THRESHOLD

    def apply(self, execution: Execution) -> None:
        (heap := Heap()).keep_below(_THRESHOLD)
        execution.lasting.callback(heap.keep_below, None)

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"malloc gives back freed blocks of {_THRESHOLD // 1024}KiB or more at once"

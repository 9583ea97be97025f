"""What one step holds at each moment, and how long it takes. Techniques make entries in it."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.memory.heap import USUAL_THRESHOLD
from snugfit.nn.costs.workload import Workload
from snugfit.nn.tracing.trace import NEVER, Trace, held


class Category(IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER_STATE = 2
    ACTIVATIONS = 3
    WORKSPACE = 4


class Allocations(NamedTuple):
    kinds: Array
    starts: Array
    ends: Array
    sizes: Array

    def totals(self, chosen: Array | float = 1.0) -> Array:
        """At each moment."""
        return held(self.starts, self.ends, self.sizes * chosen, int(self.ends.max()) + 1)


class StepTimeline:
    """It starts as the plain step's. A technique strikes out what it takes over."""

    def __init__(self, workload: Workload, trace: Trace) -> None:
        """`trace` is of one micro-batch."""
        self.workload, self.hardware, self.trace = workload, workload.hardware, trace
        self.passes, self.seconds = -(-workload.rows // trace.rows), 0.0
        self.offloaded_bytes = 0.0
        self.accumulates = workload.training.accumulates
        self.has_gradient = trace.weights["ready"] != NEVER
        self.has_gradient |= trace.weights["trainable"] & self.accumulates  # from other calls
        self.is_updated = workload.optimizer.updated & self.has_gradient
        # What stays on the device: of the saves, and of each weight.
        self.rewrite(trace)
        self.kept_weights = np.ones_like(self.is_updated)
        self.kept_gradients, self.kept_state = self.has_gradient.copy(), self.is_updated.copy()
        self.updated_here = self.is_updated.copy()  # or else by the host
        self.updated_whole = True
        self.recomputed = np.zeros(trace.calls.size, bool)
        self.mmap_threshold, self.fault_share = USUAL_THRESHOLD, 1.0  # of what is mapped
        self.is_trimmed = False
        self.operator_count = trace.end  # that a pass runs
        self._entries: list[Array] = []

    def rewrite(self, trace: Trace) -> None:
        """Before any other entry is made."""
        self.trace, self.allocation_counts = trace, trace.storages["count"].copy()
        self.kept_saves = ~(trace.saves["is_input"] | trace.saves["is_product"])

    def hold(self, kind: Any, start: Any, end: Any, size: Any) -> None:
        """Each argument is one value or an array."""
        entry = np.empty((4, np.broadcast(kind, start, end, size).size))
        entry[0], entry[1], entry[2], entry[3] = kind, start, end, size
        self._entries.append(entry)

    def hold_always(self, kind: Category, size: Any) -> None:
        self.hold(kind, 0, self.trace.end, size)

    def offload(self, sizes: Array, transfers: float) -> None:
        """They wait in the slower tier, and cross to or from it so many times in a step."""
        self.offloaded_bytes += self.hardware.in_the_tier(sizes)
        self.seconds += transfers * sizes.sum() / self.hardware.transfer

    def spend_each_pass(self, seconds: float) -> None:
        self.seconds += self.passes * seconds

    def calls_of(self, blocks: frozenset[int]) -> Array:
        return np.array([block in blocks for block in self.trace.calls["block"].tolist()])

    def allocations(self) -> Allocations:
        entries = np.concatenate(self._entries, axis=1)
        (kinds, starts, ends), sizes = entries[:3].astype(int), entries[3]
        return Allocations(
            kinds, starts, np.maximum(ends, starts - 1), self.hardware.rounded(sizes)
        )

    def last_uses(self) -> Array:
        """Of each storage, given the saves that are kept."""
        ends, kept = self.trace.storages["died"].copy(), self.trace.saves[self.kept_saves]
        np.maximum.at(ends, kept["storage"], kept["released"])
        return ends


def operator_seconds(trace: Trace, workload: Workload) -> Array:
    operators, hardware = trace.operators, workload.hardware
    traffic = operators["traffic"] + operators["fixed_traffic"]
    arithmetic = operators["flops"] / hardware.flops
    return arithmetic + traffic / hardware.bandwidth + hardware.operator_seconds

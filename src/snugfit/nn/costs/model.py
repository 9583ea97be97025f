"""A step's memory and time under some techniques, from a trace."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from snugfit.memory.heap import USUAL_THRESHOLD
from snugfit.nn.costs.timeline import Allocations, Category, StepTimeline, operator_seconds
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.hardware import TENSORS_USE_GLIBC
from snugfit.nn.tracing.trace import NEVER, Trace

# A heap's size over the most that was alive in it.
_USUAL_GROWTH, _WORST_GROWTH = 1.35, 2.0
# glibc seldom gives an aligned block the hole of one of its own size, so a small heap grows more.
_STRANDED_BLOCKS = 32
_WORST_CACHE_GROWTH = 1.08  # of an accelerator's caching allocator
_SPARSE_TEMPORARIES = 3


class Priced(Protocol):
    def price(self, timeline: StepTimeline) -> None: ...


class Prediction(NamedTuple):
    """Bytes are for tensors alone, without the rest of the process."""

    trace: Trace  # of one micro-batch
    allocations: Allocations
    likely: float  # of the peak
    worst: float
    is_certain: bool  # as far as any strategy's peak can be
    seconds: float
    offloaded_bytes: float
    is_trimmed: bool  # so the heap grows until it is trimmed

    @property
    def moment(self) -> int:
        """Of the peak."""
        return int(self.allocations.totals().argmax())

    @property
    def growth(self) -> float:
        """The most that the allocator takes for one more byte of tensors."""
        return 1 if self.is_certain else _WORST_GROWTH

    @property
    def saved_bytes(self) -> int:
        """What the forward pass leaves on the device for the backward pass."""
        return self.held_at(self.trace.backward_start)[Category.ACTIVATIONS]

    def at_the_peak(self) -> dict[Category, int]:
        return self.held_at(self.moment)

    def held_at(self, moment: int) -> dict[Category, int]:
        kinds, starts, ends, sizes = self.allocations
        found = np.bincount(kinds, sizes * ((starts <= moment) & (moment <= ends)), len(Category))
        return {kind: int(found[kind]) for kind in Category}


def predict(workload: Workload, trace: Trace, techniques: Iterable[Priced] = ()) -> Prediction:
    timeline = StepTimeline(workload, trace)
    for each in techniques:
        each.price(timeline)
    _price_passes(timeline)
    workload.training.group.price(timeline)
    _price_weights(timeline)
    allocations = timeline.allocations()
    if workload.hardware.is_accelerator:
        likely = allocations.totals().max()
        peaks = likely, likely * _WORST_CACHE_GROWTH, True
    else:
        peaks = _resident_peaks(allocations, timeline.mmap_threshold)
    costs = timeline.seconds, timeline.offloaded_bytes
    return Prediction(timeline.trace, allocations, *peaks, *costs, timeline.is_trimmed)


def _price_passes(timeline: StepTimeline) -> None:
    trace, storages = timeline.trace, timeline.trace.storages
    kinds = np.where(
        storages["born"] < trace.backward_start, Category.ACTIVATIONS, Category.WORKSPACE
    )
    kinds[storages["is_gradient"]] = Category.GRADIENTS
    timeline.hold(kinds, storages["born"], timeline.last_uses(), storages["size"])
    moments = np.flatnonzero(trace.operators["scratch"])
    timeline.hold(Category.WORKSPACE, moments, moments, trace.operators["scratch"][moments])
    is_mapped = storages["size"] >= timeline.mmap_threshold
    mapped = (storages["size"] * timeline.allocation_counts)[is_mapped].sum() * timeline.fault_share
    timeline.spend_each_pass(
        operator_seconds(trace, timeline.workload).sum() + mapped / timeline.hardware.fresh_bytes
    )


def _price_weights(timeline: StepTimeline) -> None:
    """With their gradients, state and update, as far as no technique has taken those over."""
    trace, (_, _, hardware, use, sizes) = timeline.trace, timeline.workload
    timeline.hold_always(Category.WEIGHTS, sizes[timeline.kept_weights])
    timeline.hold_always(Category.OPTIMIZER_STATE, use.state[timeline.kept_state])
    kept, updated = timeline.kept_gradients, timeline.is_updated
    since = 0 if timeline.passes > 1 or timeline.accumulates else trace.weights["ready"][kept] + 1
    timeline.hold(Category.GRADIENTS, since, trace.end, sizes[kept])
    others = sizes[kept & (trace.weights["ready"] == NEVER) & (sizes >= timeline.mmap_threshold)]
    timeline.seconds += timeline.fault_share * others.sum() / hardware.fresh_bytes  # of other calls
    sparse = trace.sparse_bytes_per_row * timeline.workload.rows
    timeline.hold_always(Category.GRADIENTS, 2 * sparse)  # adding to one copies it
    timeline.hold(Category.WORKSPACE, trace.end, trace.end, _SPARSE_TEMPORARIES * sparse)
    timeline.seconds += 4 * (sizes + use.state)[updated].sum() / hardware.bandwidth
    if timeline.updated_whole:
        temporaries = use.temporaries(sizes[timeline.updated_here])
        timeline.hold(Category.WORKSPACE, trace.end, trace.end, temporaries)
        mapped = sizes[timeline.updated_here & (sizes >= timeline.mmap_threshold)].sum()
        timeline.seconds += (use.of_one + use.of_all) * mapped / hardware.fresh_bytes


def _resident_peaks(allocations: Allocations, threshold: int) -> tuple[float, float, bool]:
    """Malloc's heap holds more than is alive, and by how much cannot be foreseen."""
    is_small, is_freed = allocations.sizes < threshold, allocations.kinds != Category.WEIGHTS
    # Other allocators than glibc's may keep a freed block of any size.
    in_heap = is_freed & (is_small | (not TENSORS_USE_GLIBC))
    mapped, heap = (allocations.totals(each).max() for each in (~in_heap, in_heap))
    stranded = _STRANDED_BLOCKS * allocations.sizes[is_freed & is_small].max(initial=0)
    worst = mapped + max(_WORST_GROWTH * heap, heap + stranded)
    return mapped + _USUAL_GROWTH * heap, worst, threshold < USUAL_THRESHOLD

"""Control of fragmentation: tensors from some size on are kept out of malloc's heap.

The heap reuses memory without page faults, but holds more than is alive, and by how much cannot be
foreseen. A lower threshold saves that, and costs the faults. `memory.heap` applies it.
"""

import numpy as np

from snugfit.memory.heap import IS_GLIBC, USUAL_THRESHOLD
from snugfit.nn.ledger import Holdings, Kind, Ledger
from snugfit.nn.machine import Machine

TIGHTEST = 2**16
# A heap's size over the most that was alive in it.
_USUAL_GROWTH, _WORST_GROWTH = 1.35, 2.0
# glibc seldom gives an aligned block the hole of one of its own size, so a small heap grows more.
_STRANDED_BLOCKS = 32
_WORST_CUDA_GROWTH = 1.08


def thresholds(machine: Machine) -> list[int | None]:
    """The tightest first."""
    return [TIGHTEST, USUAL_THRESHOLD] if IS_GLIBC and not machine.is_cuda else [None]


def account(ledger: Ledger) -> None:
    sizes = ledger.trace.storages["size"]
    fresh = sizes[sizes >= (ledger.mix.heap_below or USUAL_THRESHOLD)].sum()
    ledger.spend_each_pass(fresh / ledger.machine.fresh_bytes)


def peaks(ledger: Ledger, holdings: Holdings) -> tuple[float, float]:
    """What the process will likely hold for these tensors, and the most that it may."""
    if ledger.machine.is_cuda:
        peak = ledger.timeline(holdings).max()
        return peak, peak * _WORST_CUDA_GROWTH
    in_heap = holdings.sizes < (ledger.mix.heap_below or USUAL_THRESHOLD)
    in_heap &= holdings.kinds != Kind.WEIGHTS
    mapped, heap = (np.max(ledger.timeline(holdings, each)) for each in (~in_heap, in_heap))
    stranded = _STRANDED_BLOCKS * holdings.sizes[in_heap].max(initial=0)
    return mapped + _USUAL_GROWTH * heap, mapped + max(_WORST_GROWTH * heap, heap + stranded)

"""Offloaded activations: what a block saves waits in the slower tier for the backward pass.

It saves those tensors, and costs a write and a read of each.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from snugfit.nn.ledger import Kind, Ledger
from snugfit.nn.techniques.saving import Unpack
from snugfit.nn.tiers.tier import LEAST_BYTES, Stashed, Tier


def account(ledger: Ledger) -> None:
    if not ledger.mix.offloaded:
        return
    trace, saves = ledger.trace, ledger.trace.saves
    sizes = trace.storages["size"][saves["storage"]]
    moved = ledger.kept_saves & ledger.calls_of(ledger.mix.offloaded)[saves["call"]]
    moved &= sizes >= LEAST_BYTES
    ledger.kept_saves &= ~moved
    ledger.hold(Kind.ACTIVATIONS, saves["needed"][moved], saves["released"][moved], sizes[moved])
    if ledger.machine.is_cuda:  # the one that is on its way
        ledger.hold(
            Kind.WORKSPACE, trace.backward_start, trace.end - 1, sizes[moved].max(initial=0)
        )
    ledger.spilled += sizes[moved].sum()
    ledger.spend_each_pass(seconds_for(ledger, sizes[moved].sum()))


def seconds_for(ledger: Ledger, size: float) -> float:
    return 2 * size / ledger.machine.transfer


class Offload:
    """For one pass. A storage moves whole and once, however many views of it are saved."""

    def __init__(self, tier: Tier, device: torch.device, staying: Iterable[Tensor]) -> None:
        self._tier, self._device = tier, device
        self._staying = {
            each.untyped_storage()._cdata for each in staying if each.layout == torch.strided
        }
        self._moved: weakref.WeakKeyDictionary[object, tuple[int, weakref.ref[_Moved]]]
        self._moved = weakref.WeakKeyDictionary()

    def claim(self, tensor: Tensor) -> Unpack | None:
        storage = tensor.untyped_storage()
        if storage.nbytes() < LEAST_BYTES or storage._cdata in self._staying:
            return None
        if tensor.device != self._device or tensor.is_conj() or tensor.is_neg():
            return None
        version, earlier = self._moved.get(storage, (None, lambda: None))
        moved = earlier() if version == tensor._version else None
        if not moved:
            data = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            moved = _Moved(self._tier.stash(data))
            self._moved[storage] = tensor._version, weakref.ref(moved)
        empty, view = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())
        return lambda: empty.new_empty(0).set_(moved.load().untyped_storage(), *view)


class _Moved:
    def __init__(self, stashed: Stashed) -> None:
        self._stashed = stashed
        self._loaded: Tensor | None = None

    def load(self) -> Tensor:
        if self._loaded is None:
            self._loaded = self._stashed.load()
        return self._loaded

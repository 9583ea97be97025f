"""Estimates of how many distinct keys each field has, in a fixed amount of memory."""

from typing import Any

import numpy as np

from snugfit.data.encoding.keys import Tokens
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact_kernel, inlined

_ONE, _NONE = np.uint64(1), np.uint64(2**64 - 1)
_RECENT = 512
_REGISTERS, _REGISTER_SHIFT = 2048, np.uint64(64 - 11)


class HyperLogLog:
    """A HyperLogLog sketch of each field's distinct keys: within about 2%, in 2KB a field."""

    def __init__(self, fields: int) -> None:
        self.registers = np.zeros((fields, _REGISTERS), np.uint8)

    def add(self, tokens: Tokens) -> None:
        _add_all(self.registers, *tokens[:3])

    def merge(self, other: "HyperLogLog") -> None:
        np.maximum(self.registers, other.registers, out=self.registers)

    def estimate(self, field: int) -> int:
        counts = np.bincount(self.registers[field])
        raw = 0.7209 * _REGISTERS**2 / (counts @ 0.5 ** np.arange(counts.size))
        is_sparse = counts[0] and raw < 2.5 * _REGISTERS
        return round(float(_REGISTERS * np.log(_REGISTERS / counts[0]) if is_sparse else raw))


@inlined
def note_key(registers: Array, field: Any, key: Any) -> None:
    """A register has one more than the longest run of zeros that its keys have after bit 0."""
    register = key >> _REGISTER_SHIFT
    rank = np.uint64(registers[field, register])
    while rank < 50 and (key >> _ONE) & ((_ONE << rank) - _ONE) == 0:
        rank += _ONE
        registers[field, register] = rank


@exact_kernel
def _add_all(registers: Array, keys: Array, fields: Array, bounds: Array) -> None:
    for place in range(fields.size):
        for key in keys[bounds[place] : bounds[place + 1]]:
            if key & _ONE:
                note_key(registers, fields[place], key)


class SmallestKeys:
    """A K-minimum-values sketch of the distinct keys of each hashed field.

    A model's width depends on this very estimate.
    """

    KEPT = 2048

    def __init__(self, fields: int) -> None:
        self._slots = np.full(fields, -1)
        self._smallest = np.empty((0, self.KEPT), np.uint64)

    def follows(self, fields: Array) -> Array:
        return self._slots[fields] >= 0

    def follow(self, fields: Array) -> None:
        self._slots[fields] = len(self._smallest) + np.arange(fields.size)
        self._smallest = np.vstack([self._smallest, np.full((fields.size, self.KEPT), _NONE)])

    def add(self, tokens: Tokens) -> None:
        """Note the keys of the fields that `follow` has named."""
        _keep_smallest(self._smallest, tokens.keys, self._slots[tokens.fields], tokens.bounds)

    def merge(self, other: "SmallestKeys") -> None:
        fields = np.flatnonzero(other._slots >= 0)
        self.add(Tokens.of_matrix(other._smallest[other._slots[fields]], fields))

    def estimate(self, field: int) -> int:
        smallest = self._smallest[self._slots[field]]
        if smallest[-1] == _NONE:
            return int(np.count_nonzero(smallest != _NONE))
        return round((self.KEPT - 1) * 2**64 / int(smallest[-1]))


@exact_kernel
def _keep_smallest(smallest: Array, keys: Array, slots: Array, bounds: Array) -> None:
    recent = np.zeros(_RECENT, np.uint64)
    for place in range(slots.size):
        if slots[place] >= 0:
            recent[:] = 0
            _offer(smallest[slots[place]], keys[bounds[place] : bounds[place + 1]], recent)


@inlined
def _offer(kept: Array, keys: Array, recent: Array) -> None:
    """`kept` ascends. `recent` spares a frequent key most of its searches."""
    largest = kept[kept.size - 1]
    for cell in range(keys.size):
        key = keys[cell]
        slot = key >> _ONE & np.uint64(_RECENT - 1)
        if not (key < largest) & (key & _ONE == _ONE) & (key != recent[slot]):
            continue
        recent[slot], at, step = key, np.uint64(0), np.uint64(kept.size // 2)
        while step:
            at, step = at + step * np.uint64(kept[at + step - _ONE] < key), step >> _ONE
        if kept[at] != key:
            for later in range(kept.size - 1, np.int64(at), -1):
                kept[np.uint64(later)] = kept[np.uint64(later - 1)]
            kept[at] = key
            largest = kept[kept.size - 1]

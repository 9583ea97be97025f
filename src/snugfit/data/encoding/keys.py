"""Categories and words as 64-bit keys. Models hold such keys, so the hashes must never change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel

MISSING = 0  # no text has this key

_ONE, _HALF = np.uint64(1), np.uint64(32)
_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ZERO, _NINE, _A, _Z = b"09az"


class Tokens(NamedTuple):
    keys: Array
    name: Callable[[int], str]  # the text behind keys[k]
    rows: Array | None = None  # of each key. None: one key a row


def scrambled(numbers: Any) -> Any:
    """Unsigned 64-bit numbers as keys: every bit well mixed, and never MISSING."""
    mixed = (numbers ^ (numbers >> _HALF)) * _GOLDEN
    mixed = (mixed ^ (mixed >> _HALF)) * _GOLDEN
    return (mixed ^ (mixed >> _HALF)) | _ONE


_scrambled = inlined(scrambled)


def combined(keys: list[Array]) -> Array:
    """One key for each row's combination."""
    result = np.zeros(keys[0].size, np.uint64)
    for each in keys:
        result = scrambled(result * _FNV_PRIME + each)
    return result


@inlined
def _key(data: Array, start: Any, end: Any) -> Any:
    state = _FNV_START
    for at in range(start, end):
        state = (state ^ np.uint64(data[np.uint64(at)])) * _FNV_PRIME
    return _scrambled(state)


@kernel
def hash_texts(
    offsets: Array, data: Array, missing: Array, longest_missing: int, out: Array
) -> None:
    """out[i] = the key of text i, or MISSING if that is one of the `missing` keys."""
    for row in range(out.size):
        key = _key(data, offsets[row], offsets[row + 1])
        if offsets[row + 1] - offsets[row] <= longest_missing:
            for marker in missing:
                key = np.uint64(MISSING) if key == marker else key
        out[row] = key


@kernel
def hash_words(offsets: Array, data: Array, keys: Array, rows: Array, spans: Array) -> int:
    """Note the key, row and span of each run of letters and digits. Returns how many."""
    count = 0
    for row in range(offsets.size - 1):
        start, end = offsets[row], offsets[row + 1]
        for at in range(start, end + 1):
            byte = data[at] if at < end else 0
            if not (_A <= byte <= _Z or _ZERO <= byte <= _NINE or byte >= 128):
                if at > start:
                    keys[count], rows[count] = _key(data, start, at), row
                    spans[count, 0], spans[count, 1] = start, at
                    count += 1
                start = at + 1
    return count


@kernel
def _probe(table: Array, places: Array, keys: Array, out: Array, insert: bool) -> None:
    """Open addressing. `insert` stores out[k] for keys[k]; otherwise out[k] is looked up."""
    mask = np.uint64(table.size - 1)
    for k in range(keys.size):
        slot = (keys[k] >> _HALF) & mask
        while table[slot] != keys[k] and table[slot] != MISSING:
            slot = (slot + _ONE) & mask
        if insert:
            table[slot], places[slot] = keys[k], out[k]
        else:
            out[k] = places[slot]


class KeyIndex:
    """Finds keys in a fixed list."""

    def __init__(self, keys: Array) -> None:
        size = 1 << (3 * keys.size).bit_length()
        self._table, self._places = np.zeros(size, np.uint64), np.full(size, -1, np.int32)
        _probe(self._table, self._places, keys, np.arange(keys.size, dtype=np.int32), True)

    def places(self, keys: Array) -> Array:
        """Each key's place in the list, or -1."""
        out = np.empty(keys.size, np.int32)
        _probe(self._table, self._places, keys, out, False)
        return out


class DistinctCount:
    """Exact up to KEPT keys, and within a few percent beyond, from the smallest keys seen."""

    KEPT = 2048

    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)

    def add(self, keys: Array) -> None:
        if self._smallest.size == self.KEPT:
            keys = keys[keys < self._smallest[-1]]
        if (keys := keys[keys != MISSING]).size:
            merged = np.sort(np.concatenate([self._smallest, keys]))
            self._smallest = merged[np.append(True, merged[1:] != merged[:-1])][: self.KEPT].copy()

    def merge(self, other: "DistinctCount") -> None:
        self.add(other._smallest)

    @property
    def estimate(self) -> int:
        if self._smallest.size < self.KEPT:
            return self._smallest.size
        return round((self.KEPT - 1) * 2**64 / int(self._smallest[-1]))

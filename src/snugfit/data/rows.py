"""One layout for dense and sparse rows, and the kernels that hide the difference.

Offsets and indices are unsigned, which spares every access Numba's test for a negative index.
"""

from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.interpreter import in_python
from snugfit.runtime.kernels import (
    exact,
    exact_kernel,
    inlined,
    prefetch,
    unvectorised,
)

ONE, _UNIT = np.uint64(1), np.float64(1)
_ENTRIES_PER_CACHE_LINE = np.uint64(16)
_PREFETCHED_ENTRIES = np.uint64(64)  # the hardware follows a longer row by itself
# A weight is asked for so many entries before its use. On a server, 80 take twice the time.
ENTRIES_AHEAD = np.uint64(512)


class Rows(NamedTuple):
    """A matrix in CSR form, dense or sparse. Row i is entries offsets[i] to offsets[i + 1]."""

    offsets: Array
    indices: Array | None  # None: the rows are dense
    values: Array | None  # None: every value is 1


class Layout(NamedTuple):
    """The types in which kernels see a data set's rows."""

    dense: bool
    value_type: np.dtype[Any] | None

    @property
    def entry_bytes(self) -> int:
        return (0 if self.dense else 4) + (self.value_type.itemsize if self.value_type else 0)

    def allocate(self, rows: int, entries: int) -> Rows:
        return Rows(
            np.zeros(rows + 1, np.uint64),
            None if self.dense else np.empty(entries, np.uint32),
            None if self.value_type is None else np.empty(entries, self.value_type),
        )

    def for_lengths(self, lengths: Array) -> Rows:
        """Rows of these lengths, whose entries are yet to be filled in."""
        rows = self.allocate(lengths.size, int(lengths.sum()))
        rows.offsets[1:] = lengths.cumsum()
        return rows


def kernel_type(stored: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest type that kernels are built for and that holds every value of `stored`."""
    return np.dtype(next((t for t in (np.uint8, np.float32) if np.can_cast(stored, t)), np.float64))


# Numba resolves `is None` on an argument at compile time, so these helpers cost no branch.


@inlined
def column_of(indices: Array | None, entry: Any, row_start: Any) -> Any:
    if indices is None:
        return entry - row_start
    return unvectorised(np.uint64(indices[entry]))  # gather instructions are slower than loads


@inlined
def value_of(values: Array | None, entry: Any) -> Any:
    if values is None:
        return _UNIT
    return np.float64(values[entry])


@inlined
def _prefetch_range(array: Array | None, start: Any, end: Any) -> None:
    if array is not None:
        for entry in range(start, min(end, start + _PREFETCHED_ENTRIES), _ENTRIES_PER_CACHE_LINE):
            prefetch(array, entry)
        prefetch(array, end - ONE)


@inlined
def _prefetch_at(weights: Array, indices: Array | None, start: Any, end: Any) -> None:
    if indices is not None:
        for entry in range(start, end):
            prefetch(weights, np.uint64(indices[entry]))


@inlined
def _copy_range(source: Array | None, start: Any, count: Any, target: Any, at: Any) -> None:
    if source is not None:
        for k in range(count):
            target[at + k] = source[start + k]


@inlined
def rows_ahead(rows: Rows, count: int) -> int:
    """How many of the first `count` rows have about ENTRIES_AHEAD entries between them."""
    return 1 + int(ENTRIES_AHEAD * count / (rows.offsets[count] + 8 * count + 1))


@inlined
def prefetch_entries(rows: Rows, row: Any) -> None:
    _prefetch_range(rows.indices, rows.offsets[row], rows.offsets[row + ONE])
    _prefetch_range(rows.values, rows.offsets[row], rows.offsets[row + ONE])


@inlined
def prefetch_weights(rows: Rows, row: Any, weights: Array) -> None:
    _prefetch_at(weights, rows.indices, rows.offsets[row], rows.offsets[row + ONE])


in_python(prefetch_weights, lambda rows, row, weights: None)


@inlined
def dot_and_square(rows: Rows, row: Any, weights: Array) -> tuple[float, float]:
    """x·w and x·x."""
    start = rows.offsets[row]
    dot = square = 0.0
    for entry in range(start, rows.offsets[row + ONE]):
        value = value_of(rows.values, entry)
        dot += value * weights[column_of(rows.indices, entry, start)]
        square += value * value
    return dot, square


@exact
def add_row(rows: Rows, row: Any, scale: float, weights: Array) -> None:
    """w += scale·x."""
    start = rows.offsets[row]
    for entry in range(start, rows.offsets[row + ONE]):
        weights[column_of(rows.indices, entry, start)] += scale * value_of(rows.values, entry)


@exact_kernel
def sum_rows(rows: Rows, scales: Array, out: Array) -> None:
    """out += Σ scaleᵢ xᵢ, for as many rows as there are `scales`."""
    ahead = rows_ahead(rows, scales.size)
    for row in range(scales.size):
        if row + ahead < scales.size and scales[row + ahead] != 0:
            prefetch_weights(rows, np.uint64(row + ahead), out)
        if scales[row] != 0:
            add_row(rows, np.uint64(row), scales[row], out)


@exact_kernel
def copy_rows(source: Rows, picks: Array, target: Rows, places: Array) -> None:
    """Copy the picked rows to these places in `target`, whose offsets leave room for them."""
    for k in range(picks.size):
        start, at = source.offsets[picks[k]], target.offsets[places[k]]
        count = source.offsets[picks[k] + 1] - start
        _copy_range(source.indices, start, count, target.indices, at)
        _copy_range(source.values, start, count, target.values, at)

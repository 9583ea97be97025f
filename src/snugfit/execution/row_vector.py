"""One number for each row of a source, in memory or on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from snugfit.data.runs import copy_runs, join_runs
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.memory.arrays import Array
from snugfit.memory.spill import SpilledVector


class RowVector:
    """Threads may read and write the rows of different windows at once."""

    def __init__(self, source: Source, spill_dir: Path | None) -> None:
        self._source = source
        self._starts = source.block_rows.cumsum() - source.block_rows
        self._file = SpilledVector(source.rows, spill_dir) if spill_dir else None
        self._values = np.zeros(0 if spill_dir else source.rows)

    def close(self) -> None:
        del self._values
        if self._file:
            self._file.close()

    def read(self, window: Window) -> Array:
        return self._read(window.blocks)

    def write(self, window: Window, values: Array) -> None:
        self._write(window.blocks, values)

    def get(self, row_numbers: Array) -> Array:
        """Those of ascending rows, numbered as in the whole data. Another shard's are 0."""
        values = np.zeros(row_numbers.size)
        for block, part, places in self._by_block(row_numbers):
            values[part] = self._read(block)[places]
        return values

    def set(self, row_numbers: Array, values: Array) -> None:
        for block, part, places in self._by_block(row_numbers):
            whole = self._read(block)
            whole[places] = values[part]
            self._write(block, whole)

    def fill(self, stretches: Iterable[Array]) -> None:
        """Those of consecutive rows, from the first on."""
        start = 0
        for values in stretches:
            if self._file:
                self._file.write(start, values)
            else:
                self._values[start : start + values.size] = values
            start += values.size

    def stretches(self, size: int, first: int = 0) -> Iterator[Array]:
        """Those of the rows from `first` on, so many at a time."""
        for start in range(first, self._source.rows, size):
            if not self._file:
                yield self._values[start : start + size]
                continue
            self._file.read(start, values := np.empty(min(size, self._source.rows - start)))
            yield values

    def _read(self, blocks: Array) -> Array:
        starts, sizes = self._starts[blocks], self._source.block_rows[blocks]
        if not self._file:
            return join_runs(self._values, starts, sizes)
        values = np.empty(sizes.sum())
        for start, part in zip(starts.tolist(), np.split(values, sizes.cumsum()), strict=False):
            self._file.read(start, part)
        return values

    def _write(self, blocks: Array, values: Array) -> None:
        starts, sizes = self._starts[blocks], self._source.block_rows[blocks]
        values = np.ascontiguousarray(values, np.float64).reshape(sizes.sum())
        if not self._file:
            copy_runs(values, sizes.cumsum() - sizes, self._values, starts, sizes)
            return
        for start, part in zip(starts.tolist(), np.split(values, sizes.cumsum()), strict=False):
            self._file.write(start, part)

    def _by_block(self, row_numbers: Array) -> list[tuple[Array, slice, Array]]:
        firsts = self._source.first_rows
        starts, ends = np.searchsorted(row_numbers, [firsts, firsts + self._source.block_rows])
        return [
            (np.array([k]), part := slice(starts[k], ends[k]), row_numbers[part] - firsts[k])
            for k in np.flatnonzero(starts < ends).tolist()
        ]

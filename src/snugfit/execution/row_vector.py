"""One number for each row of a source, in memory or on disk."""

from pathlib import Path

import numpy as np

from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.memory.arrays import Array
from snugfit.memory.spill import ResidentVector, SpilledVector, Vector


class RowVector:
    """Threads may read and write the rows of different windows at once."""

    def __init__(self, source: Source, spill_dir: Path | None) -> None:
        self._source = source
        self._starts = source.block_rows.cumsum() - source.block_rows
        self._vector: Vector = (
            SpilledVector(source.rows, spill_dir) if spill_dir else ResidentVector(source.rows)
        )

    def close(self) -> None:
        self._vector.close()

    def read(self, window: Window) -> Array:
        values = np.empty(window.count)
        self._vector.read_runs(self._starts[window.blocks], window.bounds, values)
        return values

    def write(self, window: Window, values: Array) -> None:
        self._vector.write_runs(self._starts[window.blocks], window.bounds, values)

    def get(self, row_numbers: Array) -> Array:
        """Those of ascending rows, numbered as in the whole data. Another shard's are 0."""
        values = np.zeros(row_numbers.size)
        for block, part, places in self._by_block(row_numbers):
            values[part] = self._of_block(block)[places]
        return values

    def set(self, row_numbers: Array, values: Array) -> None:
        for block, part, places in self._by_block(row_numbers):
            whole = self._of_block(block)
            whole[places] = values[part]
            self._vector.write(int(self._starts[block]), whole)

    def _of_block(self, block: int) -> Array:
        self._vector.read(int(self._starts[block]), out := np.empty(self._source.block_rows[block]))
        return out

    def _by_block(self, row_numbers: Array) -> list[tuple[int, slice, Array]]:
        firsts = self._source.first_rows
        starts, ends = np.searchsorted(row_numbers, [firsts, firsts + self._source.block_rows])
        return [
            (block, part := slice(starts[block], ends[block]), row_numbers[part] - firsts[block])
            for block in np.flatnonzero(starts < ends).tolist()
        ]

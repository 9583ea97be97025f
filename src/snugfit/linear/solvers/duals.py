"""One dual for each row of a source, in memory or on disk."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.memory.arrays import Array
from snugfit.memory.spill import ResidentVector, SpilledVector, Vector

_AT_ONCE = 2**16


class Duals:
    def __init__(self, source: Source, spill_dir: Path | None) -> None:
        self._rows, self._first_rows = source.rows, source.block_rows.cumsum() - source.block_rows
        self._vector: Vector = (
            SpilledVector(self._rows, spill_dir) if spill_dir else ResidentVector(self._rows)
        )

    def close(self) -> None:
        self._vector.close()

    def of(self, window: Window) -> Array:
        duals = np.empty(window.count)
        for block, rows in window.spans:
            self._vector.read(self._first_rows[block], duals[rows])
        return duals

    def save_window(self, window: Window, duals: Array) -> None:
        for block, rows in window.spans:
            self._vector.write(self._first_rows[block], duals[rows])

    def save_rows(self, row_numbers: Array, duals: Array) -> None:
        """Store the duals of scattered rows, given in ascending order."""
        done = 0
        while done < row_numbers.size:
            start = int(row_numbers[done])
            stretch = np.empty(min(_AT_ONCE, self._rows - start))
            end = int(np.searchsorted(row_numbers, start + stretch.size))
            self._vector.read(start, stretch)
            stretch[row_numbers[done:end] - start] = duals[done:end]
            self._vector.write(start, stretch)
            done = end

    def snapshot(self) -> Iterator[Array]:
        for start, stretch in self._stretches():
            self._vector.read(start, stretch)
            yield stretch

    def restore(self, fill: Callable[[Array], object]) -> None:
        for start, stretch in self._stretches():
            fill(stretch)
            self._vector.write(start, stretch)

    def _stretches(self) -> Iterator[tuple[int, Array]]:
        for start in range(0, self._rows, _AT_ONCE):
            yield start, np.empty(min(_AT_ONCE, self._rows - start))

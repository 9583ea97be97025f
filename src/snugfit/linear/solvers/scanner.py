"""The parallel half of a pass: reading windows and scoring them against frozen weights."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np

from snugfit.data.rows import score_rows
from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, Window, WindowShape
from snugfit.linear.backends.cpu import Batch
from snugfit.linear.objective.certificate import Iterate
from snugfit.linear.solvers.plan import Plan
from snugfit.memory.arrays import Array
from snugfit.memory.pool import Pool
from snugfit.memory.spill import ResidentVector, SpilledVector, Vector
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result, in_flight, ordered_map

_DUALS_AT_ONCE = 2**16


class ScoredWindow(Window):
    """A window with its rows' duals, and their scores at the frozen weights."""

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder) -> None:
        super().__init__(source, shape, encode, weighted=True)
        self._duals, self._scores = np.empty((2, shape.rows))

    @property
    def duals(self) -> Array:
        return self._duals[: self.count]

    @property
    def scores(self) -> Array:
        return self._scores[: self.count]

    @property
    def batch(self) -> Batch:
        return Batch(self.rows, self.targets, self.weights, self.duals)


class Scanner:
    """Owns the slow tier: the source, and one dual for each of its rows."""

    def __init__(self, source: Source, encode: LabelEncoder, plan: Plan, job: Job) -> None:
        self._source = source
        self._threads = plan.threads
        self._first_rows = source.first_rows
        self._timeline = job.timeline
        self._rows = source.rows
        self._windows = Pool(
            lambda: ScoredWindow(source, plan.window, encode), in_flight(plan.threads)
        )
        self._duals: Vector = (
            SpilledVector(self._rows, job.spill_dir)
            if plan.spill_duals
            else ResidentVector(self._rows)
        )
        source.keep_resident(plan.resident_bytes)

    def close(self) -> None:
        self._duals.close()
        self._source.keep_resident(0)

    def scan(
        self, hands: list[Array], frozen: Iterate, prepare: Callable[[int, ScoredWindow], Result]
    ) -> Generator[tuple[ScoredWindow, Result]]:
        """Yield a window for each hand of blocks, with what `prepare` made of it on any thread."""

        def load(number: int) -> tuple[ScoredWindow, Result]:
            for upcoming in hands[number + self._threads :][:1]:
                self._source.prefetch(upcoming.tolist())
            window = self._windows.take()
            window.fill(hands[number])
            for block, rows in window.spans:
                self._duals.read(self._first_rows[block], window.duals[rows])
            if frozen.updates:
                score_rows(window.rows, frozen.coef, frozen.intercept, window.scores)
            else:
                window.scores[:] = frozen.intercept
            return window, prepare(number, window)

        loading = closing(ordered_map(load, range(len(hands)), self._threads))
        with self._timeline.phase("waiting"), loading as loaded:
            for window, prepared in loaded:
                with self._timeline.phase("solving"):
                    yield window, prepared
                self._windows.give_back(window)

    def row_numbers(self, window: Window) -> Array:
        """Each row's place in the source."""
        shifts = [self._first_rows[block] - rows.start for block, rows in window.spans]
        sizes = [rows.stop - rows.start for _, rows in window.spans]
        return np.arange(window.count) + np.repeat(shifts, sizes)

    def save_window(self, window: ScoredWindow) -> None:
        for block, rows in window.spans:
            self._duals.write(self._first_rows[block], window.duals[rows])

    def all_duals(self) -> Iterator[Array]:
        for start, stretch in self._stretches():
            self._duals.read(start, stretch)
            yield stretch

    def restore_duals(self, fill: Callable[[Array], object]) -> None:
        for start, stretch in self._stretches():
            fill(stretch)
            self._duals.write(start, stretch)

    def _stretches(self) -> Iterator[tuple[int, Array]]:
        for start in range(0, self._rows, _DUALS_AT_ONCE):
            yield start, np.empty(min(_DUALS_AT_ONCE, self._rows - start))

    def save_rows(self, row_numbers: Array, duals: Array) -> None:
        """Store the duals of scattered rows, given in ascending order."""
        done = 0
        while done < row_numbers.size:
            start = int(row_numbers[done])
            stretch = np.empty(min(_DUALS_AT_ONCE, self._rows - start))
            end = int(np.searchsorted(row_numbers, start + stretch.size))
            self._duals.read(start, stretch)
            stretch[row_numbers[done:end] - start] = duals[done:end]
            self._duals.write(start, stretch)
            done = end

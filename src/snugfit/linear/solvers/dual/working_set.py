"""The rows that matter most, kept in fast memory (DuHL: Dünner, Parnell and Jaggi, 2017)."""

import numpy as np

from snugfit.data.rows import copy_rows
from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Batch
from snugfit.linear.backends.backend import Capacity
from snugfit.linear.objective.loss import RowLoss, row_gaps
from snugfit.memory.arrays import Array

ROW_BYTES = 144  # a row's state and NumPy's temporaries, in a window or in the working set
MEMBER_SHARE = 0.75  # of the room; the rest takes the next pass's arrivals
LEAST_RESTING_ROWS = 1000


def priorities(loss: RowLoss, batch: Batch, scores: Array) -> Array:
    """Largest gaps first. Rows at rest come last, below 0, the nearest to moving first."""
    _, targets, weights, duals = batch
    slack = np.where(weights > 0, loss.slack(targets, scores, duals), np.inf)
    return np.where(
        slack > 0, -slack, weights * np.maximum(row_gaps(loss, targets, scores, duals), 0)
    )


class WorkingSet:
    """One buffer: the members, who stay for a whole pass, then the arrivals of that pass."""

    def __init__(self, source: Source, size: int) -> None:
        self._entry_bytes = source.layout.entry_bytes
        share = size / (ROW_BYTES * source.rows + self._entry_bytes * source.entries)
        self._room = np.array([share * source.rows, share * source.entries], np.int64)
        rows, entries = self._room.tolist()
        self._rows = source.layout.allocate(rows, entries)
        self._targets, self._weights, self._duals, self._priorities = np.empty((4, rows))
        self._numbers = np.empty(rows, np.int64)
        self._count = 0
        self._threshold = -np.inf  # that an arrival must pass
        self._by_number = np.empty(0, np.int64)
        self._member_numbers = np.empty(0, np.int64)  # ascending
        self.bytes_admitted = 0

    @property
    def size(self) -> int:
        return self._member_numbers.size

    @property
    def members(self) -> Batch:
        return self._first(self.size)

    @property
    def with_arrivals(self) -> Batch:
        return self._first(self._count)

    def member_duals(self) -> tuple[Array, Array]:
        """The members' row numbers, ascending, and their duals."""
        return self._member_numbers, self._duals[self._by_number]

    def has(self, row_numbers: Array) -> Array:
        """Which of these rows are members. Any thread may ask during a pass."""
        if not self.size:
            return np.zeros(row_numbers.size, bool)
        places = np.searchsorted(self._member_numbers, row_numbers)
        return self._member_numbers.take(places, mode="clip") == row_numbers

    def offer(self, batch: Batch, row_numbers: Array, priority: Array) -> None:
        """Copy in the rows of `batch` that rank among the best arrivals so far."""
        picks = np.flatnonzero(priority > self._threshold)
        lengths = np.diff(batch.rows.offsets[: priority.size + 1]).astype(np.int64)[picks]
        if (self._used(self._count) + np.array([picks.size, lengths.sum()]) > self._room).any():
            # Keeping only half the room's worth makes these clear-outs rare.
            held = self._count - self.size
            ranked = np.concatenate([self._priorities[self.size : self._count], priority[picks]])
            all_lengths = np.concatenate([self._lengths()[self.size :], lengths])
            kept = _best(ranked, all_lengths, (self._room - self._used(self.size)) // 2)
            self._threshold = np.delete(ranked, kept).max()
            self._keep(self.size + kept[kept < held], self.size)
            picks = picks[kept[kept >= held] - held]
        new = slice(self._count, self._count + picks.size)
        copy_rows(batch.rows, picks, self._rows, self._count)
        self._targets[new], self._duals[new] = batch.targets[picks], batch.duals[picks]
        self._weights[new] = batch.weights[picks]
        self._numbers[new], self._priorities[new] = row_numbers[picks], priority[picks]
        self._count = new.stop

    def reselect(self, priority: Array, capacity: Capacity) -> Array:
        """Choose the next members from `with_arrivals`. Returns the survivors' old places."""
        room = (MEMBER_SHARE * self._room).astype(np.int64)
        moving = int((priority >= 0).sum())
        room[0] = min(room[0], moving + max(moving, LEAST_RESTING_ROWS))
        lengths = self._lengths()
        kept = _best(priority, lengths, room)
        padded = -(-lengths[kept] // capacity.page) * capacity.page
        if kept.size > capacity.rows or padded.sum() > capacity.entries:
            kept = kept[_best(priority[kept], padded, np.array(capacity[:2]))]
        survivors = kept[kept < self.size]
        self.bytes_admitted += self._entry_bytes * int(lengths[kept[kept >= self.size]].sum())
        self._keep(kept, 0)
        self._by_number = np.argsort(self._numbers[: kept.size])
        self._member_numbers = self._numbers[self._by_number]
        # A row that rests further out than all the members would not be chosen next time either.
        self._threshold = priority[kept].min(initial=0) if kept.size < priority.size else -np.inf
        self._threshold = min(self._threshold, -np.finfo(float).tiny)
        return survivors

    def _first(self, rows: int) -> Batch:
        return Batch(self._rows, self._targets[:rows], self._weights[:rows], self._duals[:rows])

    def _used(self, rows: int) -> Array:
        return np.array([rows, self._rows.offsets[rows]], np.int64)

    def _lengths(self) -> Array:
        return np.diff(self._rows.offsets[: self._count + 1]).astype(np.int64)

    def _keep(self, kept: Array, first_row: int) -> None:
        copy_rows(self._rows, kept, self._rows, first_row)
        self._count = first_row + kept.size
        for column in (self._targets, self._weights, self._duals, self._numbers, self._priorities):
            column[first_row : self._count] = column[kept]


def _best(priority: Array, lengths: Array, room: Array) -> Array:
    """Ascending places of the highest priorities that fit `room`, in rows and in entries."""
    ranked = np.argsort(-priority)[: room[0]]
    return np.sort(ranked[lengths[ranked].cumsum() <= room[1]])

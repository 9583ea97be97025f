"""Choosing the rows that matter most, by their gaps (DuHL: Dünner, Parnell and Jaggi, 2017)."""

import threading
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import Layout, copy_rows
from snugfit.linear.backends.ascent import MiniBatch
from snugfit.linear.objective.loss import RowLoss, row_gaps
from snugfit.memory.arrays import Array

ROW_BYTES = 96  # a member's state and NumPy's temporaries
COPIES = 2  # of a working set, while the next one is put together
LEAST_RESTING_ROWS = 1000
_OVERFLOW = 1.5  # times the room. Candidates pile up so far before the worst are dropped


def priorities(loss: RowLoss, batch: MiniBatch, scores: Array) -> Array:
    """Largest gaps first. Rows at rest come last, below 0, the nearest to moving first."""
    _, targets, weights, duals = batch
    slack = np.where(weights > 0, loss.slack(targets, scores, duals), np.inf)
    gaps = weights * np.maximum(row_gaps(loss, targets, scores, duals), 0)
    return np.where(slack > 0, -slack, gaps)


class Members(NamedTuple):
    batch: MiniBatch
    numbers: Array  # of the rows in the whole data
    priorities: Array

    @property
    def lengths(self) -> Array:
        return np.diff(self.batch.rows.offsets[: self.numbers.size + 1]).astype(np.int64)

    def taken(self, picks: Array, layout: Layout) -> "Members":
        rows = layout.for_lengths(self.lengths[picks])
        copy_rows(self.batch.rows, picks, rows, np.arange(picks.size))
        batch = MiniBatch(rows, *(each[picks] for each in self.batch[1:]))
        return Members(batch, self.numbers[picks], self.priorities[picks])


class Candidates:
    """The best rows that fit `room` bytes. The order in which they are offered does not matter."""

    def __init__(self, layout: Layout, room: int, threshold: float) -> None:
        """Only rows at or above `threshold` are of interest."""
        self._layout, self._room, self.threshold = layout, room, threshold
        self._parts: list[Members] = []
        self._size, self._lock = 0, threading.Lock()
        self.moving = 0  # rows that were offered and are not at rest, kept or not

    def __getstate__(self) -> dict[str, Any]:
        self._prune()
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def offer(self, loss: RowLoss, batch: MiniBatch, scores: Array, numbers: Array) -> None:
        """Any thread may."""
        rows = Members(batch, numbers, priorities(loss, batch, scores))
        picks = np.flatnonzero((rows.priorities >= self.threshold) & (batch.weights > 0))
        sizes = self._sizes(rows.lengths[picks])
        if sizes.sum() > self._room:
            picks = picks[_best(rows.priorities[picks], numbers[picks], sizes, self._room, 1)]
        self._add(rows.taken(picks, self._layout), int((rows.priorities >= 0).sum()))

    def merge(self, other: "Candidates") -> None:
        self.moving += other.moving
        while other._parts:
            self._add(other._parts.pop(), 0)

    def choose(self, earlier: Array) -> tuple[Members, Array]:
        """The working set, and the places in `earlier` of the rows that stay, which come first.

        The threshold rises to that of the set, or to just below 0.
        """
        self._prune()
        ranks, numbers, lengths = self._columns()
        moving = int((ranks >= 0).sum())
        most = moving + max(moving, LEAST_RESTING_ROWS)
        kept = _best(ranks, numbers, self._sizes(lengths), self._room)[:most]
        # A row that rests further out than all the members would not be chosen next time either.
        is_full = kept.size == most or kept.size < ranks.size
        self.threshold = min(ranks[kept].min(initial=0), -1e-300) if is_full else -np.inf
        _, survivors, places = np.intersect1d(earlier, numbers[kept], True, True)
        new = np.delete(kept, places)
        order = np.append(kept[places[survivors.argsort()]], new[numbers[new].argsort()])
        return self._joined(order, lengths), np.sort(survivors)

    def _joined(self, order: Array, lengths: Array) -> Members:
        rows = self._layout.for_lengths(lengths[order])
        places, first = np.full(lengths.size, -1), 0
        places[order] = np.arange(order.size)
        columns = zip(*((*each.batch[1:], *each[1:]) for each in self._parts), strict=True)
        *state, numbers, ranks = (np.concatenate(each)[order] for each in columns)
        while self._parts:
            part = self._parts.pop(0)
            own = places[first : (first := first + part.numbers.size)]
            copy_rows(part.batch.rows, picks := np.flatnonzero(own >= 0), rows, own[picks])
        return Members(MiniBatch(rows, *state), numbers, ranks)

    def _add(self, part: Members, moving: int) -> None:
        with self._lock:
            self.moving += moving
            self._parts.append(part)
            self._size += int(self._sizes(part.lengths).sum())
            if self._size > _OVERFLOW * self._room:
                self._prune()

    def _prune(self) -> None:
        if self._size <= self._room:
            return
        ranks, numbers, lengths = self._columns()
        sizes, keeps, first = self._sizes(lengths), np.zeros(ranks.size, bool), 0
        # One more than fit, which keeps out any smaller row that ranks below it.
        kept = _best(ranks, numbers, sizes, self._room, spare=1)
        keeps[kept], self._size, self.threshold = True, int(sizes[kept].sum()), ranks[kept[-1]]
        for place, part in enumerate(self._parts):
            own = keeps[first : (first := first + part.numbers.size)]
            if not own.all():
                self._parts[place] = part.taken(np.flatnonzero(own), self._layout)
        self._parts[1:] = [part for part in self._parts[1:] if part.numbers.size]

    def _columns(self) -> list[Array]:
        columns = ((each.priorities, each.numbers, each.lengths) for each in self._parts)
        return list(map(np.concatenate, zip(*columns, strict=True)))

    def _sizes(self, lengths: Array) -> Array:
        return ROW_BYTES + self._layout.entry_bytes * lengths


def _best(ranks: Array, numbers: Array, sizes: Array, room: int, spare: int = 0) -> Array:
    """Places of the highest ranks that fit `room`, and `spare` more, from the highest down."""
    ranked = np.lexsort((numbers, -ranks))
    return ranked[: np.searchsorted(sizes[ranked].cumsum(), room, "right") + spare]

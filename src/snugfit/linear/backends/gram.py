"""Weighted Gram matrices of chosen features, summed window by window.

A Gram's variables are pairs of a feature and a score. With factors F, one for each row and score,

    G[u, v] = Σ (x[feature u] - shift) F[score u] · (x[feature v] - shift) F[score v].

The last of the chosen features is the constant 1.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import ONE, Layout, Rows, column_of, value_of
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact_kernel

PANEL = 256  # rows of a Gram matrix that one call to BLAS makes
_TILE = 128
STAGED_ROWS = 1024
LONGEST_STEP = 3.0  # that one row may ask of a score. A class far from its rows has no curvature


def are_many(count: int, side: int) -> bool:
    """Whether so many scores' own matrices take longer to call BLAS for than to sum."""
    return side < min(count, 100)


class GramFeatures(NamedTuple):
    """Features, ascending and without the constant, and how to standardise them."""

    features: Array
    shifts: Array
    scales: Array


class GramVariables(NamedTuple):
    places: Array  # among the chosen features
    scores: Array
    factors: int  # which of the arrays of factors they take
    pivots: Array | None = None  # the only rows of their matrix that are wanted, and the constant's

    @property
    def rows(self) -> Array:
        return np.arange(self.places.size) if self.pivots is None else self.pivots


class Grams(ABC):
    def __init__(self, chosen: GramFeatures, lists: list[GramVariables], features: int) -> None:
        self.chosen = chosen
        self.lists = lists
        shapes = [(each.rows.size, each.places.size) for each in lists]
        self._stack = np.zeros((len(lists) * (len(set(shapes)) == 1), *shapes[0]))
        self.sums = list(self._stack) or list(map(np.zeros, shapes))
        self.places = np.full(features, -1, np.int32)
        self.places[chosen.features] = np.arange(chosen.features.size)

    @abstractmethod
    def add(self, rows: Rows, picks: Array, factors: list[Array]) -> None:
        """`factors` are for the picked rows."""

    @abstractmethod
    def finish(self) -> list[Array]: ...


class DenseGrams(Grams):
    """By BLAS, on rows gathered into a dense buffer."""

    def __init__(
        self, chosen: GramFeatures, lists: list[GramVariables], features: int, dtype: Any
    ) -> None:
        super().__init__(chosen, lists, features)
        width = chosen.features.size + 1
        widest = max(width, 4 * (1 + lists[-1].scores[-1]), *(each.places.size for each in lists))
        rows = STAGED_ROWS * max(1, PANEL // widest)
        rows = rows if lists[0].pivots is None else min(rows, lists[0].rows.size)
        self._staged = np.empty((rows, width), dtype)
        self._factors: list[list[Array]] = []
        self._count = 0

    def add(self, rows: Rows, picks: Array, factors: list[Array]) -> None:
        while picks.size:
            out = self._staged[self._count : self._count + picks.size]
            _gather(rows, picks[: len(out)], self.chosen, self.places, out)
            self._factors.append([each[: len(out)].astype(out.dtype) for each in factors])
            picks, factors = picks[len(out) :], [each[len(out) :] for each in factors]
            self._count += len(out)
            if self._count == len(self._staged):
                self._flush()

    def finish(self) -> list[Array]:
        self._flush()
        units = 1 / np.append(self.chosen.scales, 1)
        for variables, matrix in zip(self.lists, self.sums, strict=True):
            for start in range(0, len(matrix) * (variables.pivots is None), PANEL):
                matrix[:start, start : start + PANEL] = matrix[start : start + PANEL, :start].T
            matrix *= units[variables.places]
            matrix *= units[variables.places[variables.rows], np.newaxis]
        return self.sums

    def _flush(self) -> None:
        if not self._count:
            return
        factors = [np.concatenate(each) for each in zip(*self._factors, strict=True)]
        self._add_staged(self._staged[: self._count], factors)
        self._count, self._factors = 0, []

    def _add_staged(self, staged: Array, factors: list[Array]) -> None:
        if are_many(len(self.lists), staged.shape[1]) and len(self._stack):
            squares, (places, *_), rows = factors[0].T ** 2, self.lists[0], self.lists[0].rows
            own, step = staged.take(places, axis=1), 2 * PANEL // places.size
            for start in range(0, rows.size, step):
                pairs = own[:, rows[start : start + step], np.newaxis] * own[:, np.newaxis]
                sums = self._stack[:, start : start + step]
                sums += (squares @ pairs.reshape(len(own), -1)).reshape(sums.shape)
            return
        for variables, matrix in zip(self.lists, self.sums, strict=True):
            scores, scales = variables.scores, factors[variables.factors]
            scales = scales[:, scores[:1]] if scores[0] == scores[-1] else scales[:, scores]
            used = np.flatnonzero(scales.any(axis=1))
            weighted = staged if len(self.lists) == 1 else staged.take(used, axis=0)
            places, first = variables.places, np.arange(variables.places.size)
            weighted = weighted[:, : first.size] if all(places == first) else weighted[:, places]
            weighted *= scales if len(self.lists) == 1 else scales[used]
            for start in range(0, len(matrix), PANEL):
                _add_panel(weighted, variables.pivots, matrix, start)


class SparseGrams(Grams):
    """Pair by pair, for rows that have few of the chosen features."""

    def __init__(
        self, chosen: GramFeatures, lists: list[GramVariables], features: int, scores: int
    ) -> None:
        super().__init__(chosen, lists, features)
        self.slots = np.full((len(lists), chosen.features.size + 1, scores), -1, np.int32)
        for variables, slots in zip(lists, self.slots, strict=True):
            slots[variables.places, variables.scores] = np.arange(variables.places.size)

    def add(self, rows: Rows, picks: Array, factors: list[Array]) -> None:
        for variables, slots, matrix in zip(self.lists, self.slots, self.sums, strict=True):
            row_of = np.full(variables.places.size, -1)
            row_of[variables.rows] = np.arange(len(matrix))
            layout = slots, row_of, int(variables.scores[0]), int(variables.scores[-1]) + 1
            _add_pairs(rows, picks, self.places, layout, factors[variables.factors], matrix)

    def finish(self) -> list[Array]:
        shifts = np.append(self.chosen.shifts, 0)
        for variables, slots, matrix in zip(self.lists, self.slots, self.sums, strict=True):
            if len(matrix) == matrix.shape[1]:
                _mirror(matrix)
            constants, moved = slots[-1, variables.scores], shifts[variables.places]
            rows = variables.rows
            sides = (
                (matrix, moved[rows], rows.searchsorted(constants[rows])),
                (matrix.T, moved, constants),
            )
            for view, by, of in sides if moved.any() else ():
                for start in range(0, len(view), PANEL):
                    part = slice(start, start + PANEL)
                    view[part] -= by[part, np.newaxis] * view[of[part]]
        return self.sums


def load_gram_kernels(layout: Layout) -> None:
    rows, picks, places = layout.allocate(0, 0), np.empty(0, np.int64), np.empty(0, np.int32)
    for dtype in "df":
        _gather(
            rows, picks, GramFeatures(picks, *np.empty((2, 0))), places, np.empty((0, 1), dtype)
        )
    if not layout.dense:
        empty = np.empty((0, 0))
        _add_pairs(rows, picks, places, (np.empty((0, 0), np.int32), picks, 0, 0), empty, empty)


def _gather(rows: Rows, picks: Array, chosen: GramFeatures, places: Array, out: Array) -> None:
    (_gather_dense if rows.indices is None else _gather_sparse)(rows, picks, chosen, places, out)


def _add_panel(weighted: Array, pivots: Array | None, matrix: Array, start: int) -> None:
    panel, rows = weighted[:, start : start + PANEL], matrix[start : start + PANEL]
    if pivots is None:
        rows[:, :start] += panel.T @ weighted[:, :start]
        rows[:, start : start + PANEL] += panel.T @ panel
    else:
        rows += weighted.take(pivots[start : start + PANEL], axis=1).T @ weighted


@exact_kernel
def _gather_dense(rows: Rows, picks: Array, chosen: GramFeatures, _: Array, out: Array) -> None:
    """out[i] = the chosen features of row picks[i], centred and scaled, and then 1."""
    features, shifts, scales = chosen
    count = np.uint64(features.size)
    for k in range(picks.size):
        start, row = rows.offsets[picks[k]], out[k]
        row[count] = 1
        if rows.offsets[picks[k] + 1] - start == count:  # this loop vectorises
            for j in range(count):
                row[j] = (value_of(rows.values, start + j) - shifts[j]) * scales[j]
        else:
            for j in range(count):
                value = value_of(rows.values, start + np.uint64(features[j]))
                row[j] = (value - shifts[j]) * scales[j]


@exact_kernel
def _gather_sparse(
    rows: Rows, picks: Array, chosen: GramFeatures, places: Array, out: Array
) -> None:
    """The same, where `places` has each feature's place among the chosen, or -1."""
    _, shifts, scales = chosen
    for k in range(picks.size):
        start, row = rows.offsets[picks[k]], out[k]
        row[shifts.size] = 1
        for j in range(shifts.size):
            row[j] = -shifts[j] * scales[j]
        for entry in range(start, rows.offsets[picks[k] + 1]):
            place = places[column_of(rows.indices, entry, start)]
            if place >= 0:
                row[place] = (value_of(rows.values, entry) - shifts[place]) * scales[place]


@exact_kernel
def _add_pairs(
    rows: Rows,
    picks: Array,
    places: Array,
    layout: tuple[Array, Array, int, int],
    factors: Array,
    out: Array,
) -> None:
    """Add each pair of a row's variables, uncentred. A square `out` gets it on one side only."""
    slots, row_of, first_score, end_score = layout
    found, values = np.empty(row_of.size, np.uint64), np.empty(row_of.size)
    for k in range(picks.size):
        start, end, count = rows.offsets[picks[k]], rows.offsets[picks[k] + 1], 0
        for entry in range(start, end + ONE):
            place, value = len(slots) - 1, 1.0
            if entry < end:
                place = places[column_of(rows.indices, entry, start)]
                value = value_of(rows.values, entry)
            for score in range(first_score, end_score if place >= 0 else first_score):
                if slots[place, score] >= 0 and count < found.size:
                    found[count], values[count] = slots[place, score], value * factors[k, score]
                    count += 1
        for u in range(count):
            if row_of[found[u]] >= 0:
                row = out[row_of[found[u]]]
                for v in range(u + 1 if len(out) == row_of.size else np.int64(count)):
                    row[found[v]] += values[u] * values[v]


def _mirror(matrix: Array) -> None:
    """Add the transpose, apart from the diagonal, in tiles that need little memory."""
    diagonal = matrix.diagonal().copy()
    for top in range(0, len(matrix), _TILE):
        for left in range(0, top + 1, _TILE):
            rows, columns = slice(top, top + _TILE), slice(left, left + _TILE)
            matrix[rows, columns] = both = matrix[rows, columns] + matrix[columns, rows].T
            matrix[columns, rows] = both.T
    np.fill_diagonal(matrix, diagonal)

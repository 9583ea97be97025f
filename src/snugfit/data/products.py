"""Products of rows with a matrix, in float64, whatever the rows' layout.

Matrices are C-contiguous, with one row for each feature or for each row of the data.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from snugfit.data.rows import (
    ONE,
    Layout,
    Rows,
    column_of,
    prefetch_weights,
    rows_ahead,
    sum_rows,
    value_of,
)
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact_kernel, kernel

# Dense rows go to BLAS in tiles that stay in the CPU's cache.
_TILE_ENTRIES, _TILE_ROWS = 2**16, 128
WIDENING_BYTES = 8 * _TILE_ENTRIES  # one tile, cast to float64


def load_products(layout: Layout, widths: set[int]) -> None:
    """Load the kernels for matrices with these numbers of columns."""
    rows = layout.allocate(0, 0)
    for width in widths:
        add_transposed(rows, times(rows, 0, np.empty((1, width))), np.empty((1, width)))


def times(rows: Rows, count: int, matrix: Array) -> Array:
    """X M, for the first `count` rows."""
    out = np.zeros((count, matrix.shape[1]))
    if matrix.shape[1] == 1 and rows.indices is None:
        _dense_times(as_matrix(rows, count, len(matrix)), matrix.reshape(-1), out.reshape(-1))
    elif matrix.shape[1] == 1:
        _sparse_dots(rows, matrix.reshape(-1), out.reshape(-1))
    elif rows.indices is None:
        for some, columns, tile in _tiles(rows, count, len(matrix)):
            out[some] += tile @ matrix[columns]
    else:
        _sparse_times(rows, matrix, out)
    return out


def score_rows(rows: Rows, count: int, weights: Array, intercept: float) -> Array:
    """x·w + b, for the first `count` rows."""
    scores = times(rows, count, weights[:, np.newaxis])[:, 0]
    return np.add(scores, intercept, scores)


def add_transposed(rows: Rows, matrix: Array, out: Array) -> None:
    """out += Xᵀ M."""
    if matrix.shape[1] == 1 and rows.indices is None:
        _add_dense(as_matrix(rows, len(matrix), len(out)), matrix.reshape(-1), out.reshape(-1))
    elif matrix.shape[1] == 1:
        sum_rows(rows, matrix.reshape(-1), out.reshape(-1))
    elif rows.indices is None:
        for some, columns, tile in _tiles(rows, len(matrix), len(out)):
            out[columns] += tile.T @ matrix[some]
    else:
        _add_sparse_transposed(rows, matrix, out)


class SquareSums:
    """Running sums Σ weight (x - shift)² for each feature, counting zeros that are not stored."""

    def __init__(self, layout: Layout, shifts: Array) -> None:
        self._shifts = shifts
        self.weight = 0.0
        self._squares = None if layout.value_type is None else np.zeros(shifts.size)
        self._stored = None if layout.dense else np.zeros(shifts.size)

    def take(self, weight: float, squares: Array | None, stored: Array | None) -> None:
        """Replace the sums by those that were computed elsewhere, such as on a GPU."""
        self.weight, self._squares, self._stored = weight, squares, stored

    def add(self, rows: Rows, weights: Array) -> None:
        self.weight += float(weights.sum())
        if self._squares is not None:
            _add_squares(rows, weights, self._shifts, self._squares)
        if self._stored is not None:
            sum_rows(Rows(rows.offsets, rows.indices, None), weights, self._stored)

    @property
    def stored(self) -> Array | float:
        return self.weight if self._stored is None else self._stored

    def result(self) -> Array:
        squares = self.stored * (1 - self._shifts) ** 2 if self._squares is None else self._squares
        return squares + np.maximum(self.weight - self.stored, 0) * self._shifts**2


def as_matrix(rows: Rows, count: int, features: int) -> Array:
    assert rows.values is not None
    return rows.values[: count * features].reshape(count, features)


def _tiles(rows: Rows, count: int, features: int) -> Iterator[tuple[slice, slice, Array]]:
    dense, width = as_matrix(rows, count, features), min(features, _TILE_ENTRIES // _TILE_ROWS)
    height = _TILE_ENTRIES // width
    for top, left in itertools.product(range(0, count, height), range(0, features, width)):
        part = slice(top, top + height), slice(left, left + width)
        yield *part, dense[part].astype(np.float64, copy=False)


@kernel
def _dense_times(X: Array, weights: Array, out: Array) -> None:
    """Four rows at a time, which share each load of a weight."""
    last = len(X) - 1
    for i in range(0, len(X), 4):
        k, m, n = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a = b = c = d = 0.0
        for j in range(weights.size):
            a += weights[j] * X[i, j]
            b += weights[j] * X[k, j]
            c += weights[j] * X[m, j]
            d += weights[j] * X[n, j]
        out[n], out[m], out[k], out[i] = d, c, b, a


@kernel
def _add_dense(X: Array, scales: Array, out: Array) -> None:
    whole = len(X) // 4 * 4
    for i in range(0, whole, 4):
        a, b, c, d = scales[i], scales[i + 1], scales[i + 2], scales[i + 3]
        if a != 0 or b != 0 or c != 0 or d != 0:
            for j in range(out.size):
                out[j] += a * X[i, j] + b * X[i + 1, j] + c * X[i + 2, j] + d * X[i + 3, j]
    for i in range(whole, len(X)):
        for j in range(out.size):
            out[j] += scales[i] * X[i, j]


@exact_kernel
def _sparse_dots(rows: Rows, weights: Array, out: Array) -> None:
    ahead = rows_ahead(rows, out.size)
    for row in range(out.size):
        if row + ahead < out.size:
            prefetch_weights(rows, np.uint64(row + ahead), weights)
        start, dot = rows.offsets[row], 0.0
        for entry in range(start, rows.offsets[np.uint64(row) + ONE]):
            dot += value_of(rows.values, entry) * weights[column_of(rows.indices, entry, start)]
        out[row] = dot


@exact_kernel
def _sparse_times(rows: Rows, matrix: Array, out: Array) -> None:
    for row in range(len(out)):
        start = rows.offsets[row]
        for entry in range(start, rows.offsets[np.uint64(row) + ONE]):
            column, value = column_of(rows.indices, entry, start), value_of(rows.values, entry)
            for k in range(out.shape[1]):
                out[row, k] += value * matrix[column, k]


@exact_kernel
def _add_sparse_transposed(rows: Rows, matrix: Array, out: Array) -> None:
    for row in range(len(matrix)):
        start = rows.offsets[row]
        for entry in range(start, rows.offsets[np.uint64(row) + ONE]):
            column, value = column_of(rows.indices, entry, start), value_of(rows.values, entry)
            for k in range(out.shape[1]):
                out[column, k] += value * matrix[row, k]


@exact_kernel
def _add_squares(rows: Rows, weights: Array, shifts: Array, out: Array) -> None:
    for row in range(weights.size):
        start, weight = rows.offsets[row], weights[row]
        if weight != 0:
            for entry in range(start, rows.offsets[np.uint64(row) + ONE]):
                column = column_of(rows.indices, entry, start)
                centred = value_of(rows.values, entry) - shifts[column]
                out[column] += weight * (centred * centred)

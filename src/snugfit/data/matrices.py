"""Rows in NumPy alone, for work that is too small for kernels or that returns the rows."""

from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array


class SparseRows(NamedTuple):
    """A CSR matrix as three NumPy arrays. Row i is entries offsets[i] to offsets[i + 1]."""

    offsets: Array
    indices: Array
    values: Array

    @classmethod
    def of_matrix(cls, X: Array) -> "SparseRows":
        rows, columns = X.shape
        return cls(np.arange(rows + 1) * columns, np.tile(np.arange(columns), rows), X.ravel())

    @property
    def size(self) -> int:
        return self.offsets.size - 1

    @property
    def owners(self) -> Array:
        """The row of each entry."""
        return np.arange(self.size).repeat(self.offsets[1:] - self.offsets[:-1])

    def part(self, start: int, end: int) -> "SparseRows":
        offsets = self.offsets[start : end + 1]
        entries = slice(offsets[0], offsets[-1])
        return SparseRows(offsets - offsets[0], self.indices[entries], self.values[entries])

    def only(self, rows: Array, entries: Array) -> "SparseRows":
        """The rows and the entries that these two masks mark."""
        entries = entries & rows[owners := self.owners]
        offsets = np.append(0, np.bincount(owners[entries], minlength=self.size)[rows].cumsum())
        return SparseRows(offsets, self.indices[entries], self.values[entries])

    def times(self, coef: Array) -> Array:
        """The product with each row of `coef`."""
        owners, products = self.owners, np.empty((self.size, len(coef)))
        for k, weights in enumerate(coef):
            products[:, k] = np.bincount(owners, weights[self.indices] * self.values, self.size)
        return products

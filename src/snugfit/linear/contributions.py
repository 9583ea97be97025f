"""What each column adds to a row's score, and the features that the score is a sum over."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.data.matrices import SparseRows
from snugfit.linear.model import LinearModel
from snugfit.memory.arrays import Array

INTERCEPT = "(intercept)"


class Contributions(NamedTuple):
    """`values.sum(axis=1)` is each row's score. The last of the `columns` is the intercept.

    `values` has a row for each row and a column for each column. With several classes or targets,
    it has a third axis for those. For sparse data it is a sparse matrix, or a list of one a class.
    """

    values: Any
    columns: list[str]


class Explainer:
    """What a pair, a triple or a cross adds is shared equally among its columns."""

    def __init__(self, model: LinearModel) -> None:
        encoding, expansion, features = model.encoding, model.expansion, model.coef.shape[1]
        self._starts, self._shared = None, dict[tuple[int, ...], int]()
        if not encoding:
            self.columns = [*map(model.feature_name, range(features)), INTERCEPT]
            return
        self.columns = [*encoding.columns, INTERCEPT]
        places = {name: place for place, name in enumerate(encoding.columns)}
        terms = [[places[name] for name in field.columns] for field in encoding.fields]
        for grid in expansion.grids if expansion else ():
            terms.append([place for each in grid.variables for place in terms[each.field]])
        self._starts = np.array(encoding.starts[:-1] + (expansion.starts[:-1] if expansion else []))
        self._slots = np.array([self._slot(tuple(dict.fromkeys(term))) for term in terms])

    def _slot(self, places: tuple[int, ...]) -> int:
        """Where a term's sum goes. Those of several columns come after the columns' own."""
        if len(places) == 1:
            return places[0]
        return self._shared.setdefault(places, len(self.columns) + len(self._shared))

    def dense(self, rows: SparseRows, coef: Array, intercept: Array) -> Array:
        """By row, column and score."""
        width, slots = len(self.columns) + len(self._shared), rows.indices
        if self._starts is not None:
            slots = self._slots[self._starts.searchsorted(rows.indices, "right") - 1]
        cells, found = rows.owners * width + slots, np.empty((rows.size, width, len(coef)))
        for k, weights in enumerate(coef):
            sums = np.bincount(cells, weights[rows.indices] * rows.values, rows.size * width)
            found[:, :, k] = sums.reshape(rows.size, width)
        for places, slot in self._shared.items():
            found[:, places] += found[:, slot : slot + 1] / len(places)
        found[:, len(self.columns) - 1] = intercept
        return found[:, : len(self.columns)]

    def result(self, values: Array) -> Contributions:
        return Contributions(values[:, :, 0] if values.shape[2] == 1 else values, self.columns)

    def of_sparse(self, features: Any, coef: Array, intercept: Array) -> Contributions:
        """From a SciPy matrix of a model without an encoding."""
        import scipy.sparse

        ones = np.ones((features.shape[0], 1))
        whole = scipy.sparse.hstack([features, type(features)(ones)], format="csr")
        found = [whole.copy() for _ in coef]
        for each, weights, constant in zip(found, coef, intercept, strict=True):
            each.data *= np.append(weights, constant)[each.indices]
        return Contributions(found[0] if len(found) == 1 else found, self.columns)


def feature_matrix(rows: SparseRows, model: LinearModel) -> Any:
    """As SciPy's, in the columns' own units, with the mean in place of a missing number."""
    import scipy.sparse

    numbers, means, _ = model.units
    shape = rows.size, model.coef.shape[1]
    offsets, indices, values = model.units.unscaled(rows)
    matrix = scipy.sparse.csr_array((values, indices, offsets), shape, float, copy=True)
    matrix.sum_duplicates()
    if not numbers.size:
        return matrix
    shifts = np.tile(means, rows.size), np.tile(numbers, rows.size)
    return matrix + scipy.sparse.csr_array((*shifts, np.arange(rows.size + 1) * means.size), shape)

"""Small calls, which need no job: a few rows' scores, contributions and features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.matrices import SparseRows
from snugfit.data.records.small import MOST_CELLS, MOST_NUMBERS, Pieces
from snugfit.errors import InputError
from snugfit.linear.contributions import Contributions, Explainer, feature_matrix
from snugfit.linear.model import LinearModel, Predictor
from snugfit.memory.arrays import Array

ResultOf = Callable[[Predictor, Array], Array]  # from scores, with a column for each


class SmallCall(NamedTuple):
    """The weights are in the columns' own units, as `coef_` is, and are not copied."""

    model: LinearModel
    coef: Array
    intercept: Array
    rows: Array | Pieces

    @classmethod
    def of(cls, model: LinearModel, coef: Array, intercept: Array, X: Any) -> "SmallCall | None":
        """None if X needs a job, which also says what is wrong with weights of another width."""
        if coef.shape[1] != model.coef.shape[1]:
            return None
        rows = model.small_reader.read(X, None if model.is_sparse else coef[0])
        return None if rows is None else cls(model, coef, intercept, rows)

    @property
    def _constant(self) -> Array:
        """The score of a row whose numbers are all at their means."""
        numbers, means, _ = self.model.units
        return self.intercept + (self.coef[:, numbers] * means).sum(axis=1)

    @property
    def _pieces(self) -> Pieces:
        return iter([SparseRows.of_matrix(x)]) if isinstance(x := self.rows, np.ndarray) else x

    def scores(self) -> Array:
        if isinstance(self.rows, np.ndarray):  # BLAS might start threads
            return np.einsum("ij,kj", self.rows, self.coef) + self.intercept
        found = [self.model.units.unscaled(each).times(self.coef) for each in self.rows]
        return (np.concatenate(found) if found[1:] else found[0]) + self._constant

    def contributions(self) -> Contributions:
        explainer, units = Explainer(self.model), self.model.units
        if not (self.model.encoding or isinstance(self.rows, np.ndarray)):
            return explainer.of_sparse(self.features(), self.coef, self._constant)
        found = [
            explainer.dense(units.unscaled(x), self.coef, self._constant) for x in self._pieces
        ]
        return explainer.result(np.concatenate(found))

    def features(self) -> Any:
        import scipy.sparse

        return scipy.sparse.vstack([feature_matrix(x, self.model) for x in self._pieces], "csr")


def squeezed(results: Array) -> Array:
    return results[:, 0] if results.shape[1:] == (1,) else results


class PredictOnly:
    """A model that answers small calls and does nothing else. It needs only NumPy.

    Its methods are an estimator's, and take a dict, a list of dicts, or a small frame or matrix.
    """

    def __init__(self, model: LinearModel) -> None:
        self._model, self._weights = model, model.in_original_units()
        if model.classes:
            self.classes_ = np.array(model.classes)

    def predict(self, X: Any) -> Array:
        """The class or the number of each row."""
        return squeezed(self._model.predictor.predictions(self._call(X).scores()))

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        if not self._model.has_probabilities:
            raise InputError("Only a logistic regression has probabilities. Call predict.")
        return self._model.predictor.probabilities(self._call(X).scores())

    def decision_function(self, X: Any) -> Array:
        """Each row's score, x·w + b."""
        return squeezed(self._call(X).scores())

    def explain(self, X: Any) -> Contributions:
        """What each column adds to each row's score."""
        return self._call(X).contributions()

    def _call(self, X: Any) -> SmallCall:
        if call := SmallCall.of(self._model, *self._weights, X):
            return call
        raise InputError(
            "With predict_only, X must be a dict, a list of dicts, a frame of up to "
            f"{MOST_CELLS:,} cells or a matrix of up to {MOST_NUMBERS:,} finite numbers, "
            "with the model's columns. Load the model without it to take more, or to be told what "
            "is wrong with X."
        )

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
    """A model that only predicts, as `snugfit.load(path, predict_only=True)` returns it.

    It needs little more than NumPy, and is safe to call from many threads. Its methods take a
    small input: a dict with a key for each column, a list of such dicts, a frame of up to about
    4000 cells, or an array or CSR matrix of up to 65,536 numbers.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        A classifier's labels. A regression does not have this attribute.

    Examples
    --------
    >>> import pandas, snugfit
    >>> frame = pandas.DataFrame({"city": ["Oslo", "Rome"] * 20})
    >>> snugfit.LogisticRegression().fit(frame, ["cold", "warm"] * 20).save("city.model")
    >>> snugfit.load("city.model", predict_only=True).predict({"city": "Rome"}).tolist()
    ['warm']
    """

    def __init__(self, model: LinearModel) -> None:
        self._model, self._weights = model, model.in_original_units()
        if model.classes:
            self.classes_ = np.array(model.classes)

    def predict(self, X: Any) -> Array:
        """Predict the class or the number of each row.

        Parameters
        ----------
        X : dict, list of dicts, small frame or small matrix
            The rows, with the columns that the model was fitted on.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)
            A label from a classifier, or a number from a regression.

        Raises
        ------
        InputError
            If `X` is too large, or does not suit the model.

        Examples
        --------
        >>> import numpy, snugfit
        >>> snugfit.Ridge(alpha=0).fit([[0], [1]], [1, 3]).save("line.model")
        >>> snugfit.load("line.model", predict_only=True).predict(numpy.array([[2]])).round(3)
        array([5.])
        """
        return squeezed(self._model.predictor.predictions(self._call(X).scores()))

    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class, for each row.

        Parameters
        ----------
        X : dict, list of dicts, small frame or small matrix
            The rows, with the columns that the model was fitted on.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.

        Raises
        ------
        InputError
            If the model is not a logistic regression, or `X` is too large or does not suit it.

        Examples
        --------
        >>> import numpy, snugfit
        >>> snugfit.LogisticRegression().fit([[0], [2]], [0, 1]).save("two.model")
        >>> model = snugfit.load("two.model", predict_only=True)
        >>> model.predict_proba(numpy.array([[1]])).round(2)
        array([[0.5, 0.5]])
        """
        if not self._model.has_probabilities:
            raise InputError("Only a logistic regression has probabilities. Call predict.")
        return self._model.predictor.probabilities(self._call(X).scores())

    def decision_function(self, X: Any) -> Array:
        """Compute each row's score, x·w + b.

        Parameters
        ----------
        X : dict, list of dicts, small frame or small matrix
            The rows, with the columns that the model was fitted on.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_scores)
            A score for each class or target. Two classes share one.

        Raises
        ------
        InputError
            If `X` is too large, or does not suit the model.

        Examples
        --------
        >>> import numpy, snugfit
        >>> snugfit.LinearSVC().fit([[0], [2]], [0, 1]).save("two.model")
        >>> snugfit.load("two.model", predict_only=True).decision_function(numpy.array([[2]])) > 0
        array([ True])
        """
        return squeezed(self._call(X).scores())

    def explain(self, X: Any) -> Contributions:
        """Say what each column adds to each row's score.

        Parameters
        ----------
        X : dict, list of dicts, small frame or small matrix
            The rows, with the columns that the model was fitted on.

        Returns
        -------
        Contributions
            A `Contributions`, which is a pair of the `values` and the names of their `columns`.

        Raises
        ------
        InputError
            If `X` is too large, or does not suit the model.

        Examples
        --------
        >>> import numpy, snugfit
        >>> snugfit.Ridge(alpha=0).fit([[0], [1]], [1, 3]).save("line.model")
        >>> model = snugfit.load("line.model", predict_only=True)
        >>> model.explain(numpy.array([[2]])).values.round(3)
        array([[4., 1.]])
        """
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

"""`LogisticRegression` and `LinearSVC`."""

from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from snugfit.data.tensors import off_the_gpu
from snugfit.errors import InputError
from snugfit.linear.estimators.base import LinearEstimator, Searching, parameters
from snugfit.linear.estimators.docstrings import LABELLED, UNLABELLED, with_entries
from snugfit.linear.estimators.labels import labels_are_in_data, warn_of_other_spellings
from snugfit.linear.model import Predictor
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array

_L1_RATIOS = {"l2": 0.0, "l1": 1.0}


class LinearClassifier(ClassifierMixin, LinearEstimator):
    @with_entries(UNLABELLED)
    def decision_function(self, X: Any) -> Array:
        """Compute each row's score, x·w + b, for each class.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            Two classes share one score, which is above 0 for the second of `classes_`.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.LinearSVC().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.decision_function([[0], [3]]) > 0
        array([False,  True])
        """
        return self._collect(X, Predictor.scores)

    @with_entries(LABELLED)
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Measure the accuracy on labelled rows.

        Returns
        -------
        float
            The share of the rows whose class is predicted correctly.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.LinearSVC().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.score([[0], [3]], [0, 0])
        0.5
        """
        if labels_are_in_data(y, sample_weight):
            return self.evaluate(X, y)["accuracy"]
        accuracy = super().score(X, y := off_the_gpu(y), off_the_gpu(sample_weight))
        warn_of_other_spellings(y, self.classes_)
        return accuracy


@parameters
class LogisticClassifier(LinearClassifier):
    _: KW_ONLY
    penalty: str | None = "deprecated"
    class_weight: Any = None
    max_iter: int | None = 100
    solver: str = "lbfgs"
    dual: bool = False
    intercept_scaling: float = 1

    _family = "logistic"

    @with_entries(UNLABELLED)
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class, for each row.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.LogisticRegression().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.predict_proba([[3]]).round(2)
        array([[0.19, 0.81]])
        """
        return self._collect(X, Predictor.probabilities)

    @with_entries(UNLABELLED)
    def predict_log_proba(self, X: Any) -> Array:
        """Predict the natural logarithm of each class's probability, for each row.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The logarithms, in the order of `classes_`.

        Examples
        --------
        >>> import snugfit
        >>> model = snugfit.LogisticRegression().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.predict_log_proba([[1.5]]).round(2)
        array([[-0.69, -0.69]])
        """
        return self._collect(X, _log_probabilities)

    def _l1_ratio(self, given: float | None) -> float:
        if self.penalty not in (*_L1_RATIOS, "elasticnet", "deprecated", None):
            raise InputError(f'penalty is {self.penalty!r}, not "l1", "l2", "elasticnet" or None.')
        return _L1_RATIOS.get(self.penalty or "l2", given or 0.0)


@parameters
class LogisticRegression(LogisticClassifier, Searching):
    """Logistic regression, which predicts the probability of each class.

    It minimises `C Σ log loss + l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖²`, where `C=np.inf` means no
    penalty. With three classes or more, the model is multinomial.

    Parameters
    ----------
    penalty : "l1", "l2", "elasticnet" or None
        The older way in scikit-learn to choose the penalty. Prefer `l1_ratio`. "l1" and "l2"
        override that, and None means no penalty.

    See Also
    --------
    LogisticRegressionCV : The same, with the penalty chosen from a list by cross-validation.

    Examples
    --------
    >>> import snugfit
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = snugfit.LogisticRegression(memory_limit="+500MB").fit(X, y)
    >>> round(model.score(X, y), 2), model.report_.converged
    (0.97, True)
    """

    penalty: str | None = "deprecated"
    _: KW_ONLY
    C: float = 1.0
    l1_ratio: float | None = 0.0
    warm_start: bool = False

    def _settings(self) -> Settings:
        C = np.inf if self.penalty is None else self.C
        return replace(super()._settings(), strength=C, l1_ratio=self._l1_ratio(self.l1_ratio))


@parameters
class LinearSVC(LinearClassifier, Searching):
    """A linear support vector machine, which predicts classes but not their probabilities.

    It minimises `C Σ loss + ½ ‖w‖²`, or the same with `‖w‖₁` as the penalty. With three classes or
    more, it fits each class against the rest. Unlike scikit-learn's, it does not penalise the
    intercept.

    Parameters
    ----------
    penalty : "l2" or "l1"
        The kind of penalty. "l1" sets the weights of some features to exactly 0.
    loss : "squared_hinge" or "hinge"
        The hinge loss is `max(0, 1 - y (x·w + b))`, for a label y of -1 or 1.
    multi_class : "ovr"
        One class against the rest, which is the only choice.

    Examples
    --------
    >>> import snugfit
    >>> model = snugfit.LinearSVC(loss="hinge").fit([[0], [1], [4], [5]], ["a", "a", "b", "b"])
    >>> model.predict([[2], [3]]).tolist()
    ['a', 'b']
    """

    penalty: str = "l2"
    loss: str = "squared_hinge"
    _: KW_ONLY
    C: float = 1.0
    class_weight: Any = None
    warm_start: bool = False
    multi_class: str = "ovr"
    dual: bool | str = "auto"
    intercept_scaling: float = 1

    _family = "svm"

    def _settings(self) -> Settings:
        if self.penalty not in _L1_RATIOS:
            raise InputError(f'penalty is {self.penalty!r}, and must be "l1" or "l2".')
        if self.multi_class != "ovr":
            raise InputError(f'multi_class is {self.multi_class!r}, and must be "ovr".')
        return replace(super()._settings(), l1_ratio=_L1_RATIOS[self.penalty])


def _log_probabilities(model: Predictor, scores: Array) -> Array:
    if len(model.classes) == 2:
        return -np.logaddexp(0, scores * [1, -1])
    return scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)

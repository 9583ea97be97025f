"""`LogisticRegression` and `LinearSVC`."""

from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np

from snugfit.errors import InputError
from snugfit.linear.estimators.base import LinearClassifier, Searching, parameters
from snugfit.linear.model import Predictor
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array

_L1_RATIOS = {"l2": 0.0, "l1": 1.0}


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

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        return self._collect(X, Predictor.probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        return self._collect(X, _log_probabilities)

    def _l1_ratio(self, given: float | None) -> float:
        if self.penalty not in (*_L1_RATIOS, "elasticnet", "deprecated", None):
            raise InputError(f'penalty is {self.penalty!r}, not "l1", "l2", "elasticnet" or None.')
        return _L1_RATIOS.get(self.penalty or "l2", given or 0.0)


@parameters
class LogisticRegression(LogisticClassifier, Searching):
    """Logistic regression, multinomial for three classes or more. It streams, and is certified.

    Minimises C Σ loss + l1_ratio ‖w‖₁ + ½ (1 - l1_ratio) ‖w‖².

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the penalty's strength. `np.inf` is no penalty.
    l1_ratio : float, default=0.0
    penalty : {"l1", "l2", "elasticnet", None}
        scikit-learn's older way to say the same.
    class_weight : dict, "balanced" or None, default=None
    warm_start : bool, default=False
        Start from the weights of the last fit.
    solver, dual, intercept_scaling
        Accepted for scikit-learn's sake. They have no effect.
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
    """A linear support vector machine, one class against the rest. It streams, and is certified.

    Minimises C Σ loss(y (x·w + b)) + ½‖w‖², or + ‖w‖₁. Unlike scikit-learn's, it leaves b free.

    Parameters
    ----------
    penalty : {"l2", "l1"}, default="l2"
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
    C : float, default=1.0
    class_weight : dict, "balanced" or None, default=None
    warm_start : bool, default=False
    multi_class : "ovr"
    dual, intercept_scaling
        Accepted for scikit-learn's sake. They have no effect.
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

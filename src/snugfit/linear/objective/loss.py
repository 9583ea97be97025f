"""What a loss provides. Each is a named tuple of its parameters that also derives from `Loss`.

With targets y and scores s = x·w + b, the primal and dual objectives are

    P(w, b) = C Σ value(y, s) + penalty(w)
    D(a)    = C Σ dual_value(y, a) - penalty*(C Σ a x),    where Σ a = 0 if there is an intercept.

Each sum is weighted by the rows' weights, and * is the convex conjugate. A row's dual a is minus
the slope of its loss at the optimum. A loss's lowest value is 0, so that a = 0 is always valid.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import compiled_method

TINY = np.finfo(np.float64).tiny
NO_WIDTH = 1e-100  # of smoothing. At 0, a loss would have no slope at its corner
LARGEST_SCORE = 300.0  # where a step's exponential is cut off


class Slopes(NamedTuple):
    """A row's loss has the Hessian diag(curvature + coupling²) - coupling couplingᵀ."""

    duals: Array
    curvature: Array
    smoothed: Array | None = None  # for a non-smooth loss, the value that these are the slopes of
    coupling: Array | None = None  # for a loss of several scores


class NoParameters(NamedTuple):
    """For a loss that takes none. Another's fields have the names of fields of `Settings`."""


class Loss(ABC):
    is_smooth = True
    is_quadratic = False
    is_convex = True  # or else `dual_value` and `step` are not used, and the gap is an estimate
    least_target = -np.inf  # TINY stands for any number above 0
    has_deviance = False  # which is twice the value
    usual_scoring = "neg_mean_squared_error"  # of cross-validation, by scikit-learn's name
    multi_class: ClassVar[Any] = None  # the loss for over two classes. None is one against the rest
    probabilities: ClassVar[Any] = None  # or a method, from scores to a column for each class

    @abstractmethod
    def value(self, targets: Array, scores: Array) -> Array: ...

    @abstractmethod
    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        """A non-smooth loss is smoothed over about `width`. The duals are valid all the same."""

    def best_constant(self, mean_target: Array) -> Array:
        """A good score for a model without features."""
        return mean_target

    def predictions(self, scores: Array) -> Array:
        """A regression's inverse link."""
        return scores


class RowLoss(Loss):
    """A loss of one score, which dual coordinate ascent can take.

    `value`, `dual_value` and `step` are also compiled for single numbers, and all the formulas are
    compiled for a GPU, as `backends/gpu/formulas.py` describes.
    """

    @abstractmethod
    def dual_value(self, targets: Array, duals: Array) -> Array:
        """Minus the loss's convex conjugate at -a, or a bound just below that."""

    def ramps(self, targets: Array, scores: Array) -> list[Array]:
        """Each z, if the loss is a line plus up to two max(0, z), each of slope ±1."""
        return []

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        """How far a score may move before its dual would. 0 for a dual that is not at a bound."""
        return np.zeros(scores.size)

    @abstractmethod
    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        """The next dual, at which D is no lower.

        A change of 1 in the dual changes the row's own score by `curvature`.
        """


class LogLink(RowLoss):
    """Half a deviance, of a mean whose logarithm is the score."""

    has_deviance = True

    @property
    @abstractmethod
    def variance_power(self) -> float:
        """Of the mean, to which the variance is proportional."""

    def best_constant(self, mean_target: Array) -> Array:
        return np.log(np.maximum(mean_target, TINY))

    def predictions(self, scores: Array) -> Array:
        return np.exp(scores)


def row_gaps(loss: RowLoss, targets: Array, scores: Array, duals: Array) -> Array:
    """Each row's share of P - D, in units of C."""
    return loss.value(targets, scores) - loss.dual_value(targets, duals) + duals * scores


value, dual_value, step = map(compiled_method, ("value", "dual_value", "step"))

"""What a loss provides. A new one is a named tuple with these methods, in a file of its own.

With targets y and scores s = x·w + b, the primal and dual objectives are

    P(w, b) = C Σ value(y, s) + penalty(w)
    D(a)    = C Σ dual_value(y, a) - penalty*(C Σ a x),    where Σ a = 0 if there is an intercept.

Each sum is weighted by the rows' weights, and * is the convex conjugate. A row's dual a is minus
the slope of its loss at the optimum. A loss's lowest value is 0, so that a = 0 is always valid.
"""

from typing import Any, NamedTuple, Protocol

from numba.extending import overload

from snugfit.memory.arrays import Array


class Slopes(NamedTuple):
    """A row's loss has the Hessian diag(curvature + coupling²) - coupling couplingᵀ."""

    duals: Array
    curvature: Array
    smoothed: Array | None = None  # for a loss with kinks, the value that these are the slopes of
    coupling: Array | None = None  # for a loss of several scores


class Loss(Protocol):
    @property
    def most_curvature(self) -> float:
        """Of the loss as a function of its scores. Infinite at a kink."""

    def value(self, targets: Array, scores: Array) -> Array: ...

    def dual_value(self, targets: Array, duals: Array) -> Array:
        """Minus the loss's convex conjugate at -a."""

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        """Kinks are rounded over about `width`. The duals are valid all the same."""

    def best_constant(self, mean_target: Array) -> Array:
        """A good score for a model without features."""


class RowLoss(Loss, Protocol):
    """A loss of one score, which dual coordinate ascent can take."""

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        """How far a score may move before its dual would. 0 for a dual that is not at a bound."""

    @staticmethod
    def step(loss: Any, target: float, score: float, dual: float, stiffness: float) -> float:
        """The next dual, at which D is no lower. Compiled.

        A change of 1 in the dual changes the row's own score by `stiffness`.
        """


def row_gaps(
    loss: Loss, targets: Array, scores: Array, duals: Array, values: Array | None = None
) -> Array:
    """Each row's share of P - D, in units of C. `values` are the losses, if they are at hand."""
    values = loss.value(targets, scores) if values is None else values
    products = duals * scores if scores.ndim == 1 else (duals * scores).sum(axis=1)
    return values - loss.dual_value(targets, duals) + products


def step(loss: RowLoss, target: float, score: float, dual: float, stiffness: float) -> float:
    """`loss.step`, for kernels. Choosing by the loss's type keeps them in the disk cache."""
    return loss.step(loss, target, score, dual, stiffness)


@overload(step)
def _compiled_step(loss: Any, target: Any, score: Any, dual: Any, stiffness: Any) -> Any:
    chosen = loss.instance_class.step

    def run(loss: Any, target: Any, score: Any, dual: Any, stiffness: Any) -> Any:
        return chosen(loss, target, score, dual, stiffness)

    return run

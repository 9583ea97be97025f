"""What a loss provides. A new one is a named tuple with these methods, in a file of its own.

With targets y and scores s = x·w + b, the primal and dual objectives are

    P(w, b) = C Σ value(y, s) + ½‖w‖²
    D(a)    = C Σ dual_value(y, a) - ½‖C Σ a x‖²,    where Σ a = 0 if there is an intercept.

Each sum is weighted by the rows' weights.
A row's dual a is minus the slope of its loss at the optimum. It starts at 0, which must be valid.
"""

from typing import Any, Protocol

from numba.extending import overload

from snugfit.memory.arrays import Array


class Loss(Protocol):
    def value(self, targets: Array, scores: Array) -> Array: ...

    def dual_value(self, targets: Array, duals: Array) -> Array:
        """Minus the loss's convex conjugate at -a."""

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        """How far a score may move before its dual would. 0 for a dual that is not at a bound."""

    @staticmethod
    def step(target: float, score: float, dual: float, stiffness: float) -> float:
        """The next dual, at which D is no lower. Compiled.

        A change of 1 in the dual changes the row's own score by `stiffness`.
        """


def row_gaps(loss: Loss, targets: Array, scores: Array, duals: Array) -> Array:
    """Each row's share of P - D, in units of C."""
    return loss.value(targets, scores) - loss.dual_value(targets, duals) + duals * scores


def step(loss: Loss, target: float, score: float, dual: float, stiffness: float) -> float:
    """`loss.step`, for kernels. Choosing by the loss's type keeps them in the disk cache."""
    return loss.step(target, score, dual, stiffness)


@overload(step)
def _compiled_step(loss: Any, target: Any, score: Any, dual: Any, stiffness: Any) -> Any:
    chosen = loss.instance_class.step

    def run(loss: Any, target: Any, score: Any, dual: Any, stiffness: Any) -> Any:
        return chosen(target, score, dual, stiffness)

    return run

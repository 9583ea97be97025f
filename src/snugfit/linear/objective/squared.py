"""The squared error, ½ (y - s)². Its dual is the residual."""

import numpy as np

from snugfit.linear.objective.loss import NoParameters, RowLoss, Slopes
from snugfit.memory.arrays import Array


class Squared(NoParameters, RowLoss):
    is_quadratic = True

    def value(self, targets: Array, scores: Array) -> Array:
        return np.square(targets - scores) / 2

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return duals * (targets - duals / 2)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        return Slopes(targets - scores, np.ones_like(scores))

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        return dual + (target - score - dual) / (1 + curvature)

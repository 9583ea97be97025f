"""The loss of quantile q: q (y - s) above the score, and (1 - q) (s - y) below it.

Its dual lies from q - 1 to q.
"""

from typing import NamedTuple

import numpy as np

from snugfit.linear.objective.loss import RowLoss, Slopes
from snugfit.linear.objective.ramp import smoothed_ramp
from snugfit.memory.arrays import Array


class Quantile(NamedTuple):
    quantile: float = 0.5


class Pinball(Quantile, RowLoss):
    is_smooth = False
    usual_scoring = "neg_mean_pinball_loss"

    def value(self, targets: Array, scores: Array) -> Array:
        errors = targets - scores
        return np.maximum(self.quantile * errors, (self.quantile - 1) * errors)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        value, slope, curvature = smoothed_ramp(targets - scores, width)
        low = self.quantile - 1
        return Slopes(slope + low, curvature, value + low * (targets - scores))

    def ramps(self, targets: Array, scores: Array) -> list[Array]:
        return [targets - scores]

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        errors = targets - scores
        above, below = errors * (duals >= self.quantile), errors * (duals <= self.quantile - 1)
        return np.maximum(above - below, 0)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        free = dual + (target - score) / max(curvature, 1e-300)  # a row may be empty
        return min(max(free, self.quantile - 1), self.quantile)

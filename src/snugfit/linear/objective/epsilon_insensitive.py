"""The error beyond ε, max(0, |y - s| - ε). Its dual lies from -1 to 1."""

from typing import NamedTuple

import numpy as np

from snugfit.linear.objective.loss import RowLoss, Slopes
from snugfit.linear.objective.ramp import smoothed_ramp
from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import shrink


class Tolerance(NamedTuple):
    epsilon: float = 0.0


class EpsilonInsensitive(Tolerance, RowLoss):
    is_smooth = False
    usual_scoring = "neg_mean_absolute_error"

    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(np.abs(targets - scores) - self.epsilon, 0)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals - self.epsilon * np.abs(duals)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        above = smoothed_ramp(targets - scores - self.epsilon, width)
        below = smoothed_ramp(scores - targets - self.epsilon, width)
        return Slopes(above[1] - below[1], above[2] + below[2], above[0] + below[0])

    def ramps(self, targets: Array, scores: Array) -> list[Array]:
        return [targets - scores - self.epsilon, scores - targets - self.epsilon]

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        errors = targets - scores
        inside = (self.epsilon - np.abs(errors)) * (duals == 0)
        return np.maximum(inside + (duals * errors - self.epsilon) * (np.abs(duals) == 1), 0)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        curvature = max(curvature, 1e-300)  # a row may be empty
        correlation = shrink(curvature * dual + target - score, -self.epsilon, self.epsilon)
        return min(max(correlation / curvature, -1.0), 1.0)

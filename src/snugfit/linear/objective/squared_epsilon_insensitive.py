"""The squared error beyond ε, max(0, |y - s| - ε)²."""

import numpy as np

from snugfit.linear.objective.epsilon_insensitive import Tolerance
from snugfit.linear.objective.loss import RowLoss, Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import shrink


class SquaredEpsilonInsensitive(Tolerance, RowLoss):
    usual_scoring = "neg_mean_absolute_error"

    def value(self, targets: Array, scores: Array) -> Array:
        return np.square(np.maximum(np.abs(targets - scores) - self.epsilon, 0))

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return duals * (targets - duals / 4) - self.epsilon * np.abs(duals)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        errors = targets - scores
        beyond = errors - np.clip(errors, -self.epsilon, self.epsilon)
        return Slopes(2 * beyond, 2.0 * (np.abs(errors) >= self.epsilon))

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.maximum(self.epsilon - np.abs(targets - scores), 0) * (duals == 0)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        correlation = shrink(curvature * dual + target - score, -self.epsilon, self.epsilon)
        return correlation / (curvature + 0.5)

"""The squared hinge loss, max(0, 1 - ys)². Its dual is a = yp, with p of 0 or more."""

import numpy as np

from snugfit.linear.objective.loss import NoParameters, RowLoss, Slopes
from snugfit.memory.arrays import Array


class SquaredHinge(NoParameters, RowLoss):
    usual_scoring = "accuracy"

    def value(self, targets: Array, scores: Array) -> Array:
        return np.square(np.maximum(1 - targets * scores, 0))

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals - np.square(duals) / 4

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        inside = np.maximum(1 - targets * scores, 0)
        return Slopes(2 * targets * inside, 2.0 * (inside > 0))

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.maximum(targets * scores - 1, 0) * (duals == 0)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        p = target * dual
        return target * max(p + (1 - target * score - p / 2) / (curvature + 0.5), 0.0)

"""The hinge loss, max(0, 1 - ys). Its dual is a = yp, with p from 0 to 1."""

import numpy as np

from snugfit.linear.objective.loss import NoParameters, RowLoss, Slopes
from snugfit.linear.objective.ramp import smoothed_ramp
from snugfit.memory.arrays import Array


class Hinge(NoParameters, RowLoss):
    is_smooth = False
    usual_scoring = "accuracy"

    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(1 - targets * scores, 0)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        value, slope, curvature = smoothed_ramp(1 - targets * scores, width)
        return Slopes(targets * slope, curvature, value)

    def ramps(self, targets: Array, scores: Array) -> list[Array]:
        return [1 - targets * scores]

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        beyond_margin = targets * scores - 1
        return np.maximum(beyond_margin * (duals == 0) - beyond_margin * (duals == targets), 0)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        p = target * dual + (1 - target * score) / max(curvature, 1e-300)  # a row may be empty
        return target * min(max(p, 0.0), 1.0)

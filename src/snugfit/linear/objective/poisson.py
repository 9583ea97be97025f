"""Half the Poisson deviance, exp(s) - y - y (s - log y). Its dual is y less a mean of 0 or more.

The formulas are in s - log y and a / y, which keeps their digits when counts are large.
"""

import math

import numpy as np

from snugfit.linear.objective.loss import LARGEST_SCORE, TINY, LogLink, NoParameters, Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.elementary import where


class Poisson(NoParameters, LogLink):
    least_target = 0.0
    variance_power = 1.0
    usual_scoring = "neg_mean_poisson_deviance"

    def value(self, targets: Array, scores: Array) -> Array:
        units = targets + (targets == 0)
        excess = scores - np.log(units)
        return where(targets > 0, targets * (np.expm1(excess) - excess), np.exp(scores))

    def dual_value(self, targets: Array, duals: Array) -> Array:
        units, means = targets + (targets == 0), targets - duals
        log_ratios = where(
            2 * means > units,
            np.log1p(np.maximum((targets - units - duals) / units, -0.5)),
            np.log(np.maximum(means / units, TINY)),
        )
        return duals * (np.log(units) - 1) - means * log_ratios

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        means = np.exp(scores)
        return Slopes(targets - means, means)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        # As for the logistic loss: Newton, with the least curvature on the way to the wanted mean.
        mean, wanted = target - dual, math.exp(min(score, LARGEST_SCORE))
        return min(dual + (mean - wanted) / (1 + curvature * max(mean, wanted)), target)

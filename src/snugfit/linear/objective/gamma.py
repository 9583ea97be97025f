"""Half the Gamma deviance, with the mean exp(s). Its dual is y over that mean, less 1."""

import math

import numpy as np

from snugfit.linear.objective.loss import LARGEST_SCORE, TINY, LogLink, NoParameters, Slopes
from snugfit.memory.arrays import Array


class Gamma(NoParameters, LogLink):
    least_target = TINY
    variance_power = 2.0
    usual_scoring = "neg_mean_gamma_deviance"

    def value(self, targets: Array, scores: Array) -> Array:
        excess = scores - np.log(targets)
        return excess + np.expm1(-excess)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        ratios = np.maximum(1 + duals, TINY)
        return duals * np.log(targets) + (ratios - 1) - ratios * np.log(ratios)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        ratios = targets * np.exp(-scores)
        return Slopes(ratios - 1, ratios)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        # As for the logistic loss: Newton, with the least curvature on the way to the wanted ratio.
        ratio, wanted = 1 + dual, target * math.exp(min(-score, LARGEST_SCORE))
        return max(dual + (wanted - ratio) / (1 + curvature * max(ratio, wanted)), -1.0)

"""The logistic loss, log(1 + exp(-ys)). Its dual is a = yp, with p from 0 to 1."""

import numpy as np

from snugfit.linear.objective.loss import TINY, NoParameters, RowLoss, Slopes
from snugfit.linear.objective.multinomial import Multinomial
from snugfit.memory.arrays import Array
from snugfit.runtime.elementary import exp, log, log1p


class Logistic(NoParameters, RowLoss):
    usual_scoring = "neg_log_loss"
    multi_class = Multinomial

    def value(self, targets: Array, scores: Array) -> Array:
        return log1p(exp(-np.abs(scores))) - np.minimum(targets * scores, 0)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        p = targets * duals
        rest = 1 - p  # the last term corrects its rounding, in half the time of log1p
        entropy = -p * log(np.maximum(p, TINY)) - rest * log(np.maximum(rest, TINY))
        return entropy + (p - (1 - rest))

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        shrunk = np.exp(-np.abs(scores))
        likelier = 1 / (1 + shrunk)
        rarer = shrunk * likelier
        return Slopes(targets * np.where(targets * scores > 0, rarer, likelier), rarer * likelier)

    def best_constant(self, mean_target: Array) -> Array:
        return 2 * np.arctanh(mean_target.clip(1e-15 - 1, 1 - 1e-15))

    def probabilities(self, scores: Array) -> Array:
        shrunk = np.exp(-np.abs(scores))
        return np.where(scores * [-1, 1] > 0, 1, shrunk) / (1 + shrunk)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        # A Newton step towards the wanted p, with the entropy's least curvature on the way
        # there. That makes it an ascent, with one exponential and no inner loop.
        p = target * dual
        wanted = 1 / (1 + np.exp(target * score))
        flattest = min(max(0.5, min(p, wanted)), max(p, wanted))
        p += (wanted - p) / (1 + curvature * flattest * (1 - flattest))
        return target * min(max(p, 0.0), 1.0)

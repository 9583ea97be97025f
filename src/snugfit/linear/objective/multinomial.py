"""The multinomial loss, log Σ exp(s) - s[y], of one score for each class.

Its dual is the row's class, one-hot, less a vector of probabilities.
"""

import numpy as np

from snugfit.linear.objective.loss import TINY, Loss, NoParameters, Slopes
from snugfit.memory.arrays import Array


class Multinomial(NoParameters, Loss):
    def value(self, targets: Array, scores: Array) -> Array:
        return np.asarray(self.slopes(targets, scores, 0.0).smoothed)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        own = np.arange(targets.size), targets.astype(np.intp)
        shares = scores - scores.max(axis=1, keepdims=True)
        lag = -shares[own]
        odds, shares[own] = np.exp(shares, shares)[own], 0
        others, shares[own] = shares.sum(axis=1), odds
        shares *= 1 / (others + odds)[:, np.newaxis]
        duals, curvature = -shares, 1 - shares
        duals[own] = curvature[own] = others / (others + odds)  # 1 - p would lose a small one
        curvature *= shares
        return Slopes(duals, curvature, lag + np.log1p(others + np.expm1(-lag)), shares)

    def shrunk_gaps(self, values: Array, lost: float) -> Array:
        """The gaps of rows with these losses, whose duals are slopes that have `lost` a share."""
        missed = (lost - 1) * np.expm1(-values)
        return missed * np.log1p(-lost) + (1 - missed) * (np.log1p(-missed) + values)

    def best_constant(self, mean_target: Array) -> Array:
        """The mean is that of the one-hot classes."""
        logs = np.log(np.maximum(mean_target, TINY))
        return logs - logs.mean()

    def probabilities(self, scores: Array) -> Array:
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

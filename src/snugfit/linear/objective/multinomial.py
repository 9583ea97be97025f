"""The multinomial loss, log Σ exp(s) - s[y], of one score for each class.

Its dual is the row's class, one-hot, less a vector of probabilities.
"""

import numpy as np

from snugfit.linear.objective.loss import TINY, Loss, NoParameters, Slopes
from snugfit.memory.arrays import Array


class Multinomial(NoParameters, Loss):
    most_curvature = 0.5

    def value(self, targets: Array, scores: Array) -> Array:
        own = _own_class(targets)
        leads = scores - scores[own][:, np.newaxis]
        leads[own] = -np.inf
        top = leads.max(axis=1, initial=0)
        others = np.exp(leads - top[:, np.newaxis]).sum(axis=1)
        return top + np.log1p(others + np.expm1(-top))

    def dual_value(self, targets: Array, duals: Array) -> Array:
        missed = duals[_own_class(targets)]
        others = (duals * np.log(np.maximum(-duals, TINY))).sum(axis=1, where=duals < 0)
        return others - (1 - missed) * np.log1p(np.maximum(-missed, 2**-53 - 1))

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        own, shares = _own_class(targets), self.probabilities(scores)
        duals = -shares
        duals[own] = 0
        duals[own] = np.minimum(-duals.sum(axis=1), 1)  # 1 - p would lose a small one
        curvature = shares * (1 - shares)
        curvature[own] = shares[own] * duals[own]
        return Slopes(duals, curvature, coupling=shares)

    def best_constant(self, mean_target: Array) -> Array:
        """The mean is that of the one-hot classes."""
        logs = np.log(np.maximum(mean_target, TINY))
        return logs - logs.mean()

    def probabilities(self, scores: Array) -> Array:
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


def _own_class(targets: Array) -> tuple[Array, Array]:
    return np.arange(targets.size), targets.astype(np.intp)

"""The multinomial loss, log Σ exp(s) - s[y], of one score for each class.

Its dual is the row's class, one-hot, less a vector of probabilities.
"""

import math

import numpy as np

from snugfit.linear.objective.loss import TINY, Loss, NoParameters, Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel


class Multinomial(NoParameters, Loss):
    def value(self, targets: Array, scores: Array) -> Array:
        return np.asarray(self.slopes(targets, scores, 0.0).smoothed)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        missed = duals[np.arange(targets.size), targets.astype(np.intp)]
        others = (duals * np.log(np.maximum(-duals, TINY))).sum(axis=1, where=duals < 0)
        return others - (1 - missed) * np.log1p(np.maximum(-missed, 2**-53 - 1))

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        values, (duals, curvature, shares) = np.empty(len(scores)), np.empty((3, *scores.shape))
        _softmax(
            targets.astype(np.int64),
            np.ascontiguousarray(scores),
            values,
            (duals, curvature, shares),
        )
        return Slopes(duals, curvature, values, shares)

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


@kernel
def _softmax(classes: Array, scores: Array, values: Array, out: tuple[Array, Array, Array]) -> None:
    for row in range(len(scores)):
        given, own, duals, curvature, shares = (
            scores[row],
            classes[row],
            out[0][row],
            out[1][row],
            out[2][row],
        )
        top = given[0]
        for k in range(given.size):
            top = max(top, given[k])
        for k in range(given.size):
            shares[k] = _exp(given[k] - top)
        odds, shares[own], others = shares[own], 0, 0.0
        for k in range(given.size):
            others += shares[k]
        shares[own], unit = odds, 1 / (others + odds)
        for k in range(given.size):
            shares[k] = share = shares[k] * unit
            duals[k], curvature[k] = -share, share * (1 - share)
        duals[own] = missed = min(others * unit, 1.0)  # 1 - p would lose a small one
        curvature[own] = shares[own] * missed
        values[row] = (
            math.log1p(others)
            if given[own] == top
            else math.log(others + odds) + (top - given[own])
        )


@inlined
def _exp(x: float) -> float:
    """For x up to 0, as a power of two times a series. Unlike the library's, it vectorises."""
    twos = (x if x > -700 else -700.0) * 1.4426950408889634
    r = (twos - np.rint(twos)) * 0.6931471805599453
    tail = 1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r * (1 / 39916800 + r * 2.0876757e-9)))
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * tail)))
    power = np.int64((np.int64(np.int32(np.rint(twos))) + 1023) << 52).view(np.float64)
    return power * (1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * tail))))

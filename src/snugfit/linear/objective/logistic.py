"""The logistic loss, log(1 + exp(-ys)). Its dual is a = yp, with p from 0 to 1."""

import math
from typing import Any, NamedTuple

import numpy as np

from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined

_TINY = np.finfo(np.float64).tiny


class Logistic(NamedTuple):
    @property
    def most_curvature(self) -> float:
        return 0.25

    def value(self, targets: Array, scores: Array) -> Array:
        return np.log1p(np.exp(-np.abs(scores))) - np.minimum(targets * scores, 0)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        p = targets * duals
        return -p * np.log(np.maximum(p, _TINY)) - (1 - p) * np.log1p(np.maximum(-p, 2**-53 - 1))

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        shrunk = np.exp(-np.abs(scores))
        likelier = 1 / (1 + shrunk)
        rarer = shrunk * likelier
        return Slopes(targets * np.where(targets * scores > 0, rarer, likelier), rarer * likelier)

    def best_constant(self, mean_target: Array) -> Array:
        return 2 * np.arctanh(mean_target.clip(1e-15 - 1, 1 - 1e-15))

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.zeros(scores.size)

    @staticmethod
    @inlined
    def step(_: Any, target: float, score: float, dual: float, stiffness: float) -> float:
        # A Newton step towards the wanted p, with the entropy's least curvature on the way
        # there. That makes it an ascent, with one exponential and no inner loop.
        p = target * dual
        wanted = 1 / (1 + math.exp(target * score))
        flattest = min(max(0.5, min(p, wanted)), max(p, wanted))
        p += (wanted - p) / (1 + stiffness * flattest * (1 - flattest))
        return target * min(max(p, 0.0), 1.0)


def probabilities(scores: Array) -> Array:
    """Of the positive class."""
    shrunk = np.exp(-np.abs(scores))
    return np.where(scores > 0, 1, shrunk) / (1 + shrunk)

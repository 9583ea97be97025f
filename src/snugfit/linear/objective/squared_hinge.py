"""The squared hinge loss, max(0, 1 - ys)². Its dual is a = yp, with p of 0 or more."""

from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined


class SquaredHinge(NamedTuple):
    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(1 - targets * scores, 0) ** 2

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals - duals**2 / 4

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.maximum(targets * scores - 1, 0) * (duals == 0)

    @staticmethod
    @inlined
    def step(target: float, score: float, dual: float, stiffness: float) -> float:
        p = target * dual
        return target * max(p + (1 - target * score - p / 2) / (stiffness + 0.5), 0.0)

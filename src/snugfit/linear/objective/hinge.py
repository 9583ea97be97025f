"""The hinge loss, max(0, 1 - ys). Its dual is a = yp, with p from 0 to 1."""

from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined


class Hinge(NamedTuple):
    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(1 - targets * scores, 0)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        beyond_margin = targets * scores - 1
        return np.maximum(beyond_margin * (duals == 0) - beyond_margin * (duals == targets), 0)

    @staticmethod
    @inlined
    def step(target: float, score: float, dual: float, stiffness: float) -> float:
        p = target * dual + (1 - target * score) / max(stiffness, 1e-300)  # a row may be empty
        return target * min(max(p, 0.0), 1.0)

"""The squared hinge loss, max(0, 1 - ys)². Its dual is a = yp, with p of 0 or more."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined


class SquaredHinge(NamedTuple):
    @property
    def most_curvature(self) -> float:
        return 2.0

    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(1 - targets * scores, 0) ** 2

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals - duals**2 / 4

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        inside = np.maximum(1 - targets * scores, 0)
        return Slopes(2 * targets * inside, 2.0 * (inside > 0))

    def best_constant(self, mean_target: Array) -> Array:
        return mean_target

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.maximum(targets * scores - 1, 0) * (duals == 0)

    @staticmethod
    @inlined
    def step(_: Any, target: float, score: float, dual: float, stiffness: float) -> float:
        p = target * dual
        return target * max(p + (1 - target * score - p / 2) / (stiffness + 0.5), 0.0)

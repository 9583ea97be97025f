"""The squared error, ½ (y - s)². Its dual is the residual."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined


class Squared(NamedTuple):
    @property
    def most_curvature(self) -> float:
        return 1.0

    def value(self, targets: Array, scores: Array) -> Array:
        return (targets - scores) ** 2 / 2

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return duals * (targets - duals / 2)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        return Slopes(targets - scores, np.ones(scores.size))

    def best_constant(self, mean_target: Array) -> Array:
        return mean_target

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.zeros(scores.size)

    @staticmethod
    @inlined
    def step(_: Any, target: float, score: float, dual: float, stiffness: float) -> float:
        return dual + (target - score - dual) / (1 + stiffness)

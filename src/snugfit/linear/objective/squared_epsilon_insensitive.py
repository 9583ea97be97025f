"""The squared error beyond ε, max(0, |y - s| - ε)²."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, shrink


class SquaredEpsilonInsensitive(NamedTuple):
    epsilon: float = 0.0

    @property
    def most_curvature(self) -> float:
        return 2.0

    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(np.abs(targets - scores) - self.epsilon, 0) ** 2

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return duals * (targets - duals / 4) - self.epsilon * np.abs(duals)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        errors = targets - scores
        beyond = errors - errors.clip(-self.epsilon, self.epsilon)
        return Slopes(2 * beyond, 2.0 * (np.abs(errors) >= self.epsilon))

    def best_constant(self, mean_target: Array) -> Array:
        return mean_target

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        return np.maximum(self.epsilon - np.abs(targets - scores), 0) * (duals == 0)

    @staticmethod
    @inlined
    def step(loss: Any, target: float, score: float, dual: float, stiffness: float) -> float:
        pull = shrink(stiffness * dual + target - score, -loss.epsilon, loss.epsilon)
        return pull / (stiffness + 0.5)

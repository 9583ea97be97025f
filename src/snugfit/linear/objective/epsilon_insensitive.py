"""The error beyond ε, max(0, |y - s| - ε). Its dual lies from -1 to 1."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.linear.objective.hinge import rounded_ramp
from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, shrink


class EpsilonInsensitive(NamedTuple):
    epsilon: float = 0.0

    @property
    def most_curvature(self) -> float:
        return np.inf

    def value(self, targets: Array, scores: Array) -> Array:
        return np.maximum(np.abs(targets - scores) - self.epsilon, 0)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return targets * duals - self.epsilon * np.abs(duals)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        above = rounded_ramp(targets - scores - self.epsilon, width)
        below = rounded_ramp(scores - targets - self.epsilon, width)
        return Slopes(above[1] - below[1], above[2] + below[2], above[0] + below[0])

    def best_constant(self, mean_target: Array) -> Array:
        return mean_target

    def slack(self, targets: Array, scores: Array, duals: Array) -> Array:
        errors = targets - scores
        inside = (self.epsilon - np.abs(errors)) * (duals == 0)
        return np.maximum(inside + (duals * errors - self.epsilon) * (np.abs(duals) == 1), 0)

    @staticmethod
    @inlined
    def step(loss: Any, target: float, score: float, dual: float, stiffness: float) -> float:
        stiffness = max(stiffness, 1e-300)  # a row may be empty
        pull = shrink(stiffness * dual + target - score, -loss.epsilon, loss.epsilon)
        return min(max(pull / stiffness, -1.0), 1.0)

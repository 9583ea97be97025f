"""Bounds on the optimum, from one look at every row while the weights are frozen.

The primal bound is P(w, b). The dual bound needs w = C Σ a x, which holds because a single
thread makes every update, in float64. With an intercept it also needs Σ a = 0, which the solver
only approaches. So the duals of the heavier sign are shrunk to a', which sums to 0 and is still
valid, and with e = C Σ (a - a') x,

    ‖w - e‖² = ‖w‖² - 2 C Σ (a - a') x·w + ‖e‖²,    ‖e‖ ≤ C |Σ a| max ‖x‖.

Only the last term is bounded rather than computed, and it is of second order. Every sum
over rows is weighted by the rows' weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

# The gap includes an allowance for rounding: in the sums, and in w, where it adds up like noise.
_SUM_ROUNDING, _UPDATE_ROUNDING = 1e-14, 2**-52


class Bounds(NamedTuple):
    primal: float
    dual: float
    rounding: float = 0.0

    @property
    def gap(self) -> float:
        # A dual above the primal would mean lost precision, and must not read as success.
        return abs(self.primal - self.dual) / self.primal + self.rounding


@dataclass
class Iterate:
    """The weights, and what the certificate must know about the duals that made them."""

    coef: Array
    intercept: float = 0.0
    positive_duals: float = 0.0  # their weighted sum
    negative_duals: float = 0.0  # minus their sum
    largest_square: float = 0.0  # of ‖x‖, among rows whose dual has moved
    updates: int = 0

    @property
    def imbalance(self) -> float:
        return self.positive_duals - self.negative_duals


class Certificate:
    """Sums the `terms` of all rows, scored at `frozen`, into bounds."""

    def __init__(self, problem: Problem, frozen: Iterate) -> None:
        self._problem = problem
        self._frozen = frozen
        self._imbalance = frozen.imbalance if problem.fit_intercept else 0.0
        self._sums = np.zeros(2)

    def terms(self, targets: Array, weights: Array, scores: Array, duals: Array) -> Array:
        """Some rows' part of the two bounds, in units of C. Any thread may ask."""
        loss, frozen = self._problem.loss, self._frozen
        correction: Array | float = 0.0
        if self._imbalance:
            heavier = np.maximum(duals, 0) if self._imbalance > 0 else np.minimum(duals, 0)
            mass = max(frozen.positive_duals, frozen.negative_duals, abs(self._imbalance))
            excess = heavier * (abs(self._imbalance) / mass)
            duals = duals - excess
            correction = excess * (scores - frozen.intercept)
        sides = loss.value(targets, scores), loss.dual_value(targets, duals) + correction
        return np.array([(weights * side).sum() for side in sides])

    def add(self, terms: Array) -> None:
        self._sums += terms

    def bounds(self) -> Bounds:
        C, frozen = self._problem.C, self._frozen
        penalty = float(np.einsum("i,i", frozen.coef, frozen.coef)) / 2  # BLAS would start threads
        excess = C * self._imbalance
        unknown = excess * excess * frozen.largest_square / 2
        losses, dual_values = (C * self._sums).tolist()
        rounding = _SUM_ROUNDING + _UPDATE_ROUNDING * frozen.updates**0.5
        return Bounds(losses + penalty, dual_values - penalty - unknown, rounding)

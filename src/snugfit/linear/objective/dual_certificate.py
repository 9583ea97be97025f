"""Bounds on the optimum for a solver that keeps duals, from one look at every row.

The primal bound is P(w, b). The dual bound needs the pulls v = C Σ a x, which the solver knows
because a single thread makes every update, in float64. With an intercept it also needs Σ a = 0,
which the solver only approaches. So the duals of the heavier sign are shrunk until they sum to 0,
and for an L1 penalty all are shrunk until no pull is too strong. For such duals a',

    P - D = C Σ row_gap(a') + penalty(w) + penalty*(v') - w·v'.

The first shrinking moves the pulls by at most C |Σ a| max ‖x‖, and the last three terms are
bounded for that. Every sum over rows is weighted by the rows' weights.
"""

import math
from dataclasses import dataclass

import numpy as np

from snugfit.linear.objective.bounds import SUM_ROUNDING, Bounds
from snugfit.linear.objective.loss import row_gaps
from snugfit.linear.objective.penalty import inner, pieces
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

_UPDATE_ROUNDING = 2**-52  # in the pulls, where it adds up like noise


@dataclass
class Tally:
    """What the certificate must know about the duals."""

    positive: float = 0.0  # their weighted sum
    negative: float = 0.0  # minus their sum
    largest_square: float = 0.0  # of ‖x‖, among rows whose dual has moved
    updates: int = 0

    @property
    def imbalance(self) -> float:
        return self.positive - self.negative


class DualCertificate:
    """Sums the `terms` of all rows, scored at `coef`, into bounds."""

    def __init__(
        self, problem: Problem, coef: Array, pulls: Array | None, tally: Tally, binary: bool = False
    ) -> None:
        """`pulls` is None where they equal `coef`. `binary` says that every x is 0 or 1."""
        self._problem = problem
        self._imbalance = tally.imbalance if problem.fit_intercept else 0.0
        self._mass = max(tally.positive, tally.negative, abs(self._imbalance))
        self._rounding = SUM_ROUNDING + _UPDATE_ROUNDING * tally.updates**0.5
        self._penalty = problem.penalty.value(coef)
        self._sums = np.zeros(2)
        excess = problem.C * abs(self._imbalance)
        moved = excess * math.sqrt(tally.largest_square)
        self._share, self._penalty_gap = 1.0, moved * moved / 2
        if pulls is not None:
            self._bound_penalty(coef, pulls, moved, excess if binary else moved, tally)

    def terms(self, targets: Array, weights: Array, scores: Array, duals: Array) -> Array:
        """Some rows' losses and gaps, in units of C. Any thread may ask."""
        if self._imbalance:
            heavier = np.maximum(duals, 0) if self._imbalance > 0 else np.minimum(duals, 0)
            duals = duals - heavier * (abs(self._imbalance) / self._mass)
        if self._share < 1:
            duals = self._share * duals
        values = self._problem.loss.value(targets, scores)
        gaps = row_gaps(self._problem.loss, targets, scores, duals, values)
        return np.array([inner(weights, values), inner(weights, gaps)])

    def add(self, terms: Array) -> None:
        self._sums += terms

    def bounds(self) -> Bounds:
        losses, gaps = (self._problem.C * self._sums).tolist()
        primal = losses + self._penalty
        return Bounds(primal, primal - gaps - self._penalty_gap, self._rounding)

    def _bound_penalty(
        self, coef: Array, pulls: Array, moved: float, each_moved: float, tally: Tally
    ) -> None:
        penalty, parts = self._problem.penalty, list(pieces(coef.size))
        self._penalty_gap = math.inf
        if penalty.l2:
            # This part of the gap is smooth in the pulls, with curvature 1 / l2.
            gap = sum(penalty.gap(coef[part], pulls[part], 0.0) for part in parts)
            self._penalty_gap = (math.sqrt(gap) + moved / math.sqrt(2 * penalty.l2)) ** 2
        if penalty.l1:
            furthest = max(float(penalty.reach(pulls[part]).max()) for part in parts)
            share = penalty.feasible_share(furthest + each_moved)
            gap = sum(penalty.gap(coef[p], share * pulls[p], share * each_moved) for p in parts)
            in_rows = (1 - share) ** 2 * self._problem.C * (tally.positive + tally.negative)
            if gap + in_rows < self._penalty_gap:  # a guess, but either choice is valid
                self._share, self._penalty_gap = share, gap

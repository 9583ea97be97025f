"""The penalty on the weights, and its share of the duality gap.

A feature's correlation is v = C Σ a x. At the optimum it is a slope of the penalty at the weight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

_AT_ONCE = 2**15


class Penalty(NamedTuple):
    """l1 ‖w‖₁ + ½ l2 ‖w‖², and infinite at a negative weight if `positive`."""

    l1: float = 0.0
    l2: float = 1.0
    positive: bool = False

    @property
    def is_absent(self) -> bool:
        return self.l1 == self.l2 == 0

    @property
    def sparsifies(self) -> bool:
        """Whether it holds weights at exactly 0."""
        return self.l1 > 0 or self.positive

    @property
    def dead_zone(self) -> tuple[float, float]:
        """The correlations that leave a weight at 0."""
        return -np.inf if self.positive else -self.l1, self.l1

    def value(self, coef: Array) -> float:
        total = self.l2 * inner(coef, coef) / 2
        if self.l1:
            total += self.l1 * sum(float(np.abs(coef[part]).sum()) for part in pieces(len(coef)))
        return total

    def reach(self, correlations: Array) -> Array:
        """How far correlations go towards moving a weight off 0, which they do above l1."""
        return correlations if self.positive else np.abs(correlations)

    def gap(self, coef: Array, correlations: Array, errors: Array | float) -> float:
        """The largest penalty(w) + penalty*(v) - w·v, for v within `errors` of `correlations`.

        Without l2, such v must stay within l1.
        """

        def gaps(correlations: Array) -> Array:
            inside = correlations.clip(*self.dead_zone)
            of_l1 = self.l1 * np.abs(coef) - inside * coef
            if not self.l2:
                return of_l1
            return of_l1 + (correlations - inside - self.l2 * coef) ** 2 / (2 * self.l2)

        if self.l2 and not self.sparsifies:
            furthest = np.abs(correlations - self.l2 * coef) + errors
            return inner(furthest, furthest) / (2 * self.l2)
        return float(np.maximum(gaps(correlations - errors), gaps(correlations + errors)).sum())

    def feasible_share(self, furthest_reach: float) -> float:
        """The share of the duals at which no correlation goes beyond l1."""
        return min(1.0, self.l1 / furthest_reach) if furthest_reach > 0 else 1.0


def pieces(count: int) -> Iterator[slice]:
    """Work on a long vector goes by pieces, so that its temporaries stay small."""
    return (slice(start, start + _AT_ONCE) for start in range(0, count, _AT_ONCE))


def inner(left: Array, right: Array) -> float:
    return float(np.einsum("i,i", left.ravel(), right.ravel()))  # BLAS would start threads

"""Half the Tweedie deviance for a power p between 1 and 2, with the mean exp(s).

With q = p - 1, r = 2 - p and e = s - log y, it is yʳ (expm1(-q e) / q + expm1(r e) / r). Its dual
is u - v, where u and v are the sizes of the two terms' slopes. The conjugate has no closed form.
But each term's has, and for any such u and v the two add up to a valid bound.
"""

import math
from typing import NamedTuple

import numpy as np

from snugfit.linear.objective.loss import LARGEST_SCORE, TINY, LogLink, Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.elementary import exp, log, where
from snugfit.runtime.formulas import shared_formula


class Power(NamedTuple):
    power: float = 1.5

    @property
    def variance_power(self) -> float:
        return self.power


@shared_formula
def _exponents(power: Array) -> tuple[Array, Array]:
    """q and r. The power is given for each row, as a GPU would round one number to float32."""
    return power - 1, 2 - power


@shared_formula
def _newton_step(low: Array, share: Array, apart: Array) -> Array:
    smaller = exp(low)
    miss = share * low + (1 - share) * log(smaller + apart)
    return low - miss / (share + (1 - share) * smaller / (smaller + apart))


@shared_formula
def _four_steps(low: Array, share: Array, apart: Array) -> Array:
    """Written out, since a loop here would keep the one over the rows from vectorising."""
    low = _newton_step(_newton_step(low, share, apart), share, apart)
    return _newton_step(_newton_step(low, share, apart), share, apart)


class CompoundPoisson(Power, LogLink):
    least_target = 0.0
    usual_scoring = "neg_mean_tweedie_deviance"

    def value(self, targets: Array, scores: Array) -> Array:
        q, r = _exponents(self.power + 0 * targets)
        logs = np.log(targets + (targets == 0))
        terms = np.expm1(q * (logs - scores)) / q + np.expm1(r * (scores - logs)) / r
        return where(targets > 0, np.exp(r * logs) * terms, np.exp(r * scores) / r)

    def dual_value(self, targets: Array, duals: Array) -> Array:
        q, r = _exponents(self.power + 0 * targets)
        logs = log(np.maximum(targets + (targets == 0), TINY))
        units = exp(r * logs)
        # In those units the best pair has uʳ vᑫ = 1. Newton's method finds the smaller one's
        # logarithm from above, and the bound is then off by the square of its error.
        apart, share = np.maximum(np.abs(duals) / units, TINY), where(duals > 0, q, r)
        low = np.minimum((share - 1) / share * log(apart), 0)
        low = _four_steps(_four_steps(low, share, apart), share, apart)
        smaller = exp(low)
        larger = smaller + apart
        of_pair = (smaller - 1 - smaller * low) / (1 - share) + (
            larger - 1 - larger * log(larger)
        ) / share
        return where(targets > 0, duals * logs + units * of_pair, duals * (log(apart) - 1) / r)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        q, r = _exponents(self.power + 0 * targets)
        u, v = targets * np.exp(-q * scores), np.exp(r * scores)
        return Slopes(u - v, q * u + r * v)

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        # Newton, with a bound on the loss's curvature from the dual's own score to this one.
        power = self.power + 0 * target
        q, r = power - 1, 2 - power
        u = target * math.exp(min(-q * score, LARGEST_SCORE))
        v = math.exp(min(r * score, LARGEST_SCORE))
        unit = math.exp(r * math.log(target + (target == 0))) * (target > 0)
        most = max(q * u + r * v, unit + max(q * dual, -r * dual))
        new = dual + (u - v - dual) / (1 + curvature * most)
        return new - max(new, 0.0) * (target == 0)

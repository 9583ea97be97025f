"""Half the Tweedie deviance of any power p, and which loss serves each power and link.

The deviances here are not convex in the score, so they have no dual. Their curvature is held above
a share of Fisher's, which is that where the target equals its mean.
"""

import numpy as np

from snugfit.linear.objective.compound_poisson import Power
from snugfit.linear.objective.loss import TINY, LogLink, Slopes
from snugfit.memory.arrays import Array
from snugfit.runtime.elementary import where
from snugfit.runtime.formulas import shared_formula

_NEAR_0 = 1e-20  # in place of an exponent of 0, where the deviance is a limit
_OF_FISHERS = 0.1
_OUTSIDE = 1e30  # the loss of a mean that is not above 0, from which a step backtracks


def loss_for(power: float, link: str) -> str:
    """Its name among the family's losses."""
    if link == "identity" or (link == "auto" and power <= 0):
        return "tweedie_identity" if power else "squared"
    if 1 < power < 2:
        return "compound_poisson"
    return {1.0: "poisson", 2.0: "gamma"}.get(power, "tweedie_log")


@shared_formula
def _half_deviance(power: Array, targets: Array, log_means: Array) -> Array:
    first, second = 1 - power + _NEAR_0, 2 - power + _NEAR_0
    logs = np.log(where(targets > 0, targets, 1.0))
    excess = log_means - logs
    terms = np.expm1(second * excess) / second - np.expm1(first * excess) / first
    of_means = np.exp(second * log_means) / second - targets * np.exp(first * log_means) / first
    # Only the normal distribution's deviance has a term in a negative target alone.
    return where(
        targets > 0, np.exp(second * logs) * terms, of_means + targets * targets / 2 * (power == 0)
    )


class LogTweedie(Power, LogLink):
    is_convex = False
    usual_scoring = "neg_mean_tweedie_deviance"

    @property
    def least_target(self) -> float:  # type: ignore[override]
        return -np.inf if self.power <= 0 else 0.0 if self.power < 2 else TINY

    def value(self, targets: Array, scores: Array) -> Array:
        return _half_deviance(self.power + 0 * targets, targets, scores)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        means, scales = np.exp(scores), np.exp((1 - self.power) * scores)
        exact = means + (self.power - 1) * (targets - means)
        return Slopes(scales * (targets - means), scales * np.maximum(exact, _OF_FISHERS * means))

    def dual_value(self, targets: Array, duals: Array) -> Array:
        return 0 * duals

    def step(self, target: float, score: float, dual: float, curvature: float) -> float:
        return dual


class IdentityTweedie(LogTweedie):
    def value(self, targets: Array, scores: Array) -> Array:
        log_means = np.log(where(scores > 0, scores, 1.0))
        inside = _half_deviance(self.power + 0 * targets, targets, log_means)
        return where(scores > 0, inside, _OUTSIDE)

    def slopes(self, targets: Array, scores: Array, width: float) -> Slopes:
        means = where(scores > 0, scores, 1.0)
        scales, exact = np.exp(-self.power * np.log(means)), 1 + self.power * (targets / means - 1)
        return Slopes(scales * (targets - means), scales * np.maximum(exact, _OF_FISHERS))

    def best_constant(self, mean_target: Array) -> Array:
        return mean_target

    def predictions(self, scores: Array) -> Array:
        return scores

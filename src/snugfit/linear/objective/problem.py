"""What a fit minimises, and the one registry of the models and their losses."""

import pkgutil
from typing import Any, NamedTuple

from snugfit.linear.objective.penalty import Penalty


class Family(NamedTuple):
    """The objective is C Σ loss + penalty, or scale · Σ loss + alpha · penalty."""

    estimator: str  # the class, in snugfit and in scikit-learn, that has this objective
    losses: dict[str, Any]  # types of `RowLoss`, the command's default first
    strength: str = "C"  # its name
    classifies: bool = False
    averages: bool = False  # the scale is 1 over the total weight
    factor: float = 1.0  # on the whole objective
    takes_infinite_C: bool = False


def _losses(**homes: str) -> dict[str, Any]:
    """Each loss by its name, from its "module:Class" in this package."""
    return {name: pkgutil.resolve_name(f"{__package__}.{home}") for name, home in homes.items()}


FAMILIES = {
    "logistic": Family(
        "LogisticRegression",
        _losses(logistic="logistic:Logistic"),
        classifies=True,
        takes_infinite_C=True,
    ),
    "svm": Family(
        "LinearSVC",
        _losses(
            hinge="hinge:Hinge",
            squared_hinge="squared_hinge:SquaredHinge",
        ),
        classifies=True,
    ),
    "svr": Family(
        "LinearSVR",
        _losses(
            epsilon_insensitive="epsilon_insensitive:EpsilonInsensitive",
            squared_epsilon_insensitive="squared_epsilon_insensitive:SquaredEpsilonInsensitive",
        ),
    ),
    "ridge": Family("Ridge", _losses(squared="squared:Squared"), "alpha", factor=2.0),
    "lasso": Family("Lasso", _losses(squared="squared:Squared"), "alpha", averages=True),
    "elasticnet": Family("ElasticNet", _losses(squared="squared:Squared"), "alpha", averages=True),
    "poisson": Family(
        "PoissonRegressor", _losses(poisson="poisson:Poisson"), "alpha", averages=True
    ),
    "gamma": Family("GammaRegressor", _losses(gamma="gamma:Gamma"), "alpha", averages=True),
    "tweedie": Family(
        "TweedieRegressor",
        _losses(
            squared="squared:Squared",
            poisson="poisson:Poisson",
            compound_poisson="compound_poisson:CompoundPoisson",
            gamma="gamma:Gamma",
            tweedie_log="tweedie:LogTweedie",
            tweedie_identity="tweedie:IdentityTweedie",
        ),
        "alpha",
        averages=True,
    ),
    "quantile": Family(
        "QuantileRegressor", _losses(pinball="pinball:Pinball"), "alpha", averages=True
    ),
}
LOSSES = {name: kind for family in FAMILIES.values() for name, kind in family.losses.items()}


class Problem(NamedTuple):
    """C Σ loss(y, x·w + b) + penalty(w), where b is free or 0.

    The penalty's l1 and l2 sum to 1, unless both are 0.
    """

    loss: Any  # a `Loss`, and with one score a `RowLoss`
    C: float
    fit_intercept: bool
    penalty: Penalty = Penalty()
    scores: int = 1  # of each row

    @property
    def has_certificate(self) -> bool:
        """Or else no finite bound on the optimum is known, and the gap is an estimate."""
        return self.loss.is_convex and not self.penalty.is_absent

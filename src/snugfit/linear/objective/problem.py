"""What a fit minimises, and the one registry of the models and their losses."""

from typing import Any, NamedTuple

from snugfit.linear.objective.compound_poisson import CompoundPoisson
from snugfit.linear.objective.epsilon_insensitive import EpsilonInsensitive
from snugfit.linear.objective.gamma import Gamma
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.logistic import Logistic
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.pinball import Pinball
from snugfit.linear.objective.poisson import Poisson
from snugfit.linear.objective.squared import Squared
from snugfit.linear.objective.squared_epsilon_insensitive import SquaredEpsilonInsensitive
from snugfit.linear.objective.squared_hinge import SquaredHinge
from snugfit.linear.objective.tweedie import IdentityTweedie, LogTweedie


class Family(NamedTuple):
    """The objective is C Σ loss + penalty, or scale · Σ loss + alpha · penalty."""

    estimator: str  # the class, in snugfit and in scikit-learn, that has this objective
    losses: dict[str, Any]  # types of `RowLoss`, the command's default first
    strength: str = "C"  # its name
    classifies: bool = False
    averages: bool = False  # the scale is 1 over the total weight
    factor: float = 1.0  # on the whole objective
    takes_infinite_C: bool = False


FAMILIES = {
    "logistic": Family(
        "LogisticRegression", {"logistic": Logistic}, classifies=True, takes_infinite_C=True
    ),
    "svm": Family("LinearSVC", {"hinge": Hinge, "squared_hinge": SquaredHinge}, classifies=True),
    "svr": Family(
        "LinearSVR",
        {
            "epsilon_insensitive": EpsilonInsensitive,
            "squared_epsilon_insensitive": SquaredEpsilonInsensitive,
        },
    ),
    "ridge": Family("Ridge", {"squared": Squared}, "alpha", factor=2.0),
    "lasso": Family("Lasso", {"squared": Squared}, "alpha", averages=True),
    "elasticnet": Family("ElasticNet", {"squared": Squared}, "alpha", averages=True),
    "poisson": Family("PoissonRegressor", {"poisson": Poisson}, "alpha", averages=True),
    "gamma": Family("GammaRegressor", {"gamma": Gamma}, "alpha", averages=True),
    "tweedie": Family(
        "TweedieRegressor",
        {
            "squared": Squared,
            "poisson": Poisson,
            "compound_poisson": CompoundPoisson,
            "gamma": Gamma,
            "tweedie_log": LogTweedie,
            "tweedie_identity": IdentityTweedie,
        },
        "alpha",
        averages=True,
    ),
    "quantile": Family("QuantileRegressor", {"pinball": Pinball}, "alpha", averages=True),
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

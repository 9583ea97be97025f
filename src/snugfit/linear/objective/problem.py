"""What a fit minimises."""

from typing import Any, NamedTuple

from snugfit.linear.objective.epsilon_insensitive import EpsilonInsensitive
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.logistic import Logistic
from snugfit.linear.objective.loss import RowLoss
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.poisson import Poisson
from snugfit.linear.objective.squared import Squared
from snugfit.linear.objective.squared_epsilon_insensitive import SquaredEpsilonInsensitive
from snugfit.linear.objective.squared_hinge import SquaredHinge

LOSSES: dict[str, type[RowLoss]] = {
    "logistic": Logistic,
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "squared": Squared,
    "epsilon_insensitive": EpsilonInsensitive,
    "squared_epsilon_insensitive": SquaredEpsilonInsensitive,
    "poisson": Poisson,
}


class Problem(NamedTuple):
    """C Σ loss(y, x·w + b) + penalty(w), where b is free or 0.

    The penalty's l1 and l2 sum to 1, unless both are 0.
    """

    loss: Any  # a `Loss`, and with one score a `RowLoss`
    C: float
    fit_intercept: bool
    penalty: Penalty = Penalty()
    scores: int = 1  # of each row

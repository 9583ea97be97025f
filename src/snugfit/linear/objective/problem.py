"""What a fit minimises."""

from typing import NamedTuple

from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.logistic import Logistic
from snugfit.linear.objective.loss import Loss
from snugfit.linear.objective.squared_hinge import SquaredHinge

LOSSES: dict[str, Loss] = {
    "logistic": Logistic(),
    "hinge": Hinge(),
    "squared_hinge": SquaredHinge(),
}


class Problem(NamedTuple):
    """C Σ loss(y, x·w + b) + ½‖w‖², where b is free or 0."""

    loss: Loss
    C: float
    fit_intercept: bool

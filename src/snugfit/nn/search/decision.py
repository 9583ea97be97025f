"""What has been chosen for one shape of batch."""

from typing import NamedTuple

from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.workload import Workload
from snugfit.nn.search.constraints import Budget, Findings
from snugfit.nn.techniques.strategy import Strategy


class Decision(NamedTuple):
    strategy: Strategy
    prediction: Prediction
    plain: Prediction
    workload: Workload
    budget: Budget
    findings: Findings  # under which it was made
    needed: int | None = None  # a limit that would do, if no strategy fits

    @property
    def is_plain(self) -> bool:
        return self.prediction is self.plain

    @property
    def peak(self) -> int:
        return max(self.budget.held, self.budget.base + int(self.prediction.likely))

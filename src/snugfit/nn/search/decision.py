"""What has been chosen for one shape of batch."""

from typing import NamedTuple

from snugfit.nn.costs.model import Prediction
from snugfit.nn.costs.workload import Workload
from snugfit.nn.search.constraints import Findings, StepBudget
from snugfit.nn.techniques.strategy import Strategy

_LEEWAY = 0.04  # of the peak. Without any, a heap near its peak is trimmed before each operator


class Decision(NamedTuple):
    strategy: Strategy
    prediction: Prediction
    plain: Prediction
    workload: Workload
    budget: StepBudget
    findings: Findings  # under which it was made
    needed: int | None = None  # a limit that would do, if no strategy fits
    unproven_limit: int = 0  # a lower one, which would do if a trial passes that had no room

    @property
    def is_plain(self) -> bool:
        return self.prediction is self.plain

    @property
    def room(self) -> int:
        """That the limit has beyond what the step needs."""
        return self.budget.ceiling - self.budget.limit_for(self.prediction)

    @property
    def step_bytes(self) -> int:
        """At the peak, beside the budget's base. A trimmed heap may use some of the room."""
        likely = int(self.prediction.likely)
        leeway = min(max(0, self.room), int(_LEEWAY * (self.budget.base + likely)))
        return likely + leeway * self.prediction.is_trimmed

    @property
    def peak(self) -> int:
        return max(self.budget.held, self.budget.base + self.step_bytes)

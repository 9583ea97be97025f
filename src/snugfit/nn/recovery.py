"""What to learn from a step that has failed before it changed a weight."""

import traceback
from dataclasses import replace
from typing import Any

import torch

from snugfit.errors import InputError, MemoryLimitError
from snugfit.memory.limits import format_size
from snugfit.nn.costs.workload import Workload
from snugfit.nn.planner import Planner
from snugfit.nn.running.accumulation import UnevenError
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings
from snugfit.nn.search.decision import Decision
from snugfit.nn.techniques.registry import in_order
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.verification import Verifier

_FIRST_SHORTFALL = 0.1  # of a plan that ran out of memory. It doubles with each try


class Recovery:
    """For the tries of one step."""

    def __init__(self, planner: Planner, runner: Runner, batch: Any) -> None:
        self._planner, self._runner, self._batch = planner, runner, batch
        self._shortfall = _FIRST_SHORTFALL

    def is_worth_trying(self, error: Exception, decision: Decision) -> bool:
        """Whether the error may be the plan's, and every process has met it."""
        if any(isinstance(error, each.errors) for each in decision.strategy.kinds):
            is_alone = self._runner.training.group.size == 1
            return (
                is_alone or isinstance(error, UnevenError) or self._runner.execution.has_told_others
            )
        if self._runner.training.group.size > 1 or isinstance(error, InputError):
            return False
        return isinstance(error, torch.OutOfMemoryError) or not decision.is_plain

    def findings_after(
        self, error: Exception, decision: Decision, findings: Findings
    ) -> Findings | None:
        """For the next try. None if the error is the user's own."""
        traceback.clear_frames(error.__traceback__)  # which hold the step's tensors
        blamed = [each for each in in_order(decision.strategy) if isinstance(error, each.errors)]
        if blamed:  # of several, one whose tensors need not come back
            return findings.dropping({type(min(blamed, key=lambda x: x.is_lasting)): str(error)})

        def measure() -> Any:
            return self._planner.budget(decision.workload, self._batch, findings)

        if isinstance(error, torch.OutOfMemoryError):
            budget, prediction = measure(), decision.prediction
            if not budget.fits(prediction):  # more is held than was, and the budget shows that
                return findings
            lacking = budget.ceiling - budget.limit_for(prediction)
            lacking += 1 + int(self._shortfall * prediction.likely)
            self._shortfall = min(2 * self._shortfall, 0.5)
            return replace(findings, unseen_bytes=findings.unseen_bytes + lacking)
        now = findings.dropping(decision.findings.dropped)
        try:
            tracer = Tracer(self._runner.training, self._batch, self._runner.device.place.type)
            workload, strategy = Workload.of(tracer), decision.strategy
            verifier = Verifier(self._runner, tracer, workload, strategy, now, measure)
            dropped = verifier.blame(self._batch)
        except Exception:  # so the plain step fails too, or nothing can be told
            return None
        return findings.dropping(dropped) if dropped else None


def out_of_memory(limit: int, limit_name: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"The step ran out of memory under the {limit_name} of {format_size(limit)}, where it "
        "cannot start again. How much it needs is not known. Plan with a higher limit.",
        2 * limit,
    )

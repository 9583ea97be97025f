"""A step under the decision for its batch. If it fails in time, it starts again under another."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from snugfit.errors import InputError, MemoryLimitError
from snugfit.memory.limits import format_size
from snugfit.nn.costs.workload import Workload
from snugfit.nn.decision_cache import DecisionCache
from snugfit.nn.devices.tier import TierFullError
from snugfit.nn.planner import Planner
from snugfit.nn.running.accumulation import RECORDED, NewCallsError, UnevenError
from snugfit.nn.running.execution import SharedError
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings
from snugfit.nn.search.decision import Decision
from snugfit.nn.techniques.registry import in_order
from snugfit.nn.techniques.strategy import Kind
from snugfit.nn.tracing.tracer import Tracer, in_a_line
from snugfit.nn.training.batches import count_rows
from snugfit.nn.training.snapshot import Snapshot
from snugfit.nn.verification import Verifier

Result = TypeVar("Result")

_FIRST_SHORTFALL, _MOST_SHORTFALL = 0.1, 0.5  # of a plan that ran out of memory. It doubles


class PlannedStep:
    decision: Decision  # for the latest batch
    _before: Snapshot  # the step that is under way

    def __init__(self, runner: Runner, planner: Planner, findings: Findings) -> None:
        self._runner, self._training, self._device = runner, runner.training, runner.device
        self._planner, self._cache = planner, DecisionCache(planner, runner, findings)

    def run(self, batch: Any, work: Callable[[], Result]) -> Result:
        """Whatever a step that is given up has found is forgotten: the next may not meet it."""
        errors = list[str]()
        self.decision = self._cache.for_batch(batch)
        known = self._cache.findings
        try:
            with self.explaining_errors():
                while not (results := self._try(batch, work, errors)):
                    self.decision = self._cache.for_batch(batch)
        except BaseException:
            if known is not self._cache.findings:
                self._cache.learn(known)
            raise
        return results[0]

    def backward(self, batch: Any) -> Tensor:
        """For the `work` of a `run`."""
        loss, execution = self._runner.backward(batch), self._runner.execution
        is_split = self._training.group.size == 1 and count_rows(batch) > execution.most_rows
        if is_split and len(self._before.changes()) > execution.rule.changes:
            raise UnevenError(RECORDED)
        return loss

    def drop(self, kind: Kind, reason: str) -> None:
        """For the steps to come."""
        self._cache.learn(self._cache.findings.dropping({kind: reason}))

    def prepare(self, batch: Any) -> None:
        """Plan for it, and move the model to where that has it."""
        self.run(batch, lambda: None)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        self._runner.begin_step()
        try:
            try:
                yield
            except (torch.OutOfMemoryError, TierFullError) as error:
                limit = self._device.limit
                raise MemoryLimitError(
                    f"Under the {self._device.limit_name} of {format_size(limit)}, the step ran "
                    f"out of room where it cannot start again ({in_a_line(error)}). How much it "
                    "needs is not known. Plan with a higher limit.",
                    2 * limit,
                ) from error
        except BaseException as error:
            if self._runner.has_changed_weights:
                error.add_note("Some weights have had this step's update, and others have not.")
            raise

    def _try(self, batch: Any, work: Callable[[], Result], errors: list[str]) -> list[Result]:
        """With its result, or empty if the findings have changed and it is to start again."""
        strategy, prediction, _, workload, _, findings, *_ = self.decision
        before: Snapshot | None = None
        try:
            with self._device.enforced(), self._training.group.running():
                evidence = findings.evidence(strategy)
                run = self._runner.settle(workload, prediction.trace, in_order(strategy), evidence)
                is_counted = not self._training.compile and self._training.group.size == 1
                run.peak = self.decision.peak
                run.known_calls = self._cache.findings.calls if is_counted else None
                before = self._snapshot()
                self._before = before
                return [work()]
        except Exception as error:
            if self._runner.has_changed_weights or not self._may_be_the_plans(error):
                raise
            _free_frames(error)
            self._runner.clear_gradients()
            after, is_out_of_memory = self._snapshot(), isinstance(error, torch.OutOfMemoryError)
            if before:  # an allocator would not repeat itself word for word, but that state may
                before.restore(only_tensors=is_out_of_memory and repr(error) in errors)
            if is_out_of_memory:
                self._cache.learn(self._after_running_out(batch, len(errors)))
                errors.append(repr(error))
            elif found := self._after_an_error(batch, error):
                self._cache.learn(found)
            else:
                after.restore()
                raise
        return []

    def _may_be_the_plans(self, error: Exception) -> bool:
        if self._training.group.size > 1:  # all have to start again
            return isinstance(error, SharedError)
        is_planned = isinstance(error, torch.OutOfMemoryError) or not self.decision.is_plain
        return is_planned and not isinstance(error, InputError)

    def _after_running_out(self, batch: Any, times_before: int) -> Findings:
        findings, prediction = self._cache.findings, self.decision.prediction
        budget = self._planner.budget(self.decision.workload, batch, findings)
        if not (budget.fits(prediction) or times_before):  # more is held, and the budget shows it
            return findings
        lacking = max(0, budget.ceiling - budget.limit_for(prediction)) + 1
        lacking += int(min(_FIRST_SHORTFALL * 2**times_before, _MOST_SHORTFALL) * prediction.likely)
        return replace(findings, unseen_bytes=findings.unseen_bytes + lacking)

    def _after_an_error(self, batch: Any, error: Exception) -> Findings | None:
        """Without the technique that caused it. None if it is the user's own."""
        findings, strategy = self._cache.findings, self.decision.strategy
        if isinstance(error, NewCallsError):
            return replace(findings, proven={}, calls=findings.calls | error.calls)
        techniques = in_order(strategy.joined(*self._everyones_techniques()))
        if blamed := [each for each in techniques if isinstance(error, each.errors)]:
            # Of several, one whose tensors need not come back.
            return findings.dropping({type(min(blamed, key=lambda x: x.is_lasting)): str(error)})
        try:
            workload = Workload.of(tracer := Tracer(self._training, batch, self._device.place.type))
            measure = partial(self._planner.budget, workload, batch, findings)
            now = findings.dropping(self.decision.findings.dropped)
            dropped = Verifier(self._runner, tracer, workload, strategy, now, measure).blame(batch)
        except Exception:  # so the plain step fails too, or nothing can be told
            return None
        return findings.dropping(dropped) if dropped else None

    def _everyones_techniques(self) -> list[Any]:
        strategies = self._training.group.gather(self.decision.strategy)
        return [each for strategy in strategies for each in strategy.techniques]

    def _snapshot(self) -> Snapshot:
        """A plain step on a CPU never starts again."""
        if self.decision.is_plain and not self._device.hardware.is_accelerator:
            return Snapshot(self._device.place, ())
        changed = self.decision.workload.changed_tensors()
        return Snapshot(self._device.place, self._training.roots, changed)


def _free_frames(error: BaseException | None) -> None:
    """They hold the step's tensors."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

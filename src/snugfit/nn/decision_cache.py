"""The decisions made so far. One serves any batch that is no larger along any axis."""

import itertools
import multiprocessing
from dataclasses import replace
from typing import Any, NamedTuple

from snugfit.errors import InputError
from snugfit.nn.planner import Planner
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings
from snugfit.nn.search.decision import Decision
from snugfit.nn.search.explanation import refusal
from snugfit.nn.training.batches import Shapes, batch_bytes, count_rows, shapes_of

_LEAST_SHARE_TO_REUSE = 0.5  # a smaller batch than this is worth a decision of its own


class _Entry(NamedTuple):
    shapes: Shapes
    size: int
    decision: Decision
    is_plain: bool  # in every process

    def covers(self, shapes: Shapes) -> bool:
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return False
        return all(map(int.__le__, sum(shapes, ()), sum(self.shapes, ())))


class DecisionCache:
    def __init__(self, planner: Planner, runner: Runner, findings: Findings) -> None:
        self._planner, self._training, self._device = planner, runner.training, runner.device
        self._entries: dict[int, _Entry] = {}  # by numbers that are the same in all processes
        self._numbers, self._workers = itertools.count(), 0
        self._modes: object = None
        self.findings = self._first_findings = findings

    def for_batch(self, batch: Any) -> Decision:
        """Or `MemoryLimitError`."""
        shapes, size, gather = shapes_of(batch), batch_bytes(batch), self._training.group.gather
        if not shapes:
            raise InputError("The batch holds no tensor. Convert it before it goes to loss_fn.")
        covering = {k: each.size for k, each in self._entries.items() if each.covers(shapes)}
        told = gather((count_rows(batch), size, covering, *self._changes()))
        rows, sizes, coverings, other_modes, more_workers = zip(*told, strict=True)
        if not all(rows):
            where = f" in process {rows.index(0)}. Drop the last batch" * (len(rows) > 1)
            raise InputError(f"The batch has no rows{where}.")
        if any(other_modes):  # what was found was for another graph
            self.learn(replace(self._first_findings, unseen_bytes=self.findings.unseen_bytes))
        elif any(more_workers):
            self.learn(self.findings)
        shared = (k for k in self._entries if all(k in each for each in coverings))
        totals = {k: sum(each[k] for each in coverings) for k in shared}
        nearest = self._entries[min(totals, key=totals.__getitem__)] if totals else None
        if nearest and (
            nearest.is_plain or sum(sizes) >= _LEAST_SHARE_TO_REUSE * min(totals.values())
        ):
            return nearest.decision
        decision, findings = self._planner.decide(batch, self.findings)
        if decision.needed and not nearest:
            error = refusal(decision, self._device.limit, self._device.limit_name)
            if self._entries:
                error.add_note("This batch is larger than those before. Plan with the largest.")
            raise error
        decision = nearest.decision if nearest and decision.needed else decision
        self.findings = findings.requiring(decision.strategy.lasting)
        self._entries = {
            number: entry
            for number, entry in self._entries.items()
            if all(gather(self.findings.allow(entry.decision.strategy)))
        }
        entry = _Entry(shapes, size, decision, all(gather(decision.is_plain)))
        self._entries[next(self._numbers)] = entry
        return decision

    def learn(self, findings: Findings) -> None:
        """Every batch is planned anew."""
        self.findings = findings
        self._entries.clear()

    def _changes(self) -> tuple[bool, bool]:
        """Since the last batch: whether the graph may be another, and there are more workers."""
        training, before, workers = self._training, self._modes, self._workers
        self._modes = (
            [weight.requires_grad for weight in training.weights()],
            list(training.named_tensors()),
            [module.training for module in training.model.modules()],
            len(training.param_groups()),
            training.has_gradient_hooks(),
            len(training.step_pre_hooks()),
        )
        self._workers = max(workers, len(multiprocessing.active_children()))
        return self._modes != before, self._workers > workers

"""The decisions made so far. One serves any batch that is no larger along any axis."""

import itertools
import math
import multiprocessing
from dataclasses import replace
from typing import Any, NamedTuple

from snugfit.errors import InputError, MemoryLimitError
from snugfit.nn.planner import Planner
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings
from snugfit.nn.search.decision import Decision
from snugfit.nn.search.explanation import refusal
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.training.batches import Shapes, batch_bytes, count_rows, full_masks, shapes_of
from snugfit.nn.training.module_calls import ModuleCall

_LEAST_SHARE_TO_REUSE = 0.5  # a smaller batch than this is worth a decision of its own
_MOST_GROWTH = 2  # of a batch, beyond which its traces are taken anew


class _Outline(NamedTuple):
    """Of a batch."""

    form: object
    shapes: Shapes
    masks: list[bool]  # that are full
    size: int

    @classmethod
    def of(cls, batch: Any) -> "_Outline":
        shapes, form = shapes_of(batch), batch.form if isinstance(batch, ModuleCall) else None
        return cls((form, list(map(len, shapes))), shapes, full_masks(batch), batch_bytes(batch))

    def is_like(self, other: "_Outline") -> bool:
        return other.form == self.form and all(map(bool.__ge__, other.masks, self.masks))

    def covers(self, other: "_Outline") -> bool:
        sizes = sum(other.shapes, ()), sum(self.shapes, ())
        return self.is_like(other) and all(map(int.__le__, *sizes))

    def growth(self, other: "_Outline", rows: int) -> float:
        """The most that a tensor's row has grown, or a tensor that does not have the `rows`."""
        most = 1.0
        for ours, theirs in zip(self.shapes, other.shapes, strict=True):
            sizes = list(zip(ours, theirs, strict=True))[ours[:1] == (rows,) :]
            most = max(most, math.prod(max(1, new / max(old, 1)) for old, new in sizes))
        return most


class _CachedDecision(NamedTuple):
    batch: _Outline
    decision: Decision
    is_plain: bool  # in every process
    tracer: Tracer | None  # unless the decision was extended from another
    repeats: int  # of the call before a backward pass, as far as was known then


class DecisionCache:
    def __init__(self, planner: Planner, runner: Runner, findings: Findings) -> None:
        self._planner, self._training, self._device = planner, runner.training, runner.device
        self._entries: dict[
            int, _CachedDecision
        ] = {}  # by numbers that are the same in all processes
        self._numbers, self._workers = itertools.count(), 0
        self._modes: object = None
        self._accumulates = False
        self._proven_for: tuple[object, object] = None, None
        self._factors: set[object] = set()  # the modules' numbers that have been other than 0
        self.findings = self._first_findings = findings

    def for_batch(self, batch: Any) -> Decision:
        """Or `MemoryLimitError`."""
        outline, gather = _Outline.of(batch), self._training.group.gather
        if not outline.shapes:
            raise InputError("The batch holds no tensor. Convert it before it goes to loss_fn.")
        covering = {k: x.batch.size for k, x in self._entries.items() if x.batch.covers(outline)}
        told = gather((count_rows(batch), outline.size, covering, *self._changes()))
        rows, sizes, coverings, other_modes, take_more = zip(*told, strict=True)
        if not all(rows):
            where = f" in process {rows.index(0)}. Drop the last batch" * (len(rows) > 1)
            raise InputError(f"The batch has no rows{where}.")
        if any(other_modes):  # what was found was for another graph
            self.learn(replace(self._first_findings, unseen_bytes=self.findings.unseen_bytes))
        elif any(take_more):
            self.learn(self.findings)
        shared = (k for k in self._entries if all(k in each for each in coverings))
        totals = {k: sum(each[k] for each in coverings) for k in shared}
        repeats = self._training.repeats_of(batch)
        best = min(totals, key=lambda k: (-self._entries[k].repeats, totals[k]), default=-1)
        if (nearest := self._entries.get(best)) and nearest.repeats == repeats:
            if nearest.is_plain or sum(sizes) >= _LEAST_SHARE_TO_REUSE * totals[best]:
                return nearest.decision
        elif extended := self._extended(batch, outline, repeats):
            entry = _CachedDecision(outline, extended, extended.is_plain, None, repeats)
            self._entries[next(self._numbers)] = entry
            return extended
        if isinstance(batch, ModuleCall):
            self._forget_proofs_unless_for(batch)
        traces: Tracer | None
        try:
            decision, findings, traces = self._planner.decide(batch, self.findings)
        except MemoryLimitError:  # there is no room to trace it
            if not nearest or self._training.group.size > 1:
                raise
            decision, findings, traces = nearest.decision, self.findings, None
        if decision.needed and not nearest:
            # Under a higher limit, the steps before this one will leave more behind.
            more = 2 * self._device.hardware.margin * bool(self._entries)
            lower = decision.unproven_limit and decision.unproven_limit + more
            decision = decision._replace(needed=decision.needed + more, unproven_limit=lower)
            error = refusal(decision, self._device.limit, self._device.limit_name)
            if self._entries:
                advice = " Plan with the largest." * (not self._training.hosting)
                error.add_note(f"This batch is larger than those before.{advice}")
            raise error
        if nearest and decision.needed:
            decision, traces = nearest.decision, None
        self.findings = findings.requiring(decision.strategy.lasting)
        if self._training.hosting:  # one backward pass and one update follow all of a step's calls
            shared_kinds = (each for each in decision.strategy.kinds if not each.acts_on_passes)
            self.findings = self.findings.requiring(decision.strategy.only(shared_kinds))
        self._entries = {
            number: entry
            for number, entry in self._entries.items()
            if all(gather(self.findings.allow(entry.decision.strategy)))
        }
        entry = _CachedDecision(outline, decision, all(gather(decision.is_plain)), traces, repeats)
        self._entries[next(self._numbers)] = entry
        return decision

    def _forget_proofs_unless_for(self, call: ModuleCall) -> None:
        """Other arguments may couple the rows, and another module is another graph."""
        name, form = self._proven_for
        proven = {
            rewrites: {k: x for k, x in each.items() if form == call.form or not k.splits_batch}
            for rewrites, each in self.findings.proven.items()
            if name == call.name
        }
        self.findings, self._proven_for = (
            replace(self.findings, proven=proven),
            (call.name, call.form),
        )

    def _extended(self, batch: Any, outline: _Outline, repeats: int) -> Decision | None:
        """From the traces of a batch that was nearly as large. Other processes would not follow."""
        found, rows = [], count_rows(batch)
        for each in (x for x in self._entries.values() if x.repeats == repeats):
            if each.tracer and each.batch.is_like(outline) and self._training.group.size == 1:
                growth = each.batch.growth(outline, each.tracer.whole.rows)
                if growth * max(1, rows / each.tracer.whole.rows) <= _MOST_GROWTH:
                    found.append((growth, each.decision, each.tracer))
        if not found:
            return None
        growth, decision, tracer = min(found, key=lambda each: each[0])
        return self._planner.extend(decision, tracer.stretched(rows, growth), batch)

    def learn(self, findings: Findings) -> None:
        """Every batch is planned anew."""
        self.findings = findings
        self._entries.clear()

    def _changes(self) -> tuple[bool, bool]:
        """Since the last batch: whether the graph may be another, and a step may take more."""
        training, before, workers = self._training, self._modes, self._workers
        self._modes = (
            [weight.requires_grad for weight in training.weights()],
            list(training.named_tensors()),
            [module.training for module in training.model.modules()],
            len(training.param_groups()),
            training.has_gradient_hooks(),
            len(training.step_pre_hooks()),
        )
        accumulated, self._accumulates = self._accumulates, training.accumulates
        self._workers = max(workers, len(multiprocessing.active_children()))
        takes_more = self._workers > workers or self._accumulates > accumulated
        # A factor of 0, as in a warm-up, hides from a trial that it couples rows.
        factors = {
            (module, name)
            for module in training.model.modules()
            for name, value in vars(module).items()
            if type(value) in (int, float) and value
        }
        is_split = any(
            k.splits_batch for x in self._entries.values() for k in x.decision.strategy.kinds
        )
        is_new = is_split and not factors <= self._factors
        self._factors |= factors
        return self._modes != before or is_new, takes_more

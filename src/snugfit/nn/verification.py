"""Whether a strategy gives the plain step's gradients, by a trial that stays within the budget."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from snugfit.memory.limits import format_size
from snugfit.nn.costs.model import predict
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.runner import Runner
from snugfit.nn.running.trial import Outcome, Trial
from snugfit.nn.search.constraints import Budget, Findings, Verdict
from snugfit.nn.techniques.registry import TECHNIQUES, in_order
from snugfit.nn.techniques.strategy import Kind, Strategy, Technique
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.tracing.tracer import Tracer, in_a_line
from snugfit.nn.training.batches import moved, shortened, unlike_rows

_ROWS = (5, 3, 2)  # odd where that is cheap, so that the parts are uneven
_LENGTH = 64  # of a shortened row
_CHEAP_SECONDS = 0.3  # for one pass
_OUT_OF_MEMORY = MemoryError, torch.OutOfMemoryError


class NoTrialError(Exception):
    """None could be made. The message says why."""

    def __init__(self, reason: str, limit: int = 0) -> None:
        super().__init__(reason)
        self.limit = limit  # that would have room for one, if that was what it lacked


class Verifier:
    """All the processes of a group use it together, on the first one's rows."""

    def __init__(
        self,
        runner: Runner,
        workload: Workload,
        strategy: Strategy,
        findings: Findings,
        measure: Callable[[], Budget],
    ) -> None:
        self._runner, self._group, self._measure = runner, runner.training.group, measure
        self._findings, self._whole = findings, workload
        self._tried = strategy.only(each for each in strategy.kinds if each.acts_on_passes)
        self._splits = any(each.splits_batch for each in strategy.kinds)
        lasting = strategy.only(k for k in strategy.kinds - self._tried.kinds if k.is_lasting)
        required = findings.required
        self._floor = lasting.joined(*(each for each in required.techniques if each.is_lasting))
        self._least, self._ceiling = math.inf, runner.device.ceiling()

    def verify(self, batch: Any) -> Verdict:
        """The strategy's techniques that are proven, or those that are dropped."""
        reason, self._least = "", math.inf
        for trial, reference in self._trials(self._small_batches(batch)):
            try:
                expected = trial.outcome(in_order(reference), {})
                reason = "a trial's loss or gradients are 0 or not finite" * expected.says_little
            except _OUT_OF_MEMORY:
                reason = "its trial ran out of memory"
            except Exception as error:
                reason = f"the plain step fails in a trial ({in_a_line(error)})"
            if not (reason := max(self._group.gather(reason))):
                return self._compare(trial, reference, expected)
        limit = max(self._group.gather(0 if self._least == math.inf else int(self._least)))
        if reason or not limit:
            raise NoTrialError(reason or "the slower tier has no room for its trial")
        raise NoTrialError(f"its trial takes a limit of {format_size(limit)}", limit)

    def verify_past_the_limit(self, batch: Any, needed: int) -> tuple[Verdict, int]:
        """Where the limit is passed already, a trial can only improve the advice.

        Also returns a limit, of `needed` or more, that has room for the trial.
        """
        self._ceiling, device = needed, self._runner.device
        try:
            return self.verify(batch), needed
        except NoTrialError as error:
            has_room = 0 < error.limit < device.held() + device.free() / 2
            if not all(self._group.gather(has_room)):
                raise
            self._ceiling = error.limit + device.hardware.margin // 2
        return self.verify(batch), self._ceiling

    def blame(self, batch: Any) -> dict[Kind, str]:
        """The techniques that fail on this batch, unless the plain step does too."""
        batches = [(batch, self._whole.trace), *self._small_batches(batch)]
        for trial, reference in self._trials(iter(batches)):
            try:
                expected = trial.outcome(in_order(reference), {})
            except _OUT_OF_MEMORY:
                continue
            except Exception:
                break
            return self._compare(trial, reference, expected).dropped
        return {}

    def _compare(self, trial: Trial, reference: Strategy, expected: Outcome) -> Verdict:
        tried = [each.for_trial(trial.workload) for each in in_order(self._tried)]
        rewritten, evidence = reference.joined(*self._tried.rewrites), dict[Kind, Any]()

        def failure(test: Callable[..., str | None], *arguments: Any) -> str | None:
            try:
                found = test(*arguments)
            except _OUT_OF_MEMORY:
                raise NoTrialError("its trial ran out of memory") from None
            except Exception as error:
                is_own = any(isinstance(error, each.errors) for each in tried)
                found = str(error) if is_own else f"it fails in a trial ({in_a_line(error)})"
            return next(filter(None, self._group.gather(found)), None)

        def check(kind: Kind) -> None:
            evidence[kind] = kind.check(trial, in_order(rewritten))

        def difference(*techniques: Technique) -> str | None:
            if (strategy := rewritten.joined(*techniques)) == reference:
                return None
            found = trial.outcome(in_order(strategy), evidence)
            words = expected.difference(found, trial.workload.trace.eps)
            return words and f"{words} in a trial"

        dropped = {type(each): why for each in tried if (why := failure(check, type(each)))}
        if not (dropped or (together := failure(difference, *tried))):
            return Verdict(evidence, {})
        if why := failure(difference):  # the others were tried on top of these
            return Verdict({}, {type(each): why for each in self._tried.rewrites})
        alone = ((type(each), failure(difference, each)) for each in tried if not dropped)
        dropped = dropped or {kind: why for kind, why in alone if why}
        return Verdict({}, dropped or {type(tried[0]): together or ""})

    def _small_batches(self, batch: Any) -> Iterator[tuple[Any, Trace]]:
        """With their traces: the cheap ones first, and the whole batch as a last resort."""
        place, whole = self._runner.device.place, self._whole.trace
        sizes = [rows for rows in _ROWS if rows <= max(whole.rows, 2 * self._splits)] or [1]
        few = {rows: unlike_rows(batch, rows) for rows in sizes[0 if self._splits else -1 :]}
        scaled = {rows: whole.scaled(rows) for rows in few}
        if self._group.size > 1:
            few, scaled = self._group.gather((moved(few, torch.device("cpu")), scaled))[0]
            few = moved(few, place)
        cheap = [rows for rows in few if self._is_cheap(scaled[rows])]
        yield from ((few[rows], scaled[rows]) for rows in cheap)
        if (short := shortened(few[max(few)], _LENGTH)) is not None and (
            trace := self._trace(short)
        ):
            for rows in few:
                if rows == min(few) or self._is_cheap(trace.scaled(rows)):
                    yield unlike_rows(short, rows), trace.scaled(rows)
        yield from ((few[rows], scaled[rows]) for rows in {min(few)} - {*cheap})
        if self._group.size == 1 and whole.rows > min(few):
            yield batch, whole

    def _trace(self, batch: Any) -> Trace | None:
        try:
            trace = Tracer(self._whole.training, batch, self._runner.device.place.type).whole
        except Exception:  # the model takes only rows of their full size
            trace = None
        return trace if all(self._group.gather(bool(trace))) else None

    def _is_cheap(self, trace: Trace) -> bool:
        seconds = trace.operators["flops"].sum() / self._whole.hardware.flops
        return all(self._group.gather(seconds <= _CHEAP_SECONDS))

    def _trials(self, batches: Iterator[tuple[Any, Trace]]) -> Iterator[tuple[Trial, Strategy]]:
        """For each batch, with the fewest exact techniques under which it fits, if any do."""
        training, use = self._whole.training, self._whole.optimizer
        has_state = np.array([bool(training.optimizer.state.get(w)) for w in training.weights()])
        use = use._replace(state=use.state * has_state, of_one=0.0, of_the_last=0.0, of_all=0.0)
        for batch, trace in batches:
            workload, budget = self._whole._replace(trace=trace, optimizer=use), self._measure()
            tried, fitting = (
                [x.for_trial(workload) for x in self._tried.techniques],
                list[Strategy](),
            )
            for each in self._references(workload):
                both = [predict(workload, trace, in_order(x)) for x in (each, each.joined(*tried))]
                if all(map(budget.can_offload, both)):
                    self._least = min(self._least, limit := max(map(budget.limit_for, both)))
                    fitting += [each] * (limit <= self._ceiling)
            if all(self._group.gather(bool(fitting))):
                limit, splits = self._ceiling, self._splits
                yield Trial(self._runner, workload, batch, limit, fixes_draws=splits), fitting[0]

    def _references(self, workload: Workload) -> Iterator[Strategy]:
        yield (strategy := self._floor)
        for kind in TECHNIQUES:
            if kind.is_exact and kind not in self._findings.dropped:
                for option in kind.options(workload):
                    yield (strategy := strategy.joined(option))

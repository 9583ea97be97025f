"""Whether a strategy gives the plain step's gradients, by a trial that stays within a limit."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.memory.limits import format_size
from snugfit.nn.costs.model import predict
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.runner import Runner
from snugfit.nn.running.trial import Outcome, Trial
from snugfit.nn.search.constraints import Findings, StepBudget, Verdict
from snugfit.nn.techniques.registry import TECHNIQUES, in_order
from snugfit.nn.techniques.strategy import Kind, Strategy, Technique
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.tracing.tracer import Tracer, in_a_line
from snugfit.nn.training.batches import count_rows, moved, shortened, unlike_rows

_ROWS = (5, 3, 2)  # odd where that is cheap, so that the parts are uneven
_LENGTH = 32  # of a shortened row
_CHEAP_SECONDS = 0.18  # for one pass
_OUT_OF_MEMORY, _RAN_OUT = (MemoryError, torch.OutOfMemoryError), "its trial ran out of memory"


class NoTrialError(Exception):
    """None could be made. The message says why."""

    def __init__(self, reason: str, limit: int = 0) -> None:
        super().__init__(reason)
        self.limit = limit  # that would have room for one, if that was what it lacked


class _Setup(NamedTuple):
    batch: Any
    workload: Workload
    rewritten: Trace  # of the batch, under the techniques that rewrite its pass
    reference: Strategy  # which only moves data, so that the plain step fits
    limit: int  # that it takes


class Verifier:
    """All the processes of a group use it together, on the first one's rows."""

    def __init__(
        self,
        runner: Runner,
        tracer: Tracer,
        workload: Workload,
        strategy: Strategy,
        findings: Findings,
        measure: Callable[[], StepBudget],
    ) -> None:
        self._runner, self._gather, self._measure = runner, runner.training.group.gather, measure
        self._dropped, self._tracer, self._whole = findings.dropped, tracer, workload
        self._tried = strategy.only(each for each in strategy.kinds if each.acts_on_passes)
        self._splits = any(each.splits_batch for each in strategy.kinds)
        untried = strategy.techniques - self._tried.techniques
        self._floor = findings.required.joined(*untried).lasting

    def verify(self, batch: Any, wanted: int, most: int) -> tuple[Verdict, int]:
        """Within the `wanted` limit if it can, and else in the least up to `most`.

        Also returns the limit that it took.
        """
        setups, every = itertools.tee(self._setups(self._small_batches(batch)))
        reason, failed, least = "", list[Any](), 0

        def by_need() -> Iterator[_Setup]:
            yield from (each for each in setups if all(self._gather(each.limit <= wanted)))
            yield from sorted(every, key=lambda each: max(self._gather(each.limit)))

        for setup in by_need():
            if any(setup.batch is each for each in failed):
                continue
            if any(self._gather(setup.limit > most)):
                least = max(self._gather(setup.limit))
                break
            try:
                expected = (trial := self._trial(setup, most)).outcome(
                    in_order(setup.reference), {}
                )
                reason = "a trial's loss or gradients are 0 or not finite" * expected.says_little
            except _OUT_OF_MEMORY:
                reason = _RAN_OUT
            except Exception as error:
                reason = f"the plain step fails in a trial ({in_a_line(error)})"
            if not (reason := max(self._gather(reason))):
                return self._compare(trial, setup.reference, expected), setup.limit
            failed.append(setup.batch)
        if reason or not least:
            raise NoTrialError(reason or "the slower tier has no room for its trial")
        raise NoTrialError(f"its trial takes a limit of {format_size(least)}", least)

    def blame(self, batch: Any) -> dict[Kind, str]:
        """The techniques that fail on this batch, unless the plain step does too."""
        batches = itertools.chain([(batch, self._tracer)], self._small_batches(batch))
        most = self._runner.device.ceiling()
        if setup := next((each for each in self._setups(batches) if each.limit <= most), None):
            try:
                expected = (trial := self._trial(setup, most)).outcome(
                    in_order(setup.reference), {}
                )
            except Exception:
                return {}
            return self._compare(trial, setup.reference, expected).dropped
        return {}

    def _trial(self, setup: _Setup, limit: int) -> Trial:
        return Trial(
            self._runner,
            setup.workload,
            setup.rewritten,
            setup.batch,
            limit,
            fixes_draws=self._splits,
        )

    def _compare(self, trial: Trial, reference: Strategy, expected: Outcome) -> Verdict:
        tried = [each.for_trial(trial.workload) for each in in_order(self._tried)]
        rewritten, evidence = reference.joined(*self._tried.rewrites), dict[Kind, Any]()

        def failure(test: Callable[..., str | None], *arguments: Any) -> str | None:
            try:
                found = test(*arguments)
            except _OUT_OF_MEMORY:
                found = _RAN_OUT
            except Exception as error:
                is_own = any(isinstance(error, each.errors) for each in tried)
                found = str(error) if is_own else f"it fails in a trial ({in_a_line(error)})"
            if _RAN_OUT in (reasons := self._gather(found)):
                raise NoTrialError(_RAN_OUT)
            return next(filter(None, reasons), None)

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
        movers: list[Technique] = []  # that have passed. The others may not fit without them
        for each in [] if dropped else sorted(tried, key=lambda each: not each.only_moves_data):
            if why := failure(difference, each, *movers):
                dropped[type(each)] = why
            elif each.only_moves_data:
                movers.append(each)
        return Verdict({}, dropped or {type(tried[0]): together or ""})

    def _small_batches(self, batch: Any) -> Iterator[tuple[Any, Tracer]]:
        """Each with a tracer of such rows: the cheap ones first, and the whole as a last resort."""
        (training, whole, hardware, *_), place = self._whole, self._runner.device.place
        sizes = [rows for rows in _ROWS if rows <= max(whole.rows, 2 * self._splits)] or [1]
        few = {rows: unlike_rows(batch, rows) for rows in sizes[0 if self._splits else -1 :]}
        tracer, thinned = self._tracer, None
        if training.group.size > 1:
            few = moved(self._gather(moved(few, torch.device("cpu")))[0], place)
            tracer = Tracer(training, few[max(few)], place.type)

        def is_cheap(tracer: Tracer, rows: int) -> bool:
            seconds = tracer.whole.scaled(rows).operators["flops"].sum() / hardware.flops
            return all(self._gather(seconds <= _CHEAP_SECONDS))

        cheap = [rows for rows in few if is_cheap(tracer, rows)]
        yield from ((few[rows], tracer) for rows in cheap)
        if (short := shortened(few[max(few)], _LENGTH)) is not None:
            with suppress(Exception):  # the model may take only rows of their full size
                thinned = Tracer(training, short, place.type)
        for rows in few if all(self._gather(bool(thinned))) else ():
            if thinned and (rows == min(few) or is_cheap(thinned, rows)):
                yield unlike_rows(short, rows), thinned
        yield from ((few[rows], tracer) for rows in {min(few)} - {*cheap})
        if training.group.size == 1 and whole.rows > min(few):
            yield batch, tracer

    def _setups(self, batches: Iterable[tuple[Any, Tracer]]) -> Iterator[_Setup]:
        """For each batch, with ever more data moved. A trial makes no update."""
        training, use = self._whole.training, self._whole.optimizer
        has_state = np.array([bool(training.optimizer.state.get(w)) for w in training.weights()])
        use = use._replace(state=use.state * has_state, of_one=0.0, of_the_last=0.0, of_all=0.0)
        movers = [each for each in TECHNIQUES if each.only_moves_data and each not in self._dropped]
        for batch, tracer in batches:
            trace = tracer.whole.scaled(rows := count_rows(batch))
            if not (rewritten := tracer.at(rows, self._tried.rewrites)):
                continue
            workload, budget = self._whole._replace(trace=trace, optimizer=use), self._measure()
            tried = [each.for_trial(workload) for each in self._tried.techniques]
            options = (option for kind in movers for option in kind.options(workload))
            for each in itertools.accumulate(options, Strategy.joined, initial=self._floor):
                both = (
                    predict(workload, trace, in_order(each)),
                    predict(workload, rewritten, in_order(each.joined(*tried))),
                )
                if all(self._gather(all(map(budget.can_offload, both)))):
                    yield _Setup(batch, workload, rewritten, each, max(map(budget.limit_for, both)))

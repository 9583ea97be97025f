"""The fastest strategy that fits a budget, and the smallest of all."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from snugfit.nn.costs.model import Prediction, predict
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.hardware import TENSORS_USE_GLIBC
from snugfit.nn.search.constraints import Findings, StepBudget
from snugfit.nn.search.decision import Decision
from snugfit.nn.techniques.micro_batches import MicroBatches
from snugfit.nn.techniques.registry import TECHNIQUES, in_order
from snugfit.nn.techniques.strategy import BlockTechnique, Strategy
from snugfit.nn.tracing.tracer import Tracer

_MOST_DOUBT = 0.07  # of the peak: a looser heap is faster, but its size is less certain
_MOST_KEPT = 16  # predictions, whose tables take memory
_MOST_GUESSES = 2  # from scaled traces, that are each confirmed by a trace of their own

Candidate = tuple[Strategy, Prediction]


def decide(
    tracer: Tracer,
    workload: Workload,
    findings: Findings,
    measure: Callable[[], StepBudget],
    repeats: int = 1,
) -> Decision:
    """If no strategy fits, the decision has the smallest, and the limit that this needs.

    The activations of `repeats` calls stay on the device together, if that is faster than moving
    the earlier ones to the slower tier and back.
    """
    alone = _decide(tracer, workload, findings, measure)
    lacking = alone.budget._replace(repeats=repeats).lacks(alone.prediction)
    if repeats == 1 or alone.needed or lacking <= 0:
        return alone
    together = _decide(tracer, workload, findings, lambda: measure()._replace(repeats=repeats))
    moved = min(lacking, (repeats - 1) * alone.prediction.saved_bytes)
    more = repeats * (together.prediction.seconds - alone.prediction.seconds)
    return alone if together.needed or more > 2 * moved / workload.hardware.transfer else together


def _decide(
    tracer: Tracer, workload: Workload, findings: Findings, measure: Callable[[], StepBudget]
) -> Decision:
    plain, required, guesses = predict(workload, tracer.whole), findings.required, 0
    may_be_plain = required.rows(workload.rows) == workload.rows
    may_be_plain &= required.kinds <= {MicroBatches}
    may_be_plain &= not workload.training.group.is_pipeline  # which is faster in more parts
    while True:
        budget = measure()  # anew, since tracing takes memory
        if may_be_plain and budget.fits(plain):
            return Decision(required, plain, plain, workload, budget, findings)
        search = Search(tracer, workload, findings, budget)
        found = search.fastest(may_guess=guesses < _MOST_GUESSES)
        strategy, prediction = found or search.smallest()
        if not tracer.confirm(strategy.rows(workload.rows), strategy.rewrites):
            needed = None if found else budget.limit_for(prediction)
            return Decision(strategy, prediction, plain, workload, budget, findings, needed)
        guesses += 1


class Search:
    """Techniques that are chosen block by block are added to each combination of the others."""

    def __init__(
        self, tracer: Tracer, workload: Workload, findings: Findings, budget: StepBudget
    ) -> None:
        self._tracer, self._workload, self._budget = tracer, workload, budget
        self._required, self._recent = findings.required, dict[Strategy, Prediction]()
        kinds = [k for k in TECHNIQUES if k not in findings.dropped and k.options(workload)]
        self._by_block = [each for each in kinds if issubclass(each, BlockTechnique)]
        self._others = [each for each in kinds if not issubclass(each, BlockTechnique)]

    def fastest(self, *, may_guess: bool = True) -> Candidate | None:
        """Each way to split is tried with the frames in the order of their time without a split."""
        best, seconds = None, math.inf
        frames = sorted(self._frames, key=lambda each: self._frames[each][0])
        extras = [self._frames[each][0] - self._frames[frames[0]][0] for each in frames]
        starts = [(self._least_seconds(split, frames), split) for split in self._splits]
        for start, split in sorted(starts, key=lambda each: each[0]):
            if start >= seconds:
                break
            if not any(self._fits(top) for top in self._tops(split, self._smallest_frames)):
                continue
            for extra, frame in zip(extras, frames, strict=True):
                if start + extra >= seconds:
                    break
                for strategy, found in self._fitting(frame.joined(*split.techniques), seconds):
                    if found.seconds < seconds and (may_guess or not found.trace.is_scaled):
                        best, seconds = (strategy, found), found.seconds
        return best

    def smallest(self) -> Candidate:
        ends = {frozenset(each.kinds): each for each in self._splits}.values()  # the last of a kind
        bare = [x.joined(*split.techniques) for split in ends for x in self._smallest_frames]
        bare = list(filter(self._is_possible, bare)) or [self._required]
        tops = [ladder[-1] for each in bare for ladder in self._ladders(each)]
        possible = [x for x in bare + tops if self._budget.can_offload(self.predict(x))] or bare
        found = ((each, self.predict(each)) for each in possible)
        return min(found, key=lambda each: (each[1].worst, each[1].seconds))

    def predict(self, strategy: Strategy) -> Prediction:
        if strategy not in self._recent:
            trace = self._tracer.at(strategy.rows(self._workload.rows), strategy.rewrites)
            assert trace is not None
            self._recent[strategy] = predict(self._workload, trace, in_order(strategy))
            if len(self._recent) > _MOST_KEPT:
                del self._recent[next(iter(self._recent))]
        return self._recent[strategy]

    @functools.cached_property
    def _frames(self) -> dict[Strategy, tuple[float, bool]]:
        """The combinations of what neither splits the batch nor is chosen by block.

        Each has its time, and whether the slower tier has room for it.
        """
        kinds = (kind for kind in self._others if not kind.splits_batch)
        options = itertools.product(*([None, *kind.options(self._workload)] for kind in kinds))
        found = dict.fromkeys(self._required.joined(*filter(None, each)) for each in options)
        frames = list(filter(self._is_possible, found)) or [self._required]
        predictions = zip(frames, map(self.predict, frames), strict=True)
        return {x: (each.seconds, self._budget.can_offload(each)) for x, each in predictions}

    @functools.cached_property
    def _splits(self) -> list[Strategy]:
        """One rules out the others."""
        options = (x for k in self._others if k.splits_batch for x in k.options(self._workload))
        found = dict.fromkeys(map(self._required.joined, options))
        return [self._required, *filter(self._is_possible, found)]

    @functools.cached_property
    def _smallest_frames(self) -> list[Strategy]:
        """Those that the slower tier has room for, and that no other such frame goes beyond."""
        frames = [each for each, (_, has_room) in self._frames.items() if has_room]
        found = [
            each
            for each in frames
            if not any(
                x != each and x.rewrites == each.rewrites and x.joined(*each.techniques) == x
                for x in frames
            )
        ]
        return found or [self._required]

    def _is_possible(self, strategy: Strategy) -> bool:
        workload = self._workload
        is_whole = all(each.suits(strategy, workload) for each in strategy.techniques)
        return is_whole and bool(self._tracer.at(strategy.rows(workload.rows), strategy.rewrites))

    def _fits(self, strategy: Strategy) -> bool:
        return self._budget.fits(self.predict(strategy))

    def _least_seconds(self, split: Strategy, frames: list[Strategy]) -> float:
        joined = (each.joined(*split.techniques) for each in frames)
        return next((self.predict(x).seconds for x in joined if self._is_possible(x)), math.inf)

    def _tops(self, split: Strategy, frames: list[Strategy]) -> Iterator[Strategy]:
        for frame in filter(self._is_possible, (x.joined(*split.techniques) for x in frames)):
            yield frame
            yield from (ladder[-1] for ladder in self._ladders(frame))

    def _fitting(self, frame: Strategy, seconds: float) -> Iterator[Candidate]:
        """The frame with as few blocks as will do, of each ladder. None of them may take longer."""
        if not self._is_possible(frame) or (bare := self.predict(frame)).seconds >= seconds:
            return
        budget = self._budget
        if (
            bare.allocations.totals()[-1] + budget.base > budget.ceiling
        ):  # no block helps the update
            return
        for ladder in [[frame]] if self._fits(frame) else self._ladders(frame):
            if self._fits(ladder[-1]):
                found = self.predict(
                    strategy := ladder[bisect.bisect(ladder, False, key=self._fits)]
                )
                doubt = (found.worst - found.likely) / (budget.base + found.likely)
                # Without control of the allocator, no other strategy would be more certain.
                is_sure = found.is_certain or doubt <= _MOST_DOUBT or not TENSORS_USE_GLIBC
                if is_sure and budget.can_offload(found):
                    yield strategy, found

    def _ladders(self, frame: Strategy) -> Iterator["_Ladder"]:
        """Strategies that each take one more block: by price, among some of the techniques."""
        bare = self.predict(frame)
        prices = {kind: kind.prices(self._workload, bare) for kind in self._by_block}
        steps = [(kind, block) for kind in prices for block in prices[kind]]
        steps.sort(key=lambda step: prices[step[0]][step[1]])
        orders = [
            tuple(step for step in steps if step[0] in kinds)
            for count in range(len(prices), 0, -1)
            for kinds in itertools.combinations(prices, count)
        ]
        return (_Ladder(frame, order) for order in dict.fromkeys(orders))


class _Ladder(Sequence[Strategy]):
    def __init__(self, frame: Strategy, steps: tuple[tuple[Any, int], ...]) -> None:
        self._frame, self._steps = frame, steps

    def __len__(self) -> int:
        return len(self._steps) + 1

    def __getitem__(self, count: Any) -> Any:
        blocks = defaultdict(set)
        for kind, block in self._steps[: count % len(self)]:
            blocks[kind].add(block)
        found = (kind.beside(blocks) for kind in blocks)
        return self._frame.joined(*(each for each in found if each.blocks))

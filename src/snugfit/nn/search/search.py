"""The fastest strategy that fits a budget, and the smallest of all."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator

from snugfit.nn.costs.model import Prediction, predict
from snugfit.nn.costs.workload import Workload
from snugfit.nn.search.constraints import Budget, Findings
from snugfit.nn.search.decision import Decision
from snugfit.nn.techniques.registry import TECHNIQUES, in_order
from snugfit.nn.techniques.strategy import BlockTechnique, Strategy
from snugfit.nn.tracing.tracer import Tracer

_MOST_DOUBT = 0.07  # of the peak: a looser heap is faster, but its size is less certain
_MOST_GUESSES = 2  # from scaled traces, that are each confirmed by a trace of their own

Candidate = tuple[Strategy, Prediction]


def decide(
    tracer: Tracer, workload: Workload, findings: Findings, measure: Callable[[], Budget]
) -> Decision:
    """If no strategy fits, the decision has the smallest, and the limit that this needs."""
    plain, required, guesses = predict(workload, tracer.whole), findings.required, 0
    may_be_plain = required.rows(workload.rows) == workload.rows
    may_be_plain &= all(each.splits_batch for each in required.techniques)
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
        self, tracer: Tracer, workload: Workload, findings: Findings, budget: Budget
    ) -> None:
        self._tracer, self._workload, self._budget = tracer, workload, budget
        self._required = findings.required
        kinds = [k for k in TECHNIQUES if k not in findings.dropped and k.options(workload)]
        self._by_block = [each for each in kinds if issubclass(each, BlockTechnique)]
        self._others = [each for each in kinds if not issubclass(each, BlockTechnique)]

    def fastest(self, *, may_guess: bool = True) -> Candidate | None:
        best, seconds, budget = None, math.inf, self._budget

        def fits(strategy: Strategy) -> bool:
            return budget.fits(self.predict(strategy))

        for frame, bare in sorted(self._combinations(), key=lambda each: each[1].seconds):
            if bare.seconds >= seconds or (bare.trace.is_scaled and not may_guess):
                continue
            for ladder in [[frame]] if budget.fits(bare) else self._ladders(frame, bare):
                if fits(ladder[-1]):
                    found = self.predict(strategy := ladder[bisect.bisect(ladder, False, key=fits)])
                    doubt = (found.worst - found.likely) / (budget.base + found.likely)
                    is_certain = found.is_certain or doubt <= _MOST_DOUBT
                    if found.seconds < seconds and is_certain and budget.can_offload(found):
                        best, seconds = (strategy, found), found.seconds
        return best

    def smallest(self) -> Candidate:
        bare = list(self._combinations())
        ends = min(each.trace.rows for _, each in bare), self._workload.rows
        bare = [each for each in bare if each[1].trace.rows in ends and each[1].is_certain] or bare
        tops = {ladder[-1]: None for each in bare for ladder in self._ladders(*each)}
        found = bare + [(each, self.predict(each)) for each in tops]
        possible = [each for each in found if self._budget.can_offload(each[1])] or bare
        return min(possible, key=lambda each: (each[1].worst, each[1].seconds))

    def predict(self, strategy: Strategy) -> Prediction:
        trace = self._tracer.at(strategy.rows(self._workload.rows), strategy.rewrites)
        assert trace is not None
        return predict(self._workload, trace, in_order(strategy))

    def _combinations(self) -> Iterator[Candidate]:
        workload = self._workload
        options = ([None, *kind.options(workload)] for kind in self._others)
        found = (self._required.joined(*filter(None, x)) for x in itertools.product(*options))
        for strategy in dict.fromkeys(found):
            is_whole = all(each.suits(strategy, workload) for each in strategy.techniques)
            if is_whole and self._tracer.at(strategy.rows(workload.rows), strategy.rewrites):
                yield strategy, self.predict(strategy)

    def _ladders(self, frame: Strategy, bare: Prediction) -> Iterator[list[Strategy]]:
        """Strategies that each take one more block: by price, and technique after technique."""
        prices = {kind: kind.prices(self._workload, bare) for kind in self._by_block}
        steps = [(kind, block) for kind in prices for block in prices[kind]]
        steps.sort(key=lambda step: prices[step[0]][step[1]])
        orders = [tuple(steps)] + [
            tuple(step for kind in kinds for step in steps if step[0] is kind)
            for count in range(1, len(prices) + 1)
            for kinds in itertools.permutations(prices, count)
        ]
        for order in dict.fromkeys(orders):
            added = (kind(frozenset([block])) for kind, block in order)
            yield list(itertools.accumulate(added, Strategy.joined, initial=frame))

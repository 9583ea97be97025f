"""Dual coordinate ascent, one pass at a time.

One thread makes every update, in an order fixed by the seed. The others read windows and score
them against a frozen copy of the weights, which yields the certificate and each row's priority.
"""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from snugfit.data.rows import copy_rows, score_rows, sum_rows
from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, deal
from snugfit.linear.backends.cpu import Batch, ascend
from snugfit.linear.objective.certificate import Bounds, Certificate, Iterate
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.checkpoint import Fill, State
from snugfit.linear.solvers.intercept import InterceptRule
from snugfit.linear.solvers.plan import Plan
from snugfit.linear.solvers.scanner import Scanner, ScoredWindow
from snugfit.linear.solvers.working_set import WorkingSet, priorities
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

SLOW_PASS = 0.5  # a pass that leaves more than this share of the gap calls in the working set
INNER_GAP_SHARE = 0.05  # the working set is solved to this share of the last certified gap
INNER_PASSES = 4  # but for at most as many updates as this many passes make,
LEAST_INNER_ENTRIES = 20_000_000  # or as touch this many entries
ROW_COST_IN_ENTRIES = 30
LEAST_UPDATES_PER_CHECK = 2000


def load_kernels(problem: Problem, source: Source) -> None:
    rows, nothing, no_rows = source.layout.allocate(0, 0), np.empty(0), np.empty(0, np.int64)
    score_rows(rows, nothing, 0.0, nothing)
    sum_rows(rows, 0, nothing)
    copy_rows(rows, no_rows, rows, 0)
    ascend(problem, Batch(rows, nothing, nothing, nothing), no_rows, Iterate(nothing), 0.0)


class _Prepared(NamedTuple):
    terms: Array
    order: Array
    offer: tuple[Array, Array] | None  # row numbers and priorities


class DualAscent:
    def __init__(
        self,
        problem: Problem,
        source: Source,
        encode: LabelEncoder,
        plan: Plan,
        job: Job,
        seed: int,
    ) -> None:
        self._problem = problem
        self._source = source
        self._plan = plan
        self._job = job
        self._rng = np.random.default_rng(seed)
        self._scanner = Scanner(source, encode, plan, job)
        self._live = Iterate(np.zeros(source.features))
        self._intercept = InterceptRule(problem, source.rows)
        self._working_set: WorkingSet | None = None
        self._moving = np.empty(0, np.int64)  # the members that are not at rest
        self._last_gap = sys.float_info.max

    @property
    def working_set_bytes(self) -> int:
        return self._working_set.bytes_admitted if self._working_set else 0

    def close(self) -> None:
        self._scanner.close()

    def freeze(self, buffer: Array) -> Iterate:
        buffer[:] = self._live.coef
        return dataclasses.replace(self._live, coef=buffer)

    def run_pass(self, frozen: Iterate, *, update: bool) -> Bounds:
        """Certify `frozen`, which must be fresh, and meanwhile `update` the live weights."""
        certificate = Certificate(self._problem, frozen)
        hands = self._deal()
        seeds = self._rng.integers(2**63, size=len(hands))

        def prepare(number: int, window: ScoredWindow) -> _Prepared:
            terms = certificate.terms(window.targets, window.weights, window.scores, window.duals)
            if not update:
                return _Prepared(terms, np.empty(0), None)
            return _Prepared(terms, *self._schedule(window, np.random.default_rng(seeds[number])))

        self._intercept.recentre(self._live)
        with closing(self._scanner.scan(hands, frozen, prepare)) as windows:
            for done, (window, prepared) in enumerate(windows, 1):
                certificate.add(prepared.terms)
                if update:
                    self._visit(window, prepared)
                self._job.advance(done / len(hands))
        if self._working_set:
            self._scanner.save_rows(*self._working_set.member_duals())
        return certificate.bounds()

    def between_passes(self, bounds: Bounds) -> None:
        """Renew and solve the working set, once passes alone have proved slow."""
        gap = bounds.primal - bounds.dual
        if self._working_set:
            self._working_set.reselect(self._priorities(self._working_set.with_arrivals))
            self._solve(self._working_set, INNER_GAP_SHARE * gap / self._problem.C)
            self._scanner.save_rows(*self._working_set.member_duals())
        elif gap > SLOW_PASS * self._last_gap and self._plan.working_set_bytes:
            self._working_set = WorkingSet(self._source, self._plan.working_set_bytes)
        self._last_gap = gap

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        """All but the working set, which the next pass gathers anew."""
        state = {
            "iterate": {name: value for name, value in vars(self._live).items() if name != "coef"},
            "intercept_scale": self._intercept.feature_part,
            "generator": self._rng.bit_generator.state,
            "last_gap": self._last_gap,
            "working_set": self._working_set is not None,
        }
        return state, itertools.chain([self._live.coef], self._scanner.all_duals())

    def restore(self, state: State, fill: Fill) -> None:
        self._live = Iterate(self._live.coef, **state["iterate"])
        fill(self._live.coef)
        self._scanner.restore_duals(fill)
        self._intercept.feature_part = state["intercept_scale"]
        self._rng.bit_generator.state = state["generator"]
        self._last_gap = state["last_gap"]
        if state["working_set"]:
            self._working_set = WorkingSet(self._source, self._plan.working_set_bytes)

    def _deal(self) -> list[Array]:
        return deal(self._source.block_rows.size, self._plan.window.blocks, self._rng)

    def _schedule(
        self, window: ScoredWindow, rng: np.random.Generator
    ) -> tuple[Array, tuple[Array, Array] | None]:
        if not self._working_set:
            return rng.permutation(window.count), None
        numbers = self._scanner.row_numbers(window)
        priority = priorities(self._problem.loss, window.batch, window.scores)
        priority[self._working_set.has(numbers)] = -np.inf  # their duals here are out of date
        return rng.permutation(np.flatnonzero(priority > -np.inf)), (numbers, priority)

    def _visit(self, window: ScoredWindow, prepared: _Prepared) -> None:
        self._intercept.learn_scale(window.batch, self._live)
        self._ascend(window.batch, prepared.order)
        self._scanner.save_window(window)
        if self._working_set and prepared.offer:
            self._working_set.offer(window.batch, *prepared.offer)
            # Mend what the window did to the members, while helpers score the next windows.
            count = min(self._moving.size, window.count)
            self._ascend(self._working_set.members, self._rng.choice(self._moving, count, False))

    def _solve(self, working_set: WorkingSet, target: float) -> None:
        members, source = working_set.members, self._source
        row_cost = ROW_COST_IN_ENTRIES + source.entries / source.rows
        allowed = max(INNER_PASSES * source.rows, LEAST_INNER_ENTRIES / row_cost)
        while True:
            priority = self._priorities(members)
            self._moving = np.flatnonzero(priority >= 0)
            if allowed <= 0 or priority[self._moving].sum() <= max(target, 0):
                return
            # Enough updates that checking on all the members stays a small part of the work.
            epochs = -(-max(2 * working_set.size, LEAST_UPDATES_PER_CHECK) // self._moving.size)
            order = self._rng.permuted(np.tile(self._moving, (epochs, 1)), axis=1).ravel()
            self._intercept.recentre(self._live)
            self._ascend(members, order)
            allowed -= order.size + working_set.size

    def _ascend(self, batch: Batch, order: Array) -> None:
        ascend(self._problem, batch, order, self._live, self._intercept.square)

    def _priorities(self, batch: Batch) -> Array:
        scores = np.empty(batch.targets.size)
        score_rows(batch.rows, self._live.coef, self._live.intercept, scores)
        return priorities(self._problem.loss, batch, scores)

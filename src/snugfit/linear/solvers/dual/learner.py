"""One task's side of dual coordinate ascent: its duals, its weights and its working set."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snugfit.data.columns import Glance
from snugfit.data.products import SquareSums, times
from snugfit.data.windows import Window
from snugfit.linear.backends.ascent import Batch, Live, ascend, scores_of
from snugfit.linear.backends.backend import Backend
from snugfit.linear.objective.dual_certificate import DualCertificate, Tally
from snugfit.linear.solvers.checkpoint import Fill, State
from snugfit.linear.solvers.dual.anchors import Anchoring, Anchors, read_pulls
from snugfit.linear.solvers.dual.intercept import InterceptRule
from snugfit.linear.solvers.dual.working_set import WorkingSet, priorities
from snugfit.linear.solvers.duals import Duals
from snugfit.linear.solvers.plan import Plan
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array

SLOW_PASS = 0.5  # a pass that leaves more than this share of the gap calls in the working set
SETTLING_PASSES = 3  # but a smooth loss's first passes say little
INNER_GAP_SHARE = 0.05  # the working set is solved to this share of the last certified gap
INNER_PASSES = 4  # but for at most as many updates as this many passes make,
LEAST_INNER_ENTRIES = 20_000_000  # or as touch this many entries
ROW_COST_IN_ENTRIES = 30
PASSES_TO_JUDGE = 6  # the pace is that of up to this many passes, after as many again


class Approach(NamedTuple):
    glance: Glance
    anchoring: Anchoring
    patience: float  # the task is given up if it looks like needing more passes than this

    def is_anchored(self, spare_room: bool) -> bool:
        return (
            self.anchoring is not Anchoring.NEVER
            if spare_room
            else self.anchoring is Anchoring.ALWAYS
        )


def wants_working_set(backend: Backend, task: Task, anchored: bool) -> bool:
    """With anchors, a smooth loss converges as fast on the CPU without one."""
    return backend.is_remote or not anchored or task.has_kinks


class Prepared(NamedTuple):
    batch: Batch
    terms: Array
    order: Array
    offer: tuple[Array, Array] | None  # row numbers and priorities


class Learner:
    def __init__(
        self,
        task: Task,
        approach: Approach,
        workspace: Workspace,
        plan: Plan,
        sums: SquareSums | None,
    ) -> None:
        """With the features' `sums`, the weights are anchored."""
        self.task, self._problem = task, task.problem
        self._workspace = workspace
        self._approach = approach
        self._rng = np.random.default_rng(workspace.seed)
        self._duals = Duals(workspace.source, workspace.job.spill_dir if plan.spill else None)
        self._frozen = task.coef[0].copy()
        rows = workspace.source.used_rows
        self._anchors = Anchors(task, sums, rows, approach.anchoring) if sums else None
        self._live = self._anchors.live if self._anchors else Live(np.zeros(self._frozen.size))
        response = self._anchors.response if self._anchors else 1.0
        self._live.intercept = float(
            (task.intercept if task.warm else task.null_model.intercept)[0]
        )
        self._intercept = InterceptRule(task, approach.glance, response)
        backend, source = workspace.backend, workspace.source
        self._solver = backend.row_solver(
            task.problem, self._live, source, self._rng, plan.shape.tasks
        )
        wanted = wants_working_set(backend, task, bool(self._anchors))
        self._working_set_bytes = plan.shape.fast * wanted
        self._working_set = WorkingSet(source, plan.shape.fast) if backend.is_remote else None
        self._moving = np.empty(0, np.int64)  # the members that are not at rest
        self._last_gap = sys.float_info.max
        self._updating = True

    def close(self) -> None:
        self._duals.close()
        self._workspace.job.bytes_to_working_set += (
            self._working_set.bytes_admitted if self._working_set else 0
        )

    def begin_pass(self) -> None:
        """Freeze a copy of the weights, for the pass to certify."""
        live, pulls = self._live, None
        if not self._anchors:
            self._frozen[:] = live.table
        elif live.tally.updates:
            pulls = self._anchors.move(self._frozen, len(self.task.gap_by_pass))
        else:
            pulls = np.zeros(self._frozen.size)
        binary = self._workspace.source.layout.value_type is None
        self._certificate = DualCertificate(self._problem, self._frozen, pulls, live.tally, binary)
        self._frozen_intercept = live.intercept
        self._all_zero = not live.tally.updates and not self._frozen.any()
        # The last pass's updates would never be certified.
        self._updating = self.task.passes_left > 1 and not self._looks_like_the_last()
        if self._updating:
            self._intercept.recentre(live)

    def prepare(self, window: Window, seed: int) -> Prepared:
        """Score the window at the frozen weights, and order its rows. Any thread may."""
        batch = Batch(window.rows, *self.task.view.of(window), self._duals.of(window))
        scores = np.full(window.count, self._frozen_intercept)
        if not self._all_zero:
            scores += times(window.rows, window.count, self._frozen[:, np.newaxis])[:, 0]
        terms = self._certificate.terms(batch.targets, batch.weights, scores, batch.duals)
        if not self._updating:
            return Prepared(batch, terms, np.empty(0), None)
        rng = np.random.default_rng(seed)
        if not self._working_set:
            return Prepared(batch, terms, rng.permutation(window.count), None)
        numbers, priority = window.row_numbers(), priorities(self._problem.loss, batch, scores)
        priority[self._working_set.has(numbers)] = -np.inf  # their duals here are out of date
        order = rng.permutation(np.flatnonzero(priority > -np.inf))
        return Prepared(batch, terms, order, (numbers, priority))

    def visit(self, window: Window, prepared: Prepared) -> None:
        self._certificate.add(prepared.terms)
        if not self._updating:
            return
        ascend(self._problem, prepared.batch, prepared.order, self._live, self._intercept.stride)
        self._duals.save_window(window, prepared.batch.duals)
        if self._working_set and prepared.offer:
            self._working_set.offer(prepared.batch, *prepared.offer)
        if self._moving.size:
            # Mend what the window did to the members, while helpers score the next windows.
            self._solver.mend(self._moving, window.count, self._intercept.stride)

    def end_pass(self) -> None:
        self._solver.settle(self._intercept.stride)
        task, bounds = self.task, self._certificate.bounds()
        task.offer(self._frozen, self._frozen_intercept, bounds)
        task.finished = task.is_close
        task.stalled |= not task.finished and self._passes_to_go() > self._approach.patience
        self._intercept.learn_curvature(self._live)
        self._save_members()
        if self._updating and not task.finished:
            self._between_passes(bounds.primal - bounds.dual)

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        """All but the working set, which the next pass gathers anew."""
        state = {
            "intercept": self._live.intercept,
            "tally": dataclasses.asdict(self._live.tally),
            "intercept_curvature": self._intercept.curvature,
            "generator": self._rng.bit_generator.state,
            "last_gap": self._last_gap,
            "working_set": self._working_set is not None,
            "anchored": self._anchors is not None,
        }
        return state, itertools.chain(self._vectors(), self._duals.snapshot())

    def restore(self, state: State, fill: Fill) -> None:
        if state.get("anchored", self._approach.is_anchored(False)) == bool(self._anchors):
            for vector in self._vectors():
                fill(vector)
        elif self._anchors:  # it was saved under a lower limit
            fill(self._frozen)
            self._anchors.rest_at(self._frozen)
        else:
            read_pulls(fill, self._live.table, self._frozen)
        self._duals.restore(fill)
        self._live.intercept, self._live.tally = state["intercept"], Tally(**state["tally"])
        self._intercept.curvature = state["intercept_curvature"]
        self._rng.bit_generator.state = state["generator"]
        self._last_gap = state["last_gap"]
        if state["working_set"] and self._working_set_bytes:
            self._working_set = WorkingSet(self._workspace.source, self._working_set_bytes)

    def _vectors(self) -> list[Array]:
        return [self._live.table] + ([self._frozen, self._anchors.history] if self._anchors else [])

    def _looks_like_the_last(self) -> bool:
        gaps = self.task.gap_by_pass
        steady = len(gaps) > 2 and not self._working_set and self._updating
        return steady and gaps[-1] ** 2 / gaps[-2] <= self.task.stopping.tol

    def _passes_to_go(self) -> float:
        gaps = [*self.task.gap_by_pass, self.task.gap]
        span = int(min(PASSES_TO_JUDGE, self._approach.patience / PASSES_TO_JUDGE))
        if len(gaps) < 2 * span:
            return 0.0
        if self._problem.penalty.has_corner:  # one strong pull can hold its gap up for many passes
            span = len(gaps) // 2
        pace = math.log(gaps[-1 - span] / gaps[-1]) / span
        goal = max(self.task.stopping.tol, 2 * self.task.bounds.rounding)
        return math.log(gaps[-1] / goal) / pace if pace > 0 else sys.float_info.max

    def _between_passes(self, gap: float) -> None:
        """Renew and solve the working set, once passes alone have proved slow."""
        settled = self.task.has_kinks or len(self.task.gap_by_pass) >= SETTLING_PASSES
        if self._working_set:
            priority = self._priorities(self._working_set.with_arrivals)
            survivors = self._working_set.reselect(priority, self._solver.capacity)
            self._solver.admit(self._working_set.members, survivors)
            self._solve(self._working_set, INNER_GAP_SHARE * gap / self._problem.C)
            self._save_members()
        elif gap > SLOW_PASS * self._last_gap and self._working_set_bytes and settled:
            self._working_set = WorkingSet(self._workspace.source, self._working_set_bytes)
        self._last_gap = gap

    def _save_members(self) -> None:
        if self._working_set:
            self._duals.save_rows(*self._working_set.member_duals())

    def _solve(self, working_set: WorkingSet, target: float) -> None:
        members, source = working_set.members, self._workspace.source
        row_cost = ROW_COST_IN_ENTRIES + source.entries / source.rows
        allowed = max(INNER_PASSES * source.rows, LEAST_INNER_ENTRIES / row_cost)
        while True:
            priority = self._priorities(members)
            self._moving = np.flatnonzero(priority >= 0)
            gap = float(priority[self._moving].sum())
            if allowed <= 0 or not gap > max(target, 0):
                return
            self._intercept.recentre(self._live)
            allowed -= self._solver.improve(self._moving, gap, target, self._intercept.stride)

    def _priorities(self, batch: Batch) -> Array:
        return priorities(self._problem.loss, batch, scores_of(batch, self._live))

"""Dual ascent from where the last refresh left it.

The rows that stay keep their duals. So v = C Σ a x needs only the terms of the rows that leave and
of those that arrive, whose duals are their losses' slopes. One Newton step, with the Hessian's
diagonal alone, then takes the weights most of the way, and no row that stays has yet been read.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.products import score_rows
from snugfit.data.rows import sum_rows
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.columns import FeatureMoments, moments
from snugfit.execution.executor import Pass, Runner, ThreadExecutor
from snugfit.execution.footprint import WINDOW_BYTES, Footprint
from snugfit.execution.row_vector import RowVector
from snugfit.execution.shard import Shard
from snugfit.linear.objective.penalty import inner
from snugfit.linear.refreshing.duals import ROWS_AT_ONCE, DualSums, SavedDuals, write_duals
from snugfit.linear.solvers.dual.features import Occurring
from snugfit.linear.solvers.dual.passes import load_scoring_kernels
from snugfit.linear.solvers.dual.replica import Iterate
from snugfit.linear.solvers.dual.solver import occurring
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array

_SMOOTHING = 0.01  # of the null model's loss, for the slopes of a loss that has a corner
_ROW_BYTES, _FEATURE_BYTES = 96, 64  # the second for one that occurs


class PreviousFit(NamedTuple):
    """The last refresh's duals, and how the rows and the features have changed since."""

    saved: SavedDuals
    kept: list[range]  # of its rows, which come first now
    dropped: list[range]
    changed: Source | None  # the rows that were dropped, and then the new ones
    new_features: range  # before which its features keep their numbers, and after which they move

    def columns(self) -> Array:
        """The features of its sums, by their numbers now."""
        columns, new = self.saved.columns(), self.new_features
        return columns + np.uint32(len(new)) * (columns >= new.start)


class _StartingPoint(NamedTuple):
    """The iterate and the duals that a warm start gives the solver."""

    iterate: Iterate
    deferred: Array
    rounded: float
    duals: Iterator[Array]


class DualWarmStart:
    """A task's `Handover`, which starts dual ascent from saved duals and saves the new ones.

    Afterwards, `facts` describe the file that it wrote, if it wrote one.
    """

    def __init__(self, earlier: PreviousFit | None, path: Path, stack: ExitStack) -> None:
        self._earlier, self._path, self._stack = earlier, path, stack
        self._start: _StartingPoint | None = None
        self.facts: dict[str, Any] | None = None

    def survey(self, task: Task, workspace: Workspace) -> Occurring:
        earlier, self._earlier, self._C = self._earlier, None, task.problem.C
        if not earlier:
            return self._surveyed(task, workspace)
        source, budget, facts = workspace.source, workspace.job.budget, earlier.saved.facts
        source.resident_bytes = 0  # so few passes do not repay a mirror of the stores
        later = _FEATURE_BYTES * facts["features"]
        with budget.reserve(np.dtype(float).itemsize * source.features + later, workspace.purpose):
            coef = np.zeros(source.features)
            coef[earlier.columns()] = earlier.saved.sums().coef
        change, duals = _changes(earlier, task, workspace, coef, self._stack)
        with budget.reserve(later, workspace.purpose):
            old, columns = earlier.saved.sums(), earlier.columns()
            change.correlations[columns] += old.correlations
            change.counts[columns] += old.counts
            del old, columns
        if facts["rows"] and source.layout.value_type is None:
            found = self._counted(task, workspace, facts["rows"] + change.sums[0], change.counts)
        else:
            found = self._surveyed(task, workspace)
        C, curvature = task.problem.C, task.row_curvature(found.rows)
        if task.problem.loss.is_smooth and change.sums[2] > 0:
            curvature = C * change.sums[2] / change.sums[3]
        with budget.reserve(_FEATURE_BYTES * found.columns.size, workspace.purpose):
            sums = C * change.correlations[found.columns], C * (facts["total"] + change.sums[1])
            start = Iterate(coef[found.columns], facts["intercept"], *sums)
            del coef, change
            stepped = _stepped(start, found, task, curvature)
        stretches = itertools.chain(earlier.saved.duals(earlier.kept), duals)
        self._start = _StartingPoint(*stepped, facts["rounded"] * C**2, stretches)
        return found

    def start(self, number: int, run: Runner) -> float | None:
        start, self._start = self._start, None
        if not start:
            return None
        run(_RestoreDuals(number, start))
        return start.rounded

    def finish(
        self, number: int, run: Runner, columns: Array, end: Iterate, rounded: float
    ) -> None:
        assert end.correlations is not None
        correlations = np.divide(end.correlations, self._C, out=end.correlations)
        sums = DualSums(end.coef, correlations, self._counts, columns)
        self.facts = write_duals(self._path, sums, run(_ReadDuals(number))) | {
            "intercept": end.intercept,
            "total": end.total / self._C,
            "rounded": rounded / self._C**2,
            "rows": self._rows,
        }

    def _surveyed(self, task: Task, workspace: Workspace) -> Occurring:
        """Measure the features in a pass. If every value is 1, their counts save the next one."""
        known = moments(workspace.source, workspace.executor)
        found = occurring(task, workspace, known)
        self._rows = float(known.rows) * (workspace.source.layout.value_type is None)
        self._counts = known.counts[found.columns]
        return found

    def _counted(self, task: Task, workspace: Workspace, rows: float, counts: Array) -> Occurring:
        size = _FEATURE_BYTES * int(np.count_nonzero(counts))
        with workspace.job.budget.reserve(size, workspace.purpose):
            columns = np.flatnonzero(counts).astype("u4") if size else np.zeros(1, "u4")
            known = FeatureMoments.of_ones(rows, counts[columns])
        found = occurring(task, workspace, known)
        self._rows, self._counts = float(rows), known.counts[found.columns]
        return found._replace(columns=columns[found.columns])


def _stepped(
    start: Iterate, found: Occurring, task: Task, curvature: float
) -> tuple[Iterate, Array]:
    """The iterate after a Newton step, and what C Σ a and v will lose as the duals follow it.

    `curvature` is that of a row's term of the objective, on average.
    """
    problem, (coef, intercept, correlations, total) = task.problem, start
    assert correlations is not None
    means, diagonal = found.means.astype(float), curvature * found.norms.astype(float) ** 2
    shift = total * problem.fit_intercept
    levels = correlations + diagonal * coef - shift * means
    levels -= levels.clip(*problem.penalty.dead_zone)
    rates = diagonal + problem.penalty.l2
    new = np.divide(levels, rates, out=np.zeros(coef.size), where=rates > 0)
    if problem.fit_intercept:
        intercept += total / (curvature * found.rows) - inner(means, new - coef)
    deferred = np.append(shift, diagonal * (new - coef) + shift * means).astype(np.float32)
    return Iterate(new, intercept, correlations, total), deferred


class _SumsUpdate(NamedTuple):
    """What the dropped rows and the new ones change in the saved sums."""

    correlations: Array
    counts: Array
    sums: Array  # the changes of the rows and of Σ a; the new rows' curvature, and their number

    @classmethod
    def none(cls, features: int) -> "_SumsUpdate":
        # Unlike np.zeros, np.full touches the pages, so that the budget sees them.
        return cls(np.full(features, 0.0), np.full(features, 0.0), np.zeros(4))

    @staticmethod
    def bytes_for(features: int) -> int:
        return 2 * np.dtype(float).itemsize * features  # the correlations and the counts


def _changes(
    earlier: PreviousFit,
    task: Task,
    workspace: Workspace,
    coef: Array,
    stack: ExitStack,
) -> tuple[_SumsUpdate, Iterator[Array]]:
    """What the rows that leave and arrive do to the sums, and the duals of those that arrive."""
    source, job, vectors = earlier.changed, workspace.job, _SumsUpdate.bytes_for(coef.size)
    if not source:
        job.budget.require(2 * vectors, workspace.purpose)  # as a pass would: a shard's, a thread's
        return _SumsUpdate.none(coef.size), iter(())
    duals = stack.enter_context(closing(RowVector(source, job.spill_dir)))
    duals.fill(earlier.saved.duals(earlier.dropped))
    dropped = sum(map(len, earlier.dropped))
    needs = Footprint(WINDOW_BYTES, _ROW_BYTES, shard=vectors, thread=vectors)
    needs = needs._replace(load_kernels=partial(load_scoring_kernels, []))
    job.progress.stage("Reading what has changed")
    work = _ChangedRowsPass(task, coef, earlier.saved.facts["intercept"], duals, dropped)
    change = ThreadExecutor(source, workspace.encode, job).run_once(work, needs, workspace.purpose)
    return change, duals.stretches(ROWS_AT_ONCE, dropped)


@dataclass
class _ChangedRowsPass(Pass[_SumsUpdate]):
    """A pass over the dropped and the new rows, which also gives the new ones their duals."""

    task: Task
    coef: Array
    intercept: float
    duals: RowVector
    dropped: int  # the first so many rows

    def run(self, shard: Shard) -> _SumsUpdate:
        return shard.reduce(self._sum, self.combine, shard.rows_per_sum)

    def combine(self, first: _SumsUpdate, second: _SumsUpdate) -> _SumsUpdate:
        for ours, theirs in zip(first, second, strict=True):
            ours += theirs
        return first

    @np.errstate(all="ignore")
    def _sum(self, windows: Iterator[Window]) -> _SumsUpdate:
        task, change = self.task, _SumsUpdate.none(self.coef.size)
        width = _SMOOTHING * (task.null_model.loss or 1.0)
        for window in windows:
            (targets, weights), duals = task.view.of(window), self.duals.read(window)
            signs = np.where(window.row_numbers() < self.dropped, -1.0, 1.0)
            if (is_new := (signs > 0) & (weights > 0)).any():
                scores = score_rows(window.rows, window.count, self.coef, self.intercept)
                slopes = task.problem.loss.slopes(targets, scores, width)
                self.duals.write(window, duals := np.where(is_new, slopes.duals, duals))
                change.sums[2:] += (weights * slopes.curvature)[is_new].sum(), is_new.sum()
            sum_rows(window.rows, terms := signs * weights * duals, change.correlations)
            sum_rows(window.rows, used := signs * (window.weights > 0), change.counts)
            change.sums[:2] += used.sum(), terms.sum()
        return change


@dataclass
class _RestoreDuals(Pass[None]):
    """A pass that puts the starting point into a shard."""

    number: int
    start: _StartingPoint

    def run(self, shard: Shard) -> None:
        shard.row_vector(self.number).fill(self.start.duals)
        shard.kept(self.number).move_to(self.start.iterate)
        shard.kept(self.number).defer(self.start.deferred)


@dataclass
class _ReadDuals(Pass[Iterator[Array]]):
    """A pass that returns a shard's duals, some at a time."""

    number: int

    def run(self, shard: Shard) -> Iterator[Array]:
        return shard.row_vector(self.number).stretches(ROWS_AT_ONCE)

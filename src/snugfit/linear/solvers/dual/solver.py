"""Passes of mini-batch dual ascent, shared by several tasks."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.data.source import BLOCK_ROWS, Source
from snugfit.execution.columns import FeatureMoments, RowNorms, moments
from snugfit.execution.executor import Runner
from snugfit.execution.footprint import LEAST_WINDOW_BYTES, Footprint
from snugfit.linear.backends.ascent import load_ascent_kernels
from snugfit.linear.solvers.dual import replica, subproblem, working_set
from snugfit.linear.solvers.dual.features import SORTING_BYTES, Occurring
from snugfit.linear.solvers.dual.learner import Learner
from snugfit.linear.solvers.dual.passes import Start, Sweep, load_kernels
from snugfit.linear.solvers.task import Task, Workspace, log
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.checkpoint import Fill, State
from snugfit.runtime.overrides import overrides

LEAST_WORKING_SET_BYTES = 1 * MB
_ROW_BYTES, _SELECTING_ROW_BYTES = 80, 80  # in a window
_TEMPORARY_BYTES = 3 * MB  # of a thread, for a piece of the rows or of the features
_SORTED_FEATURE_BYTES, _COLUMN_BYTES, _BLOCK_BYTES = 12, 12, 88
_LEAST_BATCHES, _LEAST_BATCH_ENTRIES = 128, 30_000  # a smaller batch spends its time at barriers
_OVERLAP = 16  # times the batches, for curves and pairs, whose features largely repeat each other
# Data that cannot fill the batches is solved faster by sequential ascent, as one working set.
_SMALL_ENTRIES = _LEAST_BATCHES * _LEAST_BATCH_ENTRIES
_L1_CURVATURE = 16  # an L1 penalty adds no curvature, so its fits gain from four times the batches
_MOST_FORCED_BYTES = 16 * MB  # that a working set's vectors may add to the least limit
_LEAST_ROUND_BYTES = 16 * MB  # each round needs a batch, and on a cluster each batch an exchange
_ROUND_BYTES = 48 * MB  # more mixes a sorted file no better


class AscentSizes(NamedTuple):
    tasks: int  # that share the passes. The others wait their turn
    working_set: int  # bytes, for each
    footprint: Footprint


class DualAscent:
    name = "DualAscent"

    def __init__(self, learners: list[Learner], batches: int, seed: int, run: Runner) -> None:
        self.tasks = [learner.task for learner in learners]
        self._learners, self._batches, self._run = learners, batches, run
        self._rng, self._has_started = np.random.default_rng(seed), False

    def run_pass(self, tasks: list[Task]) -> None:
        learners = [learner for learner in self._learners if learner.task in tasks]
        for learner in () if self._has_started else learners:
            learner.start()
        self._has_started, seed = True, int(self._rng.integers(2**63))
        replies = self._run(Sweep([each.request() for each in learners], self._batches, seed))
        for learner in learners:
            learner.learn(replies.pop(0))
            learner.hand_over()

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        states, vectors = zip(*(learner.snapshot() for learner in self._learners), strict=True)
        state = {"generator": self._rng.bit_generator.state, "learners": states}
        return state, itertools.chain(*vectors)

    def restore(self, state: State, fill: Fill) -> None:
        self._rng.bit_generator.state, self._has_started = state["generator"], True
        for learner, saved in zip(self._learners, state["learners"], strict=True):
            learner.restore(saved, fill)


@contextmanager
def open_dual_ascent(
    tasks: list[Task], patiences: list[float], workspace: Workspace, norms: RowNorms, room: int
) -> Iterator[DualAscent]:
    source, executor = workspace.source, workspace.executor
    is_small = source.entries < _SMALL_ENTRIES and overrides.small_data_has_working_set
    selects = not tasks[0].problem.loss.is_smooth or is_small
    with workspace.job.loading_kernels():
        for task in tasks if selects else ():
            load_ascent_kernels(task.problem, source.layout)
    found = (tasks[0].handover.survey if tasks[0].handover else occurring)(tasks[0], workspace)
    plan_for = partial(_plan, tasks, workspace, found.columns.size, selects)
    with executor.open(plan_for, room, workspace.purpose) as (plan, run):
        tasks = tasks[: plan.tasks]
        batches = max(plan.footprint.rounds, *(batches_for(task, source) for task in tasks))
        log.debug("Dual ascent takes %d tasks, in %d batches a pass.", len(tasks), batches)
        learners, parts = [], (workspace, found, norms, plan.working_set)
        for k, task in enumerate(tasks):
            inner = subproblem.Subproblem(task, *parts) if plan.working_set else None
            learners.append(
                Learner(k, task, workspace, run, found.columns, batches, patiences[k], inner)
            )
        constants = {k: learner.constants(found.rows) for k, learner in enumerate(learners)}
        features = found.in_tiers(batches)
        del found, inner, parts
        run(Start(constants, features))
        del features
        try:
            yield DualAscent(learners, batches, workspace.seed, run)
        finally:
            learners.clear()  # their memory is the next solver's


def occurring(task: Task, workspace: Workspace, known: FeatureMoments | None = None) -> Occurring:
    sums = known or moments(workspace.source, workspace.executor)
    count = int(np.count_nonzero(sums.counts))
    later = replica.FEATURE_BYTES * count
    with workspace.job.budget.reserve(SORTING_BYTES * count, workspace.purpose, later=later):
        return Occurring.of(sums, task.problem.fit_intercept)


def least_bytes(features: int) -> int:
    """About what a fit of a smooth loss needs, if every feature occurs."""
    each = _COLUMN_BYTES + replica.THREAD_FEATURE_BYTES + replica.FEATURE_BYTES
    return (8 + each + _SORTED_FEATURE_BYTES) * features + LEAST_WINDOW_BYTES + _TEMPORARY_BYTES


def batches_for(
    task: Task,
    source: Source,
    least: int = _LEAST_BATCHES,
    least_entries: int = _LEAST_BATCH_ENTRIES,
) -> int:
    """More of them need less of a proximal term, and so move frequent features faster."""
    curvature = task.row_curvature(1) * (_L1_CURVATURE if task.problem.penalty.sparsifies else 1)
    most = source.entries / least_entries
    wanted = math.sqrt(curvature) * (_OVERLAP if source.expansion and source.expansion.grids else 1)
    wanted = most if source.layout.dense else min(wanted, most)
    return 1 << int(math.log2(max(wanted, least)))


def _plan(
    tasks: list[Task], workspace: Workspace, features: int, selects: bool, room: int
) -> AscentSizes:
    source, columns = workspace.source, workspace.source.features
    # A wide fit does without a working set if the limit has no room for its vectors.
    vectors = subproblem.COLUMN_BYTES * columns
    selects &= vectors < max(room - least_bytes(features), _MOST_FORCED_BYTES)
    on_shard = replica.FEATURE_BYTES * features + _BLOCK_BYTES * (source.rows // BLOCK_ROWS)
    on_thread = replica.THREAD_FEATURE_BYTES * features
    on_solver = 8 * columns * (1 + selects)  # a pass's reply, and a working set's proximal weights
    each = on_shard + on_thread + on_solver + selects * 2 * LEAST_WORKING_SET_BYTES
    count = min(len(tasks), max(1, room // 2 // each))
    # A vector at a time goes to a checkpoint, or is summed for a warm start.
    warm = any(task.warm for task in tasks) or workspace.is_checkpointed
    between = selects * vectors or warm * 24 * columns
    room = max(0, room - count * each - between - _SORTED_FEATURE_BYTES * features)
    entry_bytes = source.layout.entry_bytes * source.entries
    size = room // 3 // count
    size = selects * min(
        max(size, LEAST_WORKING_SET_BYTES, source.read_bytes),
        working_set.ROW_BYTES * source.rows + entry_bytes,
    )
    row_bytes = _ROW_BYTES + selects * _SELECTING_ROW_BYTES
    whole = (24 + row_bytes) * source.rows + entry_bytes
    least = max(LEAST_WINDOW_BYTES, min(whole // _LEAST_BATCHES + 1, _LEAST_ROUND_BYTES))
    in_a_round = min(max(room // 4, least), _ROUND_BYTES)
    rounds = math.ceil(whole / in_a_round)
    footprint = Footprint(
        row=row_bytes,
        solver=between + count * on_solver,
        shard=count * (on_shard + working_set.COPIES * size) + 4 * columns + selects * in_a_round,
        thread=(count + warm) * on_thread + _TEMPORARY_BYTES,
        message=count * (8 * columns + size) + (4 + selects * 8) * columns,
        rounds=overrides.rounds or 1 << (min(rounds, source.rows) - 1).bit_length(),
        row_vectors=count,
        repeats=True,
        load_kernels=partial(load_kernels, [task.problem for task in tasks], warm, selects),
    )
    size = size if overrides.working_set_bytes is None else overrides.working_set_bytes
    return AscentSizes(count, size, footprint)

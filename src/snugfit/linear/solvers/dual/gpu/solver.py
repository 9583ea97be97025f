"""Dual ascent whose passes estimate the gap in float32, until one in float64 proves it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.execution.executor import Runner
from snugfit.execution.footprint import Footprint, window_within
from snugfit.execution.gpu.budget import ALIGNMENT, sums_length
from snugfit.linear.backends.gpu.sizes import sums_bytes
from snugfit.linear.objective.bounds import Bounds
from snugfit.linear.solvers.dual import replica
from snugfit.linear.solvers.dual.gpu.passes import (
    MOST_SAMPLED,
    Certify,
    GpuStart,
    GpuSweep,
    TaskSpec,
)
from snugfit.linear.solvers.dual.learner import Learner
from snugfit.linear.solvers.dual.passes import SweepResult, load_scoring_kernels
from snugfit.linear.solvers.dual.replica import Iterate, Replica
from snugfit.linear.solvers.dual.solver import batches_for, occurring
from snugfit.linear.solvers.task import Task, Workspace, device_bytes_of, log
from snugfit.memory.arrays import Array
from snugfit.runtime.checkpoint import Fill, State

_LEAST_BATCH_ENTRIES = 2**20  # fewer take less time than their launches
_MOST_BATCHES = 2048  # each is three nodes of a graph
_MOST_FAILED_PROOFS = 3
_ROW_BYTES = 160  # in a window
_HOST_FEATURE_BYTES, _HOST_COLUMN_BYTES = replica.FEATURE_BYTES + 48, 48
# On the device: what the tasks share, and then what each has.
_SHARED_FEATURE_BYTES, _FEATURE_BYTES, _SHARED_ARRAYS, _ARRAYS = 21, 52, 40, 44
_DUAL_BYTES, _SELECTING_BYTES = 4, 8  # for each row


class GpuAscentSizes(NamedTuple):
    tasks: int  # that share the passes. The others wait their turn
    host_scores: bool  # whether the host has room for the duals, and so can score rows
    reserve: int  # of the device, for what a single pass takes
    footprint: Footprint


@dataclass(eq=False)
class GpuLearner(Learner):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.wants_proof, self._failed_proofs = False, 0

    def learn(self, reply: SweepResult) -> None:
        task, bounds = self.task, reply.certified.bounds
        if reply.is_proof or not math.isfinite(sum(bounds)):
            self._failed_proofs += self.wants_proof
            self.wants_proof, task.estimate = False, None
            super().learn(reply)
            is_spent = self._failed_proofs >= _MOST_FAILED_PROOFS and self._patience < math.inf
            task.stalled |= is_spent and not task.finished
            return
        if reply.coef is not None and bounds.primal <= task.latest.primal:
            task.move_to(reply.coef, reply.intercept)
        self.wants_proof, was_stalled = task.estimated(bounds), task.stalled
        if not self.wants_proof:
            self._steer(reply)
        if task.stalled and not was_stalled and reply.coef is None:
            self._hand_over(bounds)

    def point(self) -> Iterate:
        """The weights that were estimated to be close, and otherwise the latest."""
        found = self._read(Replica.frozen if self.wants_proof else Replica.iterate)
        return found._replace(correlations=None)

    def _hand_over(self, bounds: Bounds) -> None:
        """Leave the next solver the weights that have these bounds, unless it has better ones."""
        task = self.task
        task.estimate = None
        if bounds.primal < task.bounds.primal:
            coef, point = np.zeros(task.coef.shape), self._read(Replica.frozen)
            coef[0, self._columns] = point.coef
            task.move_to(coef, point.intercept)
            task.estimated(bounds)


class GpuDualAscent:
    name = "GpuDualAscent"

    def __init__(self, learners: list[GpuLearner], workspace: Workspace, run: Runner) -> None:
        self.tasks = [learner.task for learner in learners]
        self._learners, self._run = learners, run
        self._rng = np.random.default_rng(workspace.seed)
        # A checkpoint, or a fit that loses a worker, goes on from the weights.
        self._returns_weights = workspace.is_checkpointed or bool(workspace.source.worker_room)
        for learner in learners:
            learner.start()

    def run_pass(self, tasks: list[Task]) -> None:
        """Tasks that want a proof wait for the others, so that one pass in float64 serves all."""
        learners = [learner for learner in self._learners if learner.task in tasks]
        moving = [each for each in learners if not each.wants_proof]
        if moving and all(task.passes_left > 1 for task in tasks):
            learners, seed = moving, int(self._rng.integers(2**63))
            ranks = all(each.task.gap_by_pass or each.task.warm for each in learners)
            requests = [each.request() for each in learners]
            replies = self._run(GpuSweep(requests, ranks, self._returns_weights, seed))
        else:
            points = [(each.point(), each.wants_proof) for each in learners]
            replies = self._run(Certify([each.request() for each in learners], points))
        for learner in learners:
            learner.learn(replies.pop(0))

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        """Nothing: the CPU would take sums that were made in float32 for exact ones."""
        return {}, iter(())

    def restore(self, state: State, fill: Fill) -> None:
        pass


@contextmanager
def open_gpu_dual_ascent(
    tasks: list[Task], patiences: list[float], workspace: Workspace, room: int
) -> Iterator[GpuDualAscent]:
    gpus, source = workspace.placement.gpus, workspace.source
    assert gpus is not None
    found = occurring(tasks[0], workspace)
    # Each of a set's batches would cost workers an exchange, as one of all the rows does.
    selects = not (tasks[0].problem.loss.is_smooth or source.worker_room)
    plan_for = partial(_plan, tasks, workspace, found.columns.size, selects)
    with gpus.open(plan_for, room, workspace.purpose) as (plan, run):
        tasks, least = tasks[: plan.tasks], gpus.budgets[0].least_batches
        entries = _LEAST_BATCH_ENTRIES * len(gpus.budgets)
        batches = min(
            _MOST_BATCHES, max(batches_for(task, source, least, entries) for task in tasks)
        )
        log.debug("Dual ascent takes %d tasks, in %d batches a pass.", len(tasks), batches)
        learners = [
            GpuLearner(k, task, workspace, run, found.columns, batches, patiences[k], None)
            for k, task in enumerate(tasks)
        ]
        specs = [
            TaskSpec(each.task.problem, each.task.view, each.constants(found.rows))
            for each in learners
        ]
        run(GpuStart(specs, found.in_tiers(batches), plan.host_scores, plan.reserve))
        del found
        try:
            yield GpuDualAscent(learners, workspace, run)
        finally:
            learners.clear()  # their memory is the next solver's


def _plan(
    tasks: list[Task], workspace: Workspace, features: int, selects: bool, room: int
) -> GpuAscentSizes:
    source, columns = workspace.source, workspace.source.features
    each = _HOST_FEATURE_BYTES * features + _HOST_COLUMN_BYTES * columns
    count = min(len(tasks), max(1, room // 2 // each))
    tasks, duals = tasks[:count], count * (_DUAL_BYTES + 1) * source.rows
    host_scores = selects and duals <= room // 4
    views, view_row = device_bytes_of([task.view for task in tasks])
    # For a proof, or for a sweep's sample of the rows' priorities.
    sampled = min(source.rows, MOST_SAMPLED) * selects
    reserve = sums_bytes(source, [1] * count) + 4 * (count + 1) * sampled
    own = _FEATURE_BYTES * features + 4 * (columns + sums_length(features, source.rows))
    shared = _SHARED_FEATURE_BYTES * features + 4 * columns + _SHARED_ARRAYS * ALIGNMENT
    footprint = Footprint(
        window_within(room),
        _ROW_BYTES,
        solver=count * 24 * columns,
        shard=count * each + host_scores * duals,
        thread=host_scores * count * 8 * columns,
        message=count * 16 * columns + 20 * features,
        repeats=True,
        device=views + reserve + shared + count * (own + _ARRAYS * ALIGNMENT),
        device_row=view_row + count * (_DUAL_BYTES + selects * _SELECTING_BYTES),
        selects=selects,
        load_kernels=partial(load_scoring_kernels, [task.problem for task in tasks]),
    )
    return GpuAscentSizes(count, host_scores, reserve, footprint)

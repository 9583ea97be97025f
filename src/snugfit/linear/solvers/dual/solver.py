"""Passes of dual coordinate ascent, shared by several tasks.

One thread makes every update, in an order fixed by the seed. The others read windows and score
them against a frozen copy of the weights, which yields the certificate and each row's priority.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np

from snugfit.data.columns import load_column_kernels, square_sums
from snugfit.data.products import SquareSums, times
from snugfit.data.rows import copy_rows
from snugfit.data.scanning import Scanner
from snugfit.data.source import Source
from snugfit.data.windows import Window, deal
from snugfit.linear.backends.ascent import Batch, Live, ascend, scores_of
from snugfit.linear.solvers.checkpoint import Fill, State
from snugfit.linear.solvers.dual.anchors import Anchoring, load_anchor_kernels
from snugfit.linear.solvers.dual.learner import Approach, Learner, Prepared, wants_working_set
from snugfit.linear.solvers.dual.working_set import ROW_BYTES
from snugfit.linear.solvers.plan import Plan, Shape, reserve_plan, window_within
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB

BLOCKS_PER_SURVEYED_BLOCK = 11  # for a mild fit, which holds only its frequent features
FEATURE_BYTES = 2 * 8  # for each task: the live and the frozen weights
ANCHORED_FEATURE_BYTES = 3 * 8 + 2
SURVEY_FEATURE_BYTES = 5 * 8
MERGING_FEATURE_BYTES = 8
TASK_ROW_BYTES = 48  # in a window, for each task after the first
LEAST_WORKING_SET_BYTES = 2 * MB
HOST_BYTES_PER_DEVICE_BYTE = 6  # a working set has arrivals and more state, and may be in float64


class DualAscent:
    def __init__(
        self, tasks: list[Task], approaches: list[Approach], workspace: Workspace, plan: Plan
    ) -> None:
        source, self._shape = workspace.source, plan.shape.window
        self.tasks = tasks[: plan.shape.tasks]
        self._workspace = workspace
        self._rng = np.random.default_rng(workspace.seed)
        self._scanner = Scanner(source, self._shape, workspace.encode, plan.threads, workspace.job)
        approaches = approaches[: plan.shape.tasks]
        anchored = [each.is_anchored(plan.shape.spare_anchors) for each in approaches]
        sums = self._survey(approaches) if any(anchored) else None
        self.learners = [
            Learner(task, approach, workspace, plan, sums if its_anchored else None)
            for task, approach, its_anchored in zip(self.tasks, approaches, anchored, strict=True)
        ]

    def run_pass(self, tasks: list[Task]) -> None:
        learners = [learner for learner in self.learners if learner.task in tasks]
        hands = self._deal()
        seeds = self._rng.integers(2**63, size=len(hands))

        def prepare(number: int, window: Window) -> list[Prepared]:
            with np.errstate(over="ignore", invalid="ignore"):  # the bounds will show it
                return [learner.prepare(window, seeds[number]) for learner in learners]

        for learner in learners:
            learner.begin_pass()
        with closing(self._scanner.scan(hands, prepare)) as windows:
            for window, prepared in windows:
                for learner, its_own in zip(learners, prepared, strict=True):
                    learner.visit(window, its_own)
        with self._workspace.job.timeline.phase("solving"):
            for learner in learners:
                learner.end_pass()

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        states, vectors = zip(*(learner.snapshot() for learner in self.learners), strict=True)
        state = {"generator": self._rng.bit_generator.state, "learners": states}
        return state, itertools.chain(*vectors)

    def restore(self, state: State, fill: Fill) -> None:
        self._rng.bit_generator.state = state["generator"]
        for learner, saved in zip(self.learners, state["learners"], strict=True):
            learner.restore(saved, fill)

    def _survey(self, approaches: list[Approach]) -> SquareSums:
        source = self._workspace.source
        survey = partial(square_sums, source, self._scanner, self._shape, np.zeros(source.features))
        if all(each.anchoring is not Anchoring.ALWAYS for each in approaches):
            sample = survey(BLOCKS_PER_SURVEYED_BLOCK)
            if sample.weight:
                return sample
            del sample  # there is room for one
        return survey()

    def _deal(self) -> list[Array]:
        return deal(self._workspace.source.block_rows.size, self._shape.blocks, self._rng)


@contextmanager
def open_dual_ascent(
    tasks: list[Task], approaches: list[Approach], workspace: Workspace, room: int
) -> Iterator[DualAscent]:
    source, backend = workspace.source, workspace.backend

    each_anchored = source.features * ANCHORED_FEATURE_BYTES
    whole_survey = source.features * SURVEY_FEATURE_BYTES

    def has_spare(room: int) -> bool:
        return len(tasks) * each_anchored + whole_survey <= room // 2

    with workspace.job.loading_kernels():
        for task, approach in zip(tasks, approaches, strict=True):
            for anchored in {approach.is_anchored(has_spare(each)) for each in (0, room)}:
                load_kernels(task, source, anchored)
    all_rows = ROW_BYTES * source.rows + source.layout.entry_bytes * source.entries

    def shape_for(room: int) -> Shape:
        spare = has_spare(room)
        anchored = [approach.is_anchored(spare) for approach in approaches]
        each = each_anchored if any(anchored) else source.features * FEATURE_BYTES
        each += source.features * MERGING_FEATURE_BYTES * backend.is_remote
        survey = whole_survey * any(anchored)
        count = min(len(tasks), max(1, room // 2 // (each + LEAST_WORKING_SET_BYTES)))
        count = min(count, max(1, backend.room // (2 * backend.least_for_rows(source))))
        room = max(0, room - count * each - survey)
        window = window_within(source, room, ROW_BYTES + TASK_ROW_BYTES * (count - 1))
        working_set = min(room // 2, HOST_BYTES_PER_DEVICE_BYTE * backend.room) // count
        working_set = min(max(working_set, LEAST_WORKING_SET_BYTES), 2 * all_rows)
        working_set *= any(map(partial(wants_working_set, backend), tasks, anchored))
        size = survey + count * (each + working_set)
        return Shape(count, window, working_set, size, spare_anchors=spare)

    with reserve_plan(workspace, room, shape_for, row_state_bytes=8) as plan, ExitStack() as stack:
        solver = DualAscent(tasks, approaches, workspace, plan)
        for learner in solver.learners:
            stack.callback(learner.close)
        stack.callback(solver.learners.clear)  # their memory is the next solver's
        yield solver


def load_kernels(task: Task, source: Source, anchored: bool) -> None:
    rows, nothing, no_rows = source.layout.allocate(0, 0), np.empty(0), np.empty(0, np.int64)
    live = Live(nothing, task.problem.penalty.dead_zone if anchored else None)
    times(rows, 0, np.empty((1, 1)))
    copy_rows(rows, no_rows, rows, 0)
    ascend(task.problem, batch := Batch(rows, nothing, nothing, nothing), no_rows, live, 0.0)
    scores_of(batch, live)
    if anchored:
        load_column_kernels(source.layout)
        load_anchor_kernels(task.problem.penalty.dead_zone)

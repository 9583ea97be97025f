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
from snugfit.data.products import times
from snugfit.data.rows import copy_rows
from snugfit.data.scanning import Scanner
from snugfit.data.source import Source
from snugfit.data.windows import Window, deal
from snugfit.linear.backends.ascent import Batch, Live, ascend, scores_of
from snugfit.linear.solvers.checkpoint import Fill, State
from snugfit.linear.solvers.dual.anchors import load_anchor_kernels
from snugfit.linear.solvers.dual.learner import Approach, Learner, Prepared
from snugfit.linear.solvers.dual.working_set import ROW_BYTES
from snugfit.linear.solvers.plan import Plan, Shape, reserve_plan, window_within
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB

# Anchors save a stiff fit most of its passes, and a mild one about two.
STIFFNESS_TO_ANCHOR, STIFFNESS_TO_ANCHOR_WITH_ROOM = 2.0, 0.3
ENTRIES_PER_FEATURE_TO_ANCHOR, ENTRIES_TO_ANCHOR = 20, 10**7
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
        self._anchored = list(plan.shape.anchored[: plan.shape.tasks])
        self._needed = list(map(partial(_is_anchored, source, False), self.tasks, approaches))
        sums = None
        if any(self._anchored):
            every = 1 if any(self._needed) else BLOCKS_PER_SURVEYED_BLOCK
            sums = square_sums(source, self._scanner, self._shape, np.zeros(source.features), every)
        self.learners = [
            Learner(task, approach, workspace, plan, sums if anchored else None)
            for task, approach, anchored in zip(tasks, approaches, self._anchored, strict=False)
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
        return state | {"anchored": self._anchored}, itertools.chain(*vectors)

    def restore(self, state: State, fill: Fill) -> None:
        if state.get("anchored", self._needed) != self._anchored:  # saved under another limit
            return
        self._rng.bit_generator.state = state["generator"]
        for learner, saved in zip(self.learners, state["learners"], strict=True):
            learner.restore(saved, fill)

    def _deal(self) -> list[Array]:
        return deal(self._workspace.source.block_rows.size, self._shape.blocks, self._rng)


@contextmanager
def open_dual_ascent(
    tasks: list[Task], approaches: list[Approach], workspace: Workspace, room: int
) -> Iterator[DualAscent]:
    source, backend = workspace.source, workspace.backend

    def anchored_within(room: int) -> tuple[bool, ...]:
        cost = source.features * (len(tasks) * ANCHORED_FEATURE_BYTES + SURVEY_FEATURE_BYTES)
        spare = cost <= room // 2 and not backend.is_remote
        return tuple(map(partial(_is_anchored, source, spare), tasks, approaches))

    with workspace.job.loading_kernels():
        for anchored in {anchored_within(0), anchored_within(room)}:
            for task, is_anchored in zip(tasks, anchored, strict=True):
                load_kernels(task, source, is_anchored)
    all_rows = ROW_BYTES * source.rows + source.layout.entry_bytes * source.entries

    def shape_for(room: int) -> Shape:
        anchored = anchored_within(room)
        each = source.features * (ANCHORED_FEATURE_BYTES if any(anchored) else FEATURE_BYTES)
        each += source.features * MERGING_FEATURE_BYTES * backend.is_remote
        survey = source.features * SURVEY_FEATURE_BYTES * any(anchored)
        count = min(len(tasks), max(1, room // 2 // (each + LEAST_WORKING_SET_BYTES)))
        count = min(count, max(1, backend.room // (2 * backend.least_for_rows(source))))
        room = max(0, room - count * each - survey)
        window = window_within(source, room, ROW_BYTES + TASK_ROW_BYTES * (count - 1))
        working_set = min(room // 2, HOST_BYTES_PER_DEVICE_BYTE * backend.room) // count
        working_set = min(max(working_set, LEAST_WORKING_SET_BYTES), 2 * all_rows)
        size = survey + count * (each + working_set)
        return Shape(count, window, working_set, size, anchored=anchored)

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


def _is_anchored(source: Source, spare_room: bool, task: Task, approach: Approach) -> bool:
    large = source.entries >= max(
        ENTRIES_TO_ANCHOR, ENTRIES_PER_FEATURE_TO_ANCHOR * source.features
    )
    worthwhile = spare_room and large and not task.has_kinks
    least = STIFFNESS_TO_ANCHOR_WITH_ROOM if worthwhile else STIFFNESS_TO_ANCHOR
    stiff = approach.stiffness > least and not source.layout.dense
    return stiff or task.problem.penalty.has_corner

"""Passes of Newton's method, shared by several tasks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from snugfit.data.columns import load_column_kernels, sample_means, square_sums
from snugfit.data.products import load_products
from snugfit.data.scanning import Scanner
from snugfit.data.windows import in_order
from snugfit.linear.backends.gram import load_gram_kernels
from snugfit.linear.backends.quadratic import load_quadratic_kernels
from snugfit.linear.objective.primal_certificate import load_certificate_kernel
from snugfit.linear.solvers.checkpoint import Fill, State
from snugfit.linear.solvers.newton.column_set import ColumnSet
from snugfit.linear.solvers.newton.costs import Costs, Schedule
from snugfit.linear.solvers.newton.curvature import ColumnDelivery, Columns, CurvatureSum, Gatherer
from snugfit.linear.solvers.newton.descent import Descent, Visits
from snugfit.linear.solvers.newton.gradient_pass import Entry, GradientPass
from snugfit.linear.solvers.newton.held_column_set import LEAST_COLUMNS, HeldColumnSet
from snugfit.linear.solvers.newton.points import Point, Stepper
from snugfit.linear.solvers.newton.quasi_newton import QuasiNewton
from snugfit.linear.solvers.newton.sharing import Sharing
from snugfit.linear.solvers.newton.sizes import shape_within
from snugfit.linear.solvers.plan import Plan, reserve_plan
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import serial_blas


class Newton:
    def __init__(self, tasks: list[Task], workspace: Workspace, plan: Plan) -> None:
        source, self._shape = workspace.source, plan.shape.window
        self.tasks = tasks[: plan.shape.tasks]
        self._workspace, self._plan = workspace, plan
        self._rng = np.random.default_rng(workspace.seed)
        self._scanner = Scanner(source, self._shape, workspace.encode, plan.threads, workspace.job)
        self._columns = self._survey()
        self._sharing = Sharing(self.tasks, plan.shape.fast)
        self._leads: dict[object, Array] = {}
        self._points: dict[Task, Point] = {}  # the latest, without their curvature
        self._searches = {task: self._search(task) for task in self.tasks}
        self._requests = {task: next(search) for task, search in self._searches.items()}

    @np.errstate(all="ignore")  # what overflows is turned down by its value
    def run_pass(self, tasks: list[Task]) -> None:
        source, sums = self._workspace.source, self._curvature_sums(tasks)
        entries, riders, points = [], [], {}
        for task in tasks:
            entry, last = (
                Entry(task, self._requests.pop(task), sums.get(task)),
                self._points.pop(task, None),
            )
            if last and last.variables is entry.request.variables and task.has_constant_curvature:
                points[task] = last
                riders += [entry] * (task in sums)
            else:
                entries.append(entry)
        hands = in_order(source.block_rows.size, self._shape.blocks)
        seeds = self._rng.integers(2**63, size=len(hands))
        found = GradientPass(entries, riders, self._columns, self._shape).run(
            self._scanner, hands, seeds
        )
        self._points = points | dict(zip((entry.task for entry in entries), found, strict=True))
        del entries, riders
        with self._workspace.job.timeline.phase("solving"):
            for task in tasks:
                curvature = self._sharing.deliver(
                    task, sums.pop(task).finish() if task in sums else None
                )
                try:
                    point = self._points[task]._replace(curvature=curvature)
                    self._requests[task] = self._searches[task].send(point)
                except StopIteration:
                    task.finished = True
                    del self._searches[task]

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        """Nothing: a search goes on from its task's best weights."""
        return {}, iter(())

    def restore(self, state: State, fill: Fill) -> None:
        pass

    def close(self) -> None:
        for held in (self._searches, self._requests, self._points, self._leads):
            held.clear()
        del self._scanner, self._columns, self._sharing

    def _survey(self) -> Columns:
        source, centred = self._workspace.source, self.tasks[0].problem.fit_intercept
        shifts = sample_means(source) if centred else np.zeros(source.features)
        return Columns(
            shifts, np.sqrt(square_sums(source, self._scanner, self._shape, shifts).result())
        )

    def _search(self, task: Task) -> Visits:
        problem, columns, shape = task.problem, self._columns, self._plan.shape
        costs, source, held = self._costs(task), self._workspace.source, None
        if problem.penalty.has_corner and problem.scores == len(self.tasks) == 1:
            held = self._workspace.backend.held_columns(source, min(LEAST_COLUMNS, source.features))
        schedule = Schedule(
            costs,
            constant=task.has_constant_curvature,
            all_rows=self._sharing.is_shared(task),
            restless=task.has_kinks,
        )

        def steppers() -> Iterator[Stepper]:
            if held:
                yield HeldColumnSet(task, columns, schedule, held)
            if problem.penalty.has_corner:
                yield ColumnSet(task, columns, schedule, shape.fast, self._leads)
                self._sharing.leave(task)
            yield QuasiNewton(task, columns, schedule, shape.fast, shape.history)

        polish = not held and costs.is_tiny(problem.scores * (columns.norms.size + 1))
        return Descent(task, columns, schedule, steppers(), polish).run()

    def _costs(self, task: Task) -> Costs:
        return Costs(
            self._workspace.source, task.problem.scores, not self._workspace.backend.is_remote
        )

    def _curvature_sums(self, tasks: list[Task]) -> dict[Task, Gatherer]:
        sums: dict[Task, Gatherer] = {}
        wishes = {task: wish for task in tasks if (wish := self._requests[task].wish)}
        if any(not wish.held for wish in wishes.values()):
            self._workspace.backend.clear()  # held columns too: their stepper has given way
        for task, wish in self._sharing.merge(wishes).items():
            if wish.held:
                sums[task] = ColumnDelivery(wish, wish.held, self._columns)
                continue
            scores, side = task.problem.scores, max(block.size for block in wish.blocks)
            pairs = self._costs(task).by_pairs(side)
            sums[task] = CurvatureSum(
                wish, self._workspace, self._columns, scores, pairs, self._plan.threads
            )
            if task.problem.penalty.has_corner:
                self._workspace.job.bytes_to_working_set += 8 * side * side
        return sums


@contextmanager
def open_newton(tasks: list[Task], workspace: Workspace, room: int) -> Iterator[Newton]:
    source, scores = workspace.source, max(task.problem.scores for task in tasks)
    with workspace.job.loading_kernels():
        load_products(source.layout, {1, min(2, scores * len(tasks))})
        load_column_kernels(source.layout)
        load_certificate_kernel()
        rough = (
            workspace.backend.is_remote
            or scores > 1
            or not Costs(source, 1).is_cheap(source.features + 1)
        )
        load_gram_kernels(source.layout, pairs=not source.layout.dense, rough=rough)
        load_quadratic_kernels(corner=any(task.problem.penalty.has_corner for task in tasks))
    with (
        reserve_plan(workspace, room, partial(shape_within, tasks, source)) as plan,
        serial_blas(),
        closing(Newton(tasks, workspace, plan)) as solver,
    ):
        yield solver

"""Passes of Newton's method, shared by several tasks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from snugfit.data.columns import load_column_kernels, sample_means, square_sums
from snugfit.data.products import load_products, widening_bytes
from snugfit.data.scanning import Scanner
from snugfit.data.windows import Window, in_order
from snugfit.linear.backends.gram import PANEL, STAGED_ROWS, load_gram_kernels
from snugfit.linear.backends.quadratic import load_quadratic_kernels
from snugfit.linear.objective.primal_certificate import load_certificate_kernel
from snugfit.linear.objective.squared import Squared
from snugfit.linear.solvers.checkpoint import Fill, State
from snugfit.linear.solvers.newton.column_set import MOST_COLUMNS, ColumnSet
from snugfit.linear.solvers.newton.costs import NARROW, Costs, Schedule, gram_bytes, side_within
from snugfit.linear.solvers.newton.curvature import Columns, Curvature, CurvatureSum, Wish
from snugfit.linear.solvers.newton.descent import Descent, Search
from snugfit.linear.solvers.newton.gradient_pass import Entry, GradientPass
from snugfit.linear.solvers.newton.points import Stepper
from snugfit.linear.solvers.newton.quasi_newton import QuasiNewton, block_side
from snugfit.linear.solvers.plan import Plan, Shape, reserve_plan, window_within
from snugfit.linear.solvers.task import Setting, Task
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import BUFFER_BYTES, serial_blas

VECTORS = 12  # of a task's variables, beside those that L-BFGS remembers
LEAST_MEMORY, MOST_MEMORY = 3, 40  # steps that L-BFGS remembers
_ROW_BYTES, _SCORE_BYTES, _TASK_BYTES = 60, 120, 32  # in a window
_CONSTANT = 1e-13  # a feature that varies by less than this share of its mean


class Newton:
    def __init__(self, tasks: list[Task], setting: Setting, plan: Plan) -> None:
        source, self._shape = setting.source, plan.shape.window
        self.tasks = tasks[: plan.shape.tasks]
        self._setting, self._plan = setting, plan
        self._rng = np.random.default_rng(setting.seed)
        self._scanner = Scanner(
            source,
            lambda: Window(source, self._shape, setting.encode),
            plan.threads,
            setting.job,
        )
        self._columns = self._survey()
        self._shared: dict[object, Curvature] = {}
        self._leads: dict[object, Array] = {}
        self._searches = {task: self._search(task) for task in self.tasks}
        self._requests = {task: next(search) for task, search in self._searches.items()}

    @np.errstate(all="ignore")  # what overflows is turned down by its value
    def run_pass(self, tasks: list[Task]) -> None:
        source, sums = self._setting.source, self._curvature_sums(tasks)
        entries = [Entry(task, self._requests.pop(task), sums.get(task)) for task in tasks]
        hands = in_order(source.block_rows.size, self._shape.blocks)
        seeds = self._rng.integers(2**63, size=len(hands))
        points = GradientPass(entries, self._columns, self._shape).run(self._scanner, hands, seeds)
        del entries
        with self._setting.job.timeline.phase("solving"):
            for task in tasks:
                curvature = self._finish(task, sums.pop(task, None))
                try:
                    point = points.pop(0)._replace(curvature=curvature)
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
        for held in (self._searches, self._requests, self._shared, self._leads):
            held.clear()
        del self._scanner, self._columns

    def _survey(self) -> Columns:
        source, centred = self._setting.source, self.tasks[0].problem.fit_intercept
        shifts = sample_means(source) if centred else np.zeros(source.features)
        norms = np.sqrt(square_sums(source, self._scanner, self._shape, shifts).result())
        norms[norms <= _CONSTANT * np.abs(shifts) * source.rows**0.5] = 0
        return Columns(shifts, norms)

    def _search(self, task: Task) -> Search:
        problem, columns, side = task.problem, self._columns, self._plan.shape.fast
        costs, key = Costs(self._setting.source, problem.scores), _sharing_key(task)
        shared = key is not None and sum(_sharing_key(each) == key for each in self.tasks) > 1
        schedule = Schedule(
            costs, constant=key is not None, all_rows=shared, restless=task.has_kinks
        )
        steppers: list[Callable[[], Stepper]] = [
            partial(QuasiNewton, task, columns, schedule, side, self._plan.shape.history)
        ]
        if problem.penalty.has_corner:
            steppers.insert(0, partial(ColumnSet, task, columns, schedule, side, self._leads))
        variables = problem.scores * (columns.norms.size + 1)
        return Descent(task, columns, schedule, steppers, costs.is_tiny(variables)).run()

    def _curvature_sums(self, tasks: list[Task]) -> dict[Task, CurvatureSum]:
        """One for each task that wishes, or for the first of those that can share it."""
        wishes: dict[object, tuple[Task, Wish]] = {}
        for task in tasks:
            if wish := self._requests[task].wish:
                key = _sharing_key(task) or task
                first, others = wishes.get(key, (task, wish))
                wishes[key] = first, self._merged(others, wish) if first is not task else wish
                self._shared.pop(key, None)
        source, sums = self._setting.source, {}
        for task, wish in wishes.values():
            scores, side = task.problem.scores, max(block.size for block in wish.blocks)
            pairs = Costs(source, scores).by_pairs(side)
            sums[task] = CurvatureSum(
                wish, source, self._columns, scores, pairs, self._plan.threads
            )
            if task.problem.penalty.has_corner:
                self._setting.job.bytes_to_working_set += 8 * side * side
        return sums

    def _merged(self, first: Wish, second: Wish) -> Wish:
        """What does not fit is wished for again in the next pass."""
        both = np.union1d(first.blocks[0], second.blocks[0])
        if both.size > self._plan.shape.fast:
            return first
        precise, diagonal = first.precise or second.precise, first.diagonal or second.diagonal
        return Wish([both], max(first.keep, second.keep), precise, diagonal)

    def _finish(self, task: Task, summed: CurvatureSum | None) -> Curvature | None:
        curvature, key = summed.finish() if summed else None, _sharing_key(task)
        if key is None:
            return curvature
        if curvature:
            self._shared[key] = curvature
        return self._shared.get(key)


def _sharing_key(task: Task) -> object:
    """Least-squares tasks on the same rows have the same curvature. None for another loss."""
    if not isinstance(task.problem.loss, Squared):
        return None
    return task.view.counts_of, task.problem.penalty.has_corner


@contextmanager
def open_newton(tasks: list[Task], setting: Setting, room: int) -> Iterator[Newton]:
    source, first = setting.source, tasks[0].problem
    scores, corner = first.scores, any(task.problem.penalty.has_corner for task in tasks)
    variables = scores * (source.features + 1)
    with setting.job.loading_kernels():
        load_products(source.layout, {1, min(2, scores * len(tasks))})
        load_column_kernels(source.layout)
        load_certificate_kernel()
        rough = not Costs(source, scores).is_cheap(variables)
        load_gram_kernels(source.layout, pairs=not source.layout.dense, rough=rough)
        load_quadratic_kernels(corner=corner)

    def memory_for(room: int, count: int) -> int:
        return min(max(room // 8 // count // (16 * variables), LEAST_MEMORY), MOST_MEMORY)

    def matrices(count: int) -> int:
        """How many tasks hold a Gram matrix of their own, or a factor of one."""
        shares = corner and _sharing_key(tasks[0]) is not None
        return len(set(map(_sharing_key, tasks[:count]))) if shares else count

    def shape_of(room: int, count: int) -> Shape:
        vectors = (VECTORS + 2 * memory_for(room, count)) * 8 * variables * count
        side = min(side_within(room), MOST_COLUMNS if corner else NARROW * scores, variables + 1)
        held = side if corner else block_side(source.features, scores, side)
        blocks = 1 if corner or held >= variables else scores
        grams = gram_bytes(held) * blocks + 2 * 8 * STAGED_ROWS * max(held, PANEL)
        row_bytes = _ROW_BYTES + _SCORE_BYTES * scores + _TASK_BYTES * scores * count
        per_thread = (
            BUFFER_BYTES + 8 * PANEL * held + 2 * widening_bytes(source.layout, source.features)
        )
        size = 5 * 8 * source.features + vectors + matrices(count) * grams
        return Shape(
            count,
            window_within(source, room // 2, row_bytes),
            side,
            size,
            per_thread,
            memory_for(room, count),
        )

    def shape_for(room: int) -> Shape:
        count = len(tasks)
        while count > 1 and shape_of(room, count).size > 0.8 * room:
            count = count * 3 // 4
        return shape_of(room, count)

    with reserve_plan(setting, room, shape_for) as plan, serial_blas():
        solver = Newton(tasks, setting, plan)
        try:
            yield solver
        finally:
            solver.close()

"""Passes of Newton's method, shared by several tasks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from snugfit.execution.columns import SampleMeans, SquaresAbout
from snugfit.execution.executor import Runner
from snugfit.execution.footprint import Footprint
from snugfit.linear.backends.quadratic import load_quadratic_kernels
from snugfit.linear.objective.bounds import FLOAT32_ROUNDING
from snugfit.linear.solvers.newton.column_set import ColumnSet
from snugfit.linear.solvers.newton.costs import Costs, HessianSchedule, block_side
from snugfit.linear.solvers.newton.descent import Descent, Visits
from snugfit.linear.solvers.newton.gpu_column_set import LEAST_COLUMNS, GpuColumnSet
from snugfit.linear.solvers.newton.gradient_pass import (
    ROW_VECTORS,
    GradientPass,
    TaskRequest,
    load_pass_kernels,
)
from snugfit.linear.solvers.newton.hessian import Centring, assemble
from snugfit.linear.solvers.newton.points import LocalModel, Point
from snugfit.linear.solvers.newton.quasi_newton import QuasiNewton
from snugfit.linear.solvers.newton.sharing import Sharing
from snugfit.linear.solvers.newton.sizes import NewtonSizes, plan_within
from snugfit.linear.solvers.newton.smoothing import Smoothing
from snugfit.linear.solvers.routes import LBFGS
from snugfit.linear.solvers.task import LEAST_VARIATION, RANGE, Task, Workspace
from snugfit.memory.arrays import Array
from snugfit.runtime.checkpoint import Fill, State
from snugfit.runtime.overrides import overrides

if TYPE_CHECKING:
    from snugfit.linear.backends.gpu.columns import GpuColumns

_FLOAT32_GAP = 1e-4  # that passes in float32 must be able to reach, to be worth starting with


class Newton:
    name = "Newton"

    def __init__(
        self, tasks: list[Task], workspace: Workspace, plan: NewtonSizes, run: Runner
    ) -> None:
        self.tasks = tasks[: plan.tasks]
        self._workspace, self._plan, self._run = workspace, plan, run
        self._rng = np.random.default_rng(workspace.seed)
        self._columns = self._survey()
        self._sharing = Sharing(self.tasks, plan.side)
        self._leads: dict[object, Array] = {}
        self._points: dict[Task, Point] = {}  # the latest, without their Hessians
        self._searches = {task: self._search(task) for task in self.tasks}
        self._requests = {task: next(search) for task, search in self._searches.items()}

    @np.errstate(all="ignore")  # what overflows is turned down by its value
    def run_pass(self, tasks: list[Task]) -> None:
        # Tasks that ask for a proof wait for the others, so that one pass in float64 serves them.
        rough = [task for task in tasks if not self._requests[task].is_exact]
        is_exact = not rough or any(task.passes_left <= 1 for task in tasks)
        tasks = tasks if is_exact else rough
        question = self._question(tasks, is_exact)
        answer = self._run(question)
        asking = [self.tasks[entry.number] for entry in question.entries]
        self._points |= dict(zip(asking, question.points(answer), strict=True))
        made = {
            self.tasks[each.number]: assemble(
                request, answer.hessians.pop(each.number), self._workspace.source, self._columns
            )
            for each in question.entries + question.hessians_only
            if (request := each.request.hessian)
        }
        question = answer = request = None  # type: ignore[assignment]  # to free their arrays
        with self._workspace.job.timeline.phase("solving"):
            for task in tasks:
                hessian = self._sharing.deliver(task, made.pop(task, None))
                try:
                    point = self._points[task]._replace(hessian=hessian)
                    self._requests[task] = self._searches[task].send(point)
                except StopIteration:
                    task.finished = True
                    del self._searches[task], self._points[task]

    def snapshot(self) -> tuple[State, Iterator[Array]]:
        """Nothing: a search goes on from its task's best weights."""
        return {}, iter(())

    def restore(self, state: State, fill: Fill) -> None:
        pass

    def close(self) -> None:
        for kept in (self._searches, self._requests, self._points, self._leads):
            kept.clear()
        del self._columns, self._sharing

    def _survey(self) -> Centring:
        centred = self.tasks[0].problem.fit_intercept
        shifts = self._run(SampleMeans()) if centred else np.zeros(self._workspace.source.features)
        _, stored, squares, _ = self._run(SquaresAbout(shifts))
        return Centring(shifts, np.sqrt(squares), stored)

    def _question(self, tasks: list[Task], is_exact: bool) -> GradientPass:
        """The next pass. On the CPU, a least-squares task that has not moved keeps its point."""
        wanted = self._sharing.merge({t: h for t in tasks if (h := self._requests[t].hessian)})
        entries, hessians_only, last, self._points = [], [], self._points, {}
        for task in tasks:
            problem, hessian = task.problem, wanted.get(task)
            request = self._requests.pop(task)._replace(hessian=hessian)
            entry = TaskRequest(self.tasks.index(task), problem, task.view, request)
            known = None if self._workspace.placement.gpus else last.get(task)
            if known and known.variables is request.variables and problem.loss.is_quadratic:
                self._points[task] = known
                hessians_only += [entry] * bool(hessian)
            else:
                entries.append(entry)
            if hessian and hessian.blocks and not hessian.device and problem.penalty.sparsifies:
                self._workspace.job.bytes_to_working_set += 8 * hessian.blocks[0].size ** 2
        rows, seed = self._workspace.source.rows, int(self._rng.integers(2**63))
        return GradientPass(entries, hessians_only, self._columns, rows, seed, is_exact)

    def _search(self, task: Task) -> Visits:
        problem, columns, plan = task.problem, self._columns, self._plan
        source, costs = self._workspace.source, Costs(self._workspace.source, problem.scores)
        device = self._gpu_columns() if plan.footprint.selects else None
        smooth, wide = problem.loss.is_smooth, not block_side(source.features, 1, plan.side)
        shared = self._sharing.is_shared(task)
        schedule = HessianSchedule(costs, task, all_rows=shared, each_step=not (smooth or wide))
        on_gpu = bool(self._workspace.placement.gpus)
        if on_gpu and task.suits_float32:
            schedule.in_float32 = _suit_float32(columns, task, source.used_rows)

        def steppers() -> Iterator[LocalModel]:
            if device:
                yield GpuColumnSet(task, columns, schedule, device)
            if problem.penalty.sparsifies:
                yield ColumnSet(task, columns, schedule, plan.side, self._leads)
                self._sharing.leave(task)
                task.route, task.route_reason = LBFGS, "the nonzero weights outgrew the working set"
            yield QuasiNewton(task, columns, schedule, plan)

        polish = (
            overrides.may_polish
            and not on_gpu
            and costs.is_tiny(problem.scores * (columns.norms.size + 1))
        )
        mean_square = columns.norms @ columns.norms * task.view.total_weight / source.used_rows**2
        smoothing = Smoothing(task, mean_square, is_proximal=wide and not smooth)
        return Descent(task, columns, schedule, steppers(), smoothing, polish).run()

    def _gpu_columns(self) -> "GpuColumns | None":
        """A set of columns in the device's free memory, if that has room for enough of them."""
        from snugfit.linear.backends.gpu.columns import GpuColumns

        gpu = self._workspace.source.gpu
        source = self._workspace.source
        footprint = self._plan.footprint
        reserve = gpu.budget.state(footprint) - self._plan.device_hessians + gpu.budget.scratch
        held = GpuColumns(gpu, source, gpu.arena.free - reserve)
        return held if held.most >= min(LEAST_COLUMNS, source.features) else None


def _suit_float32(columns: Centring, task: Task, rows: int) -> bool:
    """Whether the features keep digits in it, and its noise in a gradient leaves a gap to close."""
    shifts, norms, _ = columns
    sizes, C = norms + rows**0.5 * np.abs(shifts), task.problem.C
    is_lost = (norms < LEAST_VARIATION * sizes) | (norms < 1 / RANGE) | (sizes > RANGE)
    noise = FLOAT32_ROUNDING * C * task.null_model.slope * float(sizes.max())
    objective = C * task.view.total_weight * task.null_model.loss
    return not (is_lost & (norms > 0)).any() and noise <= (_FLOAT32_GAP * objective) ** 0.5


@contextmanager
def open_newton(tasks: list[Task], workspace: Workspace, room: int) -> Iterator[Newton]:
    source, problems = workspace.source, [task.problem for task in tasks]
    base = Footprint(
        row_vectors=0 if problems[0].loss.is_smooth else ROW_VECTORS,
        repeats=True,
        load_kernels=partial(load_pass_kernels, problems),
    )
    with workspace.job.loading_kernels():
        load_quadratic_kernels(sparsifies=any(problem.penalty.sparsifies for problem in problems))
    on_gpu = bool(workspace.placement.gpus)
    plan_for, purpose = partial(plan_within, tasks, source, base, on_gpu), workspace.purpose
    with (
        workspace.executor.open(plan_for, room, purpose) as (plan, run),
        closing(Newton(tasks, workspace, plan, run)) as solver,
    ):
        yield solver

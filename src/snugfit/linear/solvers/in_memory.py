"""Newton's method on data so small that a pass's bookkeeping would take longer than its sums.

The rows become one dense matrix. The result has the usual certificate, and one that falls short
is dropped, so the other routes get whatever is hard.
"""

from contextlib import nullcontext

import numpy as np

from snugfit.data.expansion.expander import load_expansion_kernels
from snugfit.data.runs import load_run_kernels
from snugfit.data.source import Source
from snugfit.data.windows import Window, WindowShape
from snugfit.linear.backends.quadratic import Factor, Quadratic, load_quadratic_kernels, minimise
from snugfit.linear.objective import certificate
from snugfit.linear.objective.bounds import SUM_ROUNDING, Bounds
from snugfit.linear.objective.loss import Slopes
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import BUFFER_BYTES, serial_blas
from snugfit.runtime.overrides import overrides

REASON = "the data is small enough to solve in memory"
_MOST_TASKS, _MOST_VARIABLES, _MOST_CELLS = 16, 256, 2**16
_UNTHREADED = 2**18  # multiplications in a product, up to which BLAS starts no thread
_MOST_STEPS, _LEAST_LENGTH = 30, 1e-3
_DAMPING, _ACCURACY, _PROBE = 1e-13, 1e-12, 1e-8


def solve_in_memory(tasks: list[Task], workspace: Workspace) -> bool:
    """Whether it has finished them all. Otherwise they are as they were."""
    source, job = workspace.source, workspace.job
    if len(tasks) > _MOST_TASKS or not overrides.may_solve_in_memory:
        return False
    if workspace.is_checkpointed or workspace.placement.gpus:
        return False
    if not all(_suits(task, source) for task in tasks):
        return False
    with job.loading_kernels(8 * source.entries):
        load_run_kernels()
        if source.expander:
            load_expansion_kernels()
        certificate.load_slopes_kernel(tasks[0].problem, source.rows)
        load_quadratic_kernels(sparsifies=any(x.problem.penalty.sparsifies for x in tasks))
    rows, entries, width = source.rows, source.entries, tasks[0].coef.size + 1
    size = source.read_bytes + 64 * (entries + rows * width + width * width)
    is_threaded = rows * width * width > _UNTHREADED
    with (
        job.budget.reserve(size + BUFFER_BYTES * is_threaded, workspace.purpose),
        serial_blas() if is_threaded else nullcontext(),
        job.timeline.phase("solving"),
        np.errstate(all="ignore"),  # what overflows is not certified
    ):
        window = Window(source, WindowShape(1, rows, entries, 0), workspace.encode)
        window.fill(np.zeros(1, np.int64))
        X, solutions = _dense(window, source.features), []
        for task in tasks:
            if not (solution := _DenseProblem(task, X, *task.view.of(window)).solve()):
                return False
            solutions.append(solution)
    for task, solution in zip(tasks, solutions, strict=True):
        task.offer(*solution)
    return True


def _suits(task: Task, source: Source) -> bool:
    variables, problem = task.coef.size + len(task.coef), task.problem
    is_small = variables <= _MOST_VARIABLES and source.rows * variables <= _MOST_CELLS
    is_one_block = source.block_rows.size == 1 and not source.worker_room
    return is_small and is_one_block and problem.loss.is_smooth and problem.has_certificate


def _dense(window: Window, features: int) -> Array:
    (offsets, indices, values), count = window.rows, window.count
    entries = int(offsets[count])
    values = np.ones(entries) if values is None else values[:entries]
    if indices is None:
        return values.reshape(count, features)
    owners = np.arange(count).repeat(np.diff(offsets[: count + 1]).astype(int))
    cells = np.bincount(owners * features + indices[:entries], values, count * features)
    return cells.reshape(count, features)


class _DenseProblem:
    """Its variables have a row for each score: the weights, then the centred rows' intercept."""

    def __init__(self, task: Task, X: Array, targets: Array, weights: Array) -> None:
        self._task, self._problem, problem = task, task.problem, task.problem
        if not weights.all():
            X, targets, weights = (each[weights > 0] for each in (X, targets, weights))
        self._targets, self._costs = np.ascontiguousarray(targets), problem.C * weights
        self._X = np.full((len(X), X.shape[1] + 1), float(problem.fit_intercept))
        self._X[:, :-1], self._shifts = X, np.zeros(X.shape[1])
        if problem.fit_intercept:  # by the first row first, so that a constant comes to exactly 0
            self._X[:, :-1] -= X[0]
            self._X[:, :-1] -= (rest := self._X[:, :-1].sum(axis=0) / len(X))
            self._shifts = X[0] + rest
        self._penalised = (
            np.arange(problem.scores * self._X.shape[1]) % self._X.shape[1] < X.shape[1]
        )
        self._ridge = problem.penalty.l2 * self._penalised

    def solve(self) -> tuple[Array, Array, Bounds] | None:
        task, variables = self._task, np.zeros((self._problem.scores, self._X.shape[1]))
        if self._problem.fit_intercept:
            variables[:, -1] = self._problem.loss.best_constant(
                task.view.mean_target(len(variables))
            )
        value, scores = self._value(variables)
        for _ in range(min(_MOST_STEPS, task.passes_left - 1)):
            try:
                step, decrement = self._step(variables, self._slopes(scores))
            except FloatingPointError:
                return None
            if not decrement > SUM_ROUNDING * value:  # the last digits, which no value would show
                return self._certified(variables + step)
            if self._problem.loss.is_quadratic and (
                found := self._certified(variables + step, True)
            ):
                return found
            length = 1.0
            while not (trial := self._value(variables + length * step))[0] <= value:
                if (length := length / 4) < _LEAST_LENGTH:
                    return self._certified(variables)
            variables, (value, scores) = variables + length * step, trial
        return None

    def _value(self, variables: Array) -> tuple[float, Array]:
        scores = self._X @ (variables[0] if len(variables) == 1 else variables.T)
        losses = self._costs @ self._problem.loss.value(self._targets, scores)
        return losses + self._problem.penalty.value(variables[:, :-1]), scores

    def _slopes(self, scores: Array) -> Slopes:
        return self._problem.loss.slopes(self._targets, scores, 0.0)

    def _step(self, variables: Array, slopes: Slopes) -> tuple[Array, float]:
        """Newton's, and about twice what it gains."""
        here, penalty, hessian = variables.ravel(), self._problem.penalty, self._hessian(slopes)
        gradient = self._ridge * here - ((self._costs * slopes.duals.T) @ self._X).ravel()
        if penalty.sparsifies:
            zone = (np.where(self._penalised, each, 0.0) for each in penalty.dead_zone)
            model = Quadratic(hessian, self._ridge, gradient, here, *zone)
            step = minimise(model, here, _ACCURACY, _DAMPING) - here
            return step.reshape(variables.shape), step @ (hessian @ step + self._ridge * step)
        step = -Factor(hessian, self._ridge, _DAMPING).solve(gradient)
        return step.reshape(variables.shape), -(step @ gradient)

    def _hessian(self, slopes: Slopes) -> Array:
        X, costs, width = self._X, self._costs, self._X.shape[1]
        if slopes.coupling is None:
            return (X.T * (costs * slopes.curvature)) @ X
        coupled = (slopes.coupling[:, :, np.newaxis] * X[:, np.newaxis]).reshape(len(X), -1)
        hessian = (coupled.T * -costs) @ coupled
        for k, curvature in enumerate(slopes.curvature.T):
            own = slice(k * width, (k + 1) * width)
            hessian[own, own] = (X.T * (costs * curvature)) @ X
        return hessian

    def _certified(
        self, variables: Array, to_rounding: bool = False
    ) -> tuple[Array, Array, Bounds] | None:
        problem, X, coef = self._problem, self._X[:, :-1], variables[:, :-1]
        slopes = self._slopes(scores := self._value(variables)[1])
        rows = certificate.ScoredRows(self._targets, self._costs, scores, slopes.duals)
        certificate.add_slopes(
            problem, rows, slopes, _PROBE, sums := certificate.empty_sums(problem), len(X)
        )
        correlations = ((self._costs * slopes.duals.T) @ X).reshape(coef.shape)
        piece = certificate.FeatureSlice(
            coef.T, correlations.T, np.sqrt(np.einsum("ij,ij->j", X, X))
        )
        bounds = certificate.certify(problem, sums, _PROBE, lambda work: [work(piece)]).bounds
        if not bounds.gap <= max(self._task.stopping.tol * (not to_rounding), 2 * bounds.rounding):
            return None
        intercept = variables[:, -1] - coef @ self._shifts
        # Several scores are blind to an intercept that they share, so the least is chosen.
        return coef, intercept - intercept.sum() / intercept.size * (intercept.size > 1), bounds

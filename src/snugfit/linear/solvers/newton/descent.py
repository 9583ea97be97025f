"""One task's search for its optimum: a generator that asks for one point in each pass."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from snugfit.linear.objective.bounds import SUM_ROUNDING, Bounds
from snugfit.linear.objective.certificate import next_probe
from snugfit.linear.objective.penalty import inner
from snugfit.linear.solvers.newton.column_set import CrowdedError
from snugfit.linear.solvers.newton.costs import Schedule
from snugfit.linear.solvers.newton.curvature import Columns, Wish
from snugfit.linear.solvers.newton.kinks import Narrowing
from snugfit.linear.solvers.newton.points import Point, Request, Stepper
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array

Visits = Generator[Request, Point, Point | None]

_ENOUGH_DESCENT = 1e-4  # of what the slope promises
_VALUE_NOISE = 1e-9  # where values differ by less, slopes decide
_BALANCED_SHARE = 0.7  # of the tolerance
_MOST_BACKTRACKS = 30
_MOST_IDLE_STEPS = 8
_FLAT = 1e-12  # without a penalty, an objective below this share of the null model's counts as 0


class Descent:
    def __init__(
        self,
        task: Task,
        columns: Columns,
        schedule: Schedule,
        steppers: Iterator[Stepper],
        kinks: Narrowing,
        polish: bool,
    ) -> None:
        """Each of the `steppers` takes over when the one before is crowded out.

        With `polish`, it goes on past the tolerance for as long as steps gain digits.
        """
        self._task, self._problem = task, task.problem
        self._columns = columns
        self._schedule = schedule
        self._steppers = steppers
        self._stepper = next(self._steppers)
        self._polish = polish and not task.has_kinks
        self._probe = 0.5
        self._kinks = kinks

    def run(self) -> Visits:
        task, decrement, idle = self._task, math.inf, 0
        here = yield from self._visit(self._start(), self._stepper.needs(None))
        self._stepper.learn(here, None)
        while idle < _MOST_IDLE_STEPS and (self._polish or not task.is_close):
            here = yield from self._balance(here)
            if task.is_close and not self._polish:
                return None
            while wish := self._needs(here):
                here = yield from self._visit(here.variables, wish)
                self._stepper.learn(here, None)
            step = self._stepper.step(here)
            last, decrement = decrement, max(-self._slope(here, here.variables + step), 0)
            self._estimate_gap(here, decrement)
            if task.is_close and not self._gains_digits(here, decrement, last):
                return None
            if self._kinks.tighten(here, decrement):
                here, decrement = (yield from self._visit(here.variables, None)), math.inf
                continue
            self._schedule.stepped(decrement / last if last else 1)
            gap, before = task.gap, here
            here = (yield from self._search(before, step, self._stepper.renewal(before))) or before
            self._stepper.learn(here, None if here is before or here.is_recentred else before)
            gained = task.gap < 0.9 * gap or here.value < before.value * (1 - SUM_ROUNDING)
            idle = 0 if gained else idle + 1
        return None

    def _start(self) -> Array:
        task, (shifts, norms) = self._task, self._columns
        of_null_model = self._problem.C * task.view.total_weight * task.null_model.loss
        if not task.warm or of_null_model < task.bounds.primal < math.inf:
            return np.column_stack([np.zeros(task.coef.shape), task.null_model.intercept])
        start = np.column_stack([task.coef * (norms > 0), task.intercept + task.coef @ shifts])
        if self._problem.scores > 1 and not self._problem.penalty.has_corner:
            start -= start.mean(axis=0)
        return start

    def _needs(self, here: Point) -> Wish | None:
        try:
            return self._stepper.needs(here)
        except CrowdedError:
            self._stepper = next(self._steppers)
            return self._needs(here)

    def _visit(self, variables: Array, wish: Wish | None) -> Generator[Request, Point, Point]:
        point = yield Request(
            variables, self._kinks.width, self._probe, wish, self._kinks.centres()
        )
        self._probe = next_probe(point.certified)
        self._offer(point, point.certified.bounds)
        return point

    def _offer(self, point: Point, bounds: Bounds) -> None:
        coef, centred_intercept = point.variables[:, :-1], point.variables[:, -1]
        intercept = centred_intercept - coef @ self._columns.shifts
        # Several scores are blind to an intercept that they share, so the least is chosen.
        self._task.offer(coef, intercept - intercept.mean() * (intercept.size > 1), bounds)

    def _balance(self, here: Point) -> Generator[Request, Point, Point]:
        """A step of the intercept alone, if only that keeps the gap open."""
        hopeful = here.certified.gap_if_balanced <= _BALANCED_SHARE * self._task.stopping.tol
        if not hopeful or self._task.is_close or self._problem.penalty.is_absent:
            return here
        variables = here.variables.copy()
        slopes = here.gradient[:, -1] / self._problem.C
        variables[:, -1] -= np.linalg.lstsq(here.intercept_hessian, slopes, 1e-12)[0]
        trial = yield from self._visit(variables, None)
        if trial.is_recentred:
            return trial
        if not trial.value <= here.value * (1 + _VALUE_NOISE):
            return here
        self._stepper.learn(trial, here)
        return trial

    def _search(self, here: Point, step: Array, wish: Wish | None) -> Visits:
        """Backtrack until the objective falls. None if it will not."""
        length = 1.0
        for _ in range(_MOST_BACKTRACKS):
            variables = here.variables + length * step
            if self._problem.penalty.has_corner and self._stepper.keeps_signs:
                variables[:, :-1][variables[:, :-1] * here.variables[:, :-1] < 0] = 0
            if (slope := self._slope(here, variables)) >= 0:
                length /= 4
                continue
            trial = yield from self._visit(variables, wish)
            rise = trial.value - here.value
            if abs(rise) <= _VALUE_NOISE * abs(here.value):
                rise = (slope - self._slope(trial, here.variables)) / 2
            if rise <= _ENOUGH_DESCENT * slope or trial.is_recentred:
                return trial
            # To the lowest point of the parabola through what is known, within reason.
            length *= min(max(-slope / (2 * (rise - slope)), 0.1), 0.5) if rise < math.inf else 0.01
        return None

    def _slope(self, point: Point, target: Array) -> float:
        """The change of the objective on the way to `target`, were its smooth part linear."""
        slope, l1 = inner(point.gradient, target - point.variables), self._problem.penalty.l1
        if l1:
            slope += l1 * float((np.abs(target) - np.abs(point.variables))[:, :-1].sum())
        return slope

    def _estimate_gap(self, here: Point, decrement: float) -> None:
        if self._problem.penalty.is_absent:
            task, primal = self._task, here.certified.bounds.primal
            floor = _FLAT * self._problem.C * task.view.total_weight * task.null_model.loss
            share = min(1.0, decrement / max(primal, floor)) if primal else 0.0
            self._offer(here, Bounds(primal, primal * (1 - share), SUM_ROUNDING))

    def _gains_digits(self, here: Point, decrement: float, last: float) -> bool:
        if not self._polish or decrement <= 1e-26 * here.value:
            return False
        return decrement > SUM_ROUNDING * here.value or decrement < last / 4

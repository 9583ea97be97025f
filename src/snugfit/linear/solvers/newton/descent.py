"""One task's search for its optimum: a generator that asks for one point in each pass."""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from snugfit.linear.objective.bounds import FLOAT32_ROUNDING, SUM_ROUNDING, Bounds
from snugfit.linear.objective.certificate import next_probe
from snugfit.linear.objective.penalty import inner
from snugfit.linear.solvers.newton.column_set import CrowdedError
from snugfit.linear.solvers.newton.costs import HessianSchedule
from snugfit.linear.solvers.newton.hessian import Centring, HessianRequest
from snugfit.linear.solvers.newton.points import LocalModel, Point, PointRequest
from snugfit.linear.solvers.newton.smoothing import Smoothing
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array

Visits = Generator[PointRequest, Point, Point | None]

_ENOUGH_DESCENT = 1e-4  # of what the slope promises
_VALUE_NOISE, _FLOAT32_VALUE_NOISE = 1e-9, 1e-6  # where values differ by less, slopes decide
_MOST_BACKTRACKS = 30
_MOST_IDLE_STEPS, _MOST_IDLE_PASSES_IN_FLOAT32 = 8, 12
_FLAT = 1e-12  # without a penalty, an objective below this share of the null model's counts as 0


class _TimeForAProofError(Exception):
    """Passes in float32 have come close, can get no further, or have only one left."""


@dataclass(eq=False)
class Descent:
    _task: Task
    _columns: Centring
    _schedule: HessianSchedule
    _steppers: Iterator[LocalModel]  # each takes over when the one before is crowded out
    _smoothing: Smoothing
    _polish: bool  # whether to go on past the tolerance for as long as steps gain digits

    def __post_init__(self) -> None:
        self._problem = problem = self._task.problem
        self._stepper = next(self._steppers)
        is_ridge = problem.penalty.l2 > 0 and not problem.penalty.sparsifies
        self._is_quadratic = problem.loss.is_quadratic and is_ridge and not self._polish
        self._polish &= problem.loss.is_smooth
        self._probe, self._visits, self._gained_at = 0.5, 0, 0

    def run(self) -> Visits:
        """A schedule in float32 goes as far as that can, and then on from there with proofs."""
        hessian = self._stepper.needs(None)
        if self._schedule.in_float32:
            with suppress(_TimeForAProofError):
                yield from self._descend(hessian)
            self._schedule.in_float32, hessian = False, None
        return (yield from self._descend(hessian))

    def _descend(self, hessian: HessianRequest | None) -> Visits:
        task, decrement, idle = self._task, math.inf, 0
        rounding = FLOAT32_ROUNDING if self._schedule.in_float32 else SUM_ROUNDING
        here = yield from self._visit(self._start(), hessian)
        self._stepper.learn(here, None)
        while idle < _MOST_IDLE_STEPS and (self._polish or not task.is_close):
            while hessian := self._needs(here):
                here = yield from self._visit(here.variables, hessian)
                self._stepper.learn(here, None)
            step = self._stepper.step(here)
            last, decrement = decrement, max(-self._slope(here, here.variables + step), 0)
            self._estimate_gap(here, decrement)
            if task.is_close and not self._gains_digits(here, decrement, last):
                return None
            if last < math.inf and self._smoothing.tighten(here, decrement):
                here, decrement = (yield from self._visit(here.variables, None)), math.inf
                continue
            self._smoothing.updates += not self._smoothing.is_proximal
            self._schedule.stepped(here, decrement / last if last else 1)
            gap, before = task.gap, here
            here = (yield from self._search(before, step, self._stepper.renewal(before))) or before
            self._stepper.learn(here, None if here is before else before)
            gained = task.gap < 0.9 * gap or here.value < before.value * (1 - rounding)
            idle, self._gained_at = (0, self._visits) if gained else (idle + 1, self._gained_at)
        return None

    def _start(self) -> Array:
        task, (shifts, norms, _) = self._task, self._columns
        of_null_model = self._problem.C * task.view.total_weight * task.null_model.loss
        if not task.warm or of_null_model < task.latest.primal < math.inf:
            return np.column_stack([np.zeros(task.coef.shape), task.null_model.intercept])
        start = np.column_stack([task.coef * (norms > 0), task.intercept + task.coef @ shifts])
        if self._problem.scores > 1 and not self._problem.penalty.sparsifies:
            start -= start.mean(axis=0)
        return start

    def _needs(self, here: Point) -> HessianRequest | None:
        try:
            return self._stepper.needs(here)
        except CrowdedError:
            self._stepper = next(self._steppers)
            return self._needs(here)

    def _visit(
        self, variables: Array, hessian: HessianRequest | None
    ) -> Generator[PointRequest, Point, Point]:
        # The pass that led to a request has not been counted yet.
        is_last = self._task.passes_left <= 1 + bool(self._visits)
        is_stuck = self._visits - self._gained_at > _MOST_IDLE_PASSES_IN_FLOAT32
        if self._schedule.in_float32 and (is_last or is_stuck):
            raise _TimeForAProofError
        self._visits += 1
        point = yield PointRequest(
            variables,
            self._smoothing.width,
            self._probe,
            hessian,
            self._smoothing.updates,
            self._smoothing.is_proximal,
            not self._schedule.in_float32,
        )
        self._probe = next_probe(point.certified)
        bounds, best = point.certified.bounds, self._task.latest.primal
        # An estimate of the gap stands until a lower point has been found.
        is_no_lower = bounds.primal >= best * (1 - SUM_ROUNDING) and best < math.inf
        if self._problem.has_certificate or not is_no_lower:
            self._offer(point, bounds)
        return point

    def _offer(self, point: Point, bounds: Bounds) -> None:
        coef, centred_intercept = point.variables[:, :-1], point.variables[:, -1]
        intercept = centred_intercept - coef @ self._columns.shifts
        # Several scores are blind to an intercept that they share, so the least is chosen.
        task, intercept = self._task, intercept - intercept.mean() * (intercept.size > 1)
        if not self._schedule.in_float32:
            task.offer(coef, intercept, bounds)
        elif math.isfinite(sum(bounds)):
            is_lowest = bounds.primal <= task.latest.primal * (1 + FLOAT32_ROUNDING)
            if (wants_proof := task.estimated(bounds)) or is_lowest:
                task.move_to(coef, intercept)
            if wants_proof:
                raise _TimeForAProofError
        elif self._visits == 1:
            raise _TimeForAProofError

    def _search(self, here: Point, step: Array, hessian: HessianRequest | None) -> Visits:
        """Backtrack until the objective falls. None if it will not."""
        length, in_float32 = 1.0, self._schedule.in_float32
        for _ in range(_MOST_BACKTRACKS):
            variables = here.variables + length * step
            if self._problem.penalty.sparsifies and self._stepper.keeps_signs:
                variables[:, :-1][variables[:, :-1] * here.variables[:, :-1] < 0] = 0
            if (slope := self._slope(here, variables)) >= 0:
                length /= 4
                continue
            trial = yield from self._visit(variables, hessian)
            if self._is_quadratic and (bend := slope + self._slope(trial, here.variables)) < 0:
                return _lowest_between(here, trial, slope / bend, slope)
            rise = trial.value - here.value
            if abs(rise) <= (_FLOAT32_VALUE_NOISE if in_float32 else _VALUE_NOISE) * abs(
                here.value
            ):
                rise = (slope - self._slope(trial, here.variables)) / 2
            if rise <= _ENOUGH_DESCENT * slope:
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
        if not self._problem.has_certificate:
            task, primal = self._task, here.certified.bounds.primal
            floor = _FLAT * self._problem.C * task.view.total_weight * task.null_model.loss
            decrement += float(here.certified.smoothing_gap)
            share = min(1.0, decrement / max(primal, floor)) if primal else 0.0
            self._offer(here, Bounds(primal, primal * (1 - share), SUM_ROUNDING))

    def _gains_digits(self, here: Point, decrement: float, last: float) -> bool:
        if not self._polish or decrement <= 1e-26 * here.value:
            return False
        return decrement > SUM_ROUNDING * here.value or decrement < last / 4


def _lowest_between(here: Point, trial: Point, share: float, slope: float) -> Point:
    """An exact line search, at no pass. It makes L-BFGS take the steps of conjugate gradients."""
    variables = here.variables + share * (trial.variables - here.variables)
    gradient = here.gradient + share * (trial.gradient - here.gradient)
    return trial._replace(
        variables=variables, gradient=gradient, value=here.value + share * slope / 2
    )

"""One pass for several tasks: each one's value, gradient and certificate, and any curvature."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from snugfit.data.columns import sums_apart
from snugfit.data.products import add_transposed, times
from snugfit.data.scanning import Scanner
from snugfit.data.windows import Window, WindowShape
from snugfit.linear.objective.penalty import inner
from snugfit.linear.objective.primal_certificate import certify, group_sums, total_duals
from snugfit.linear.solvers.newton.curvature import Columns, Gatherer, Picked
from snugfit.linear.solvers.newton.points import Point, Request
from snugfit.linear.solvers.task import Task, View
from snugfit.memory.arrays import Array


class Entry(NamedTuple):
    task: Task
    request: Request
    curvature: Gatherer | None


class _Sums(NamedTuple):
    groups: Array
    rounding: float  # what rounding the kinks adds to the losses
    intercept_hessian: Array
    heaviest: float


class _Prepared(NamedTuple):
    sums: list[_Sums]
    picks: list[Picked | None]
    terms: Array  # the pulls, if they are few enough to sum apart, and otherwise the duals


class GradientPass:
    def __init__(
        self, entries: list[Entry], riders: list[Entry], columns: Columns, shape: WindowShape
    ) -> None:
        """`riders` get only their curvature, which must not depend on their scores."""
        self._entries, self._riders = entries, riders
        self._columns = columns
        ends = np.cumsum([entry.task.problem.scores for entry in entries]).tolist()
        self._parts = list(map(slice, [0, *ends], ends))
        self._weights = np.empty((columns.norms.size, max(ends, default=0)))
        for entry, part in zip(entries, self._parts, strict=True):
            self._weights[:, part] = entry.request.variables[:, :-1].T
        self._intercepts = np.array(
            [b for entry in entries for b in entry.request.variables[:, -1]]
        )
        self._offsets = columns.shifts @ self._weights
        self._all_zero = not self._weights.any()
        self._apart = sums_apart(self._weights.size, shape)

    def run(self, scanner: Scanner, hands: list[Array], seeds: Array) -> list[Point]:
        pulls, totals = np.zeros(self._weights.shape), list[_Sums]()
        scan = scanner.scan(hands, lambda number, window: self._prepare(window, seeds[number]))
        with closing(scan) as windows:
            for window, prepared in windows:
                if self._apart:
                    pulls += prepared.terms
                else:
                    add_transposed(window.rows, prepared.terms, pulls)
                totals = list(map(_added, totals, prepared.sums)) or prepared.sums
                for entry, picked in zip(self._entries + self._riders, prepared.picks, strict=True):
                    if entry.curvature and picked:
                        entry.curvature.add(window.rows, picked)
        del self._weights
        parts = (pulls[:, part] for part in self._parts)
        return list(map(self._point, self._entries, totals, parts))

    @np.errstate(all="ignore")  # a step that is too long overflows, and is turned down
    def _prepare(self, window: Window, seed: int) -> _Prepared:
        if self._all_zero:
            scores = np.zeros((window.count, self._offsets.size))
        else:
            scores = times(window.rows, window.count, self._weights)
            scores -= self._offsets  # first and apart, so that the intercept keeps all its digits
        scores += self._intercepts
        views: dict[View, tuple[Array, Array]] = {}
        sums, picks = [], []
        for (task, request, curvature), part in zip(self._entries, self._parts, strict=True):
            problem = task.problem
            if task.view not in views:
                views[task.view] = task.view.of(window)
            targets, weights = views[task.view]
            own = np.ascontiguousarray(scores[:, part if problem.scores > 1 else part.start])
            own[weights == 0] = 0
            slopes, costs = problem.loss.slopes(targets, own, request.width), problem.C * weights
            rounding = 0.0
            if slopes.smoothed is not None:
                rounding = inner(costs, slopes.smoothed - problem.loss.value(targets, own))
            hessian = np.zeros((1, 1))
            if slopes.coupling is not None:
                hessian = -(weights * slopes.coupling.T) @ slopes.coupling
            np.fill_diagonal(hessian, weights @ slopes.curvature)
            groups = group_sums(problem, targets, costs, own, slopes, request.probe)
            sums.append(_Sums(groups, rounding, hessian, costs.max()))
            picks.append(curvature.pick(weights, slopes, seed) if curvature else None)
            scores[:, part] = costs[:, np.newaxis] * slopes.duals.reshape(window.count, -1)
        for task, _, curvature in self._riders:
            targets, weights = task.view.of(window)
            slopes = task.problem.loss.slopes(targets, targets, 0.0)
            picks.append(curvature.pick(weights, slopes, seed) if curvature else None)
        if not self._apart:
            return _Prepared(sums, picks, scores)
        pulls = np.zeros(self._weights.shape)
        if self._entries:
            add_transposed(window.rows, scores, pulls)
        return _Prepared(sums, picks, pulls)

    def _point(self, entry: Entry, sums: _Sums, pulls: Array) -> Point:
        problem, variables, (shifts, norms) = (
            entry.task.problem,
            entry.request.variables,
            self._columns,
        )
        masses = total_duals(sums.groups)
        pulls -= np.outer(shifts, masses)
        pulls[norms == 0] = 0
        coef = variables[:, :-1].T
        certified = certify(problem, sums.groups, entry.request.probe, coef, pulls, norms)
        gradient = problem.penalty.l2 * variables
        gradient[:, :-1] -= pulls.T
        gradient[:, -1] = -masses * problem.fit_intercept
        value = certified.bounds.primal + sums.rounding
        return Point(
            variables, value, gradient, certified, sums.intercept_hessian, sums.heaviest, None
        )


def _added(left: _Sums, right: _Sums) -> _Sums:
    return _Sums(
        left.groups + right.groups,
        left.rounding + right.rounding,
        left.intercept_hessian + right.intercept_hessian,
        max(left.heaviest, right.heaviest),
    )

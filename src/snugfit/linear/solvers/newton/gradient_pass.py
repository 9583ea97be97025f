"""One pass for several tasks, over some or all of the rows: the sums that a point is made from."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from snugfit.data.columns import sums_apart
from snugfit.data.products import add_transposed, times
from snugfit.data.scanning import Scanner
from snugfit.data.windows import Window, WindowShape
from snugfit.linear.objective.loss import Slopes
from snugfit.linear.objective.penalty import inner
from snugfit.linear.objective.primal_certificate import certify, group_sums, total_duals
from snugfit.linear.objective.problem import Problem
from snugfit.linear.objective.proximal import proximal_slopes
from snugfit.linear.solvers.duals import Duals
from snugfit.linear.solvers.newton.curvature import Columns, Curvature, Gatherer, Picked
from snugfit.linear.solvers.newton.points import Centres, Point, Request
from snugfit.linear.solvers.task import View
from snugfit.memory.arrays import Array


class Entry(NamedTuple):
    number: int  # of the task
    problem: Problem
    view: View
    request: Request


class Question(NamedTuple):
    entries: list[Entry]
    riders: list[Entry]  # get only their curvature, which must not depend on their scores
    offsets: Array  # of each score, for the features' shifts
    columns: Columns | None  # if there is any wish
    seed: int

    @property
    def parts(self) -> list[slice]:
        """Each entry's scores."""
        ends = np.cumsum([entry.problem.scores for entry in self.entries]).tolist()
        return list(map(slice, [0, *ends], ends))


class Sums(NamedTuple):
    groups: Array
    rounding: float  # what rounding the kinks adds to the losses
    intercept_hessian: Array
    heaviest: float

    def plus(self, other: "Sums") -> "Sums":
        return Sums(
            self.groups + other.groups,
            self.rounding + other.rounding,
            self.intercept_hessian + other.intercept_hessian,
            max(self.heaviest, other.heaviest),
        )


class Answer(NamedTuple):
    sums: list[Sums]
    pulls: Array
    curvatures: dict[int, Curvature]  # by task
    recentred: set[int]

    def add(self, other: "Answer") -> None:
        """That of other rows."""
        self.sums[:] = map(Sums.plus, self.sums, other.sums)
        self.pulls[:] += other.pulls
        self.recentred.update(other.recentred)
        for number, curvature in self.curvatures.items():
            curvature.add(other.curvatures[number])

    def points(self, question: Question, columns: Columns) -> list[Point]:
        """It must be of all the rows."""
        return [
            _point(entry, sums, self.pulls[:, part], columns, entry.number in self.recentred)
            for entry, sums, part in zip(question.entries, self.sums, question.parts, strict=True)
        ]


class _Prepared(NamedTuple):
    sums: list[Sums]
    picks: dict[int, Picked]
    terms: Array  # the pulls, if they are few enough to sum apart, and otherwise the duals


class GradientPass:
    def __init__(
        self,
        question: Question,
        gatherers: dict[int, Gatherer],
        centres: dict[int, Duals],
        features: int,
        shape: WindowShape,
    ) -> None:
        self._question, self._gatherers, self._centres = question, gatherers, centres
        entries, self._parts = question.entries, question.parts
        self._weights = np.empty((features, question.offsets.size))
        for entry, part in zip(entries, self._parts, strict=True):
            self._weights[:, part] = entry.request.variables[:, :-1].T
        self._intercepts = np.array([b for e in entries for b in e.request.variables[:, -1]])
        self._all_zero = not self._weights.any()
        self._apart = sums_apart(self._weights.size, shape)

    def run(self, scanner: Scanner, hands: list[Array], seeds: Array) -> Answer:
        pulls, totals = np.zeros(self._weights.shape), list[Sums]()
        scan = scanner.scan(hands, lambda number, window: self._prepare(window, seeds[number]))
        with closing(scan) as windows:
            for window, prepared in windows:
                if self._apart:
                    pulls += prepared.terms
                else:
                    add_transposed(window.rows, prepared.terms, pulls)
                totals = list(map(Sums.plus, totals, prepared.sums)) or prepared.sums
                for number, picked in prepared.picks.items():
                    self._gatherers[number].add(window.rows, picked)
        del self._weights
        curvatures = {k: self._gatherers.pop(k).finish() for k in list(self._gatherers)}
        moving = (Centres.START, Centres.MOVE)
        recentred = {e.number for e in self._question.entries if e.request.centres in moving}
        return Answer(totals, pulls, curvatures, recentred)

    @np.errstate(all="ignore")  # a step that is too long overflows, and is turned down
    def _prepare(self, window: Window, seed: int) -> _Prepared:
        entries, riders, offsets, *_ = self._question
        if self._all_zero:
            scores = np.zeros((window.count, offsets.size))
        else:
            scores = times(window.rows, window.count, self._weights)
            scores -= offsets  # first and apart, so that the intercept keeps all its digits
        scores += self._intercepts
        views: dict[View, tuple[Array, Array]] = {}
        sums, picks = [], {}
        for entry, part in zip(entries, self._parts, strict=True):
            number, problem, view, request = entry
            if view not in views:
                views[view] = view.of(window)
            targets, weights = views[view]
            own = np.ascontiguousarray(scores[:, part if problem.scores > 1 else part.start])
            own[weights == 0] = 0
            slopes, costs = self._slopes(entry, window, targets, own), problem.C * weights
            rounding = 0.0
            if slopes.smoothed is not None:
                rounding = inner(costs, slopes.smoothed - problem.loss.value(targets, own))
            hessian = np.zeros((1, 1))
            if slopes.coupling is not None:
                hessian = -(weights * slopes.coupling.T) @ slopes.coupling
            np.fill_diagonal(hessian, weights @ slopes.curvature)
            groups = group_sums(problem, targets, costs, own, slopes, request.probe)
            sums.append(Sums(groups, rounding, hessian, costs.max()))
            if gatherer := self._gatherers.get(number):
                picks[number] = gatherer.pick(weights, slopes, seed)
            scores[:, part] = costs[:, np.newaxis] * slopes.duals.reshape(window.count, -1)
        for number, problem, view, _request in riders:
            targets, weights = view.of(window)
            slopes = problem.loss.slopes(targets, targets, 0.0)
            picks[number] = self._gatherers[number].pick(weights, slopes, seed)
        if not self._apart:
            return _Prepared(sums, picks, scores)
        pulls = np.zeros(self._weights.shape)
        if entries:
            add_transposed(window.rows, scores, pulls)
        return _Prepared(sums, picks, pulls)

    def _slopes(self, entry: Entry, window: Window, targets: Array, scores: Array) -> Slopes:
        loss, width, order = entry.problem.loss, entry.request.width, entry.request.centres
        if not order:
            return loss.slopes(targets, scores, width)
        stored = self._centres[entry.number]
        centres = np.zeros(window.count) if order is Centres.START else stored.of(window)
        if order is Centres.MOVE:
            centres = proximal_slopes(loss, targets, scores, centres, width).duals
        if order is not Centres.KEEP:
            stored.save_window(window, centres)
        return proximal_slopes(loss, targets, scores, centres, width)


def _point(entry: Entry, sums: Sums, pulls: Array, columns: Columns, recentred: bool) -> Point:
    problem, variables, (shifts, norms) = entry.problem, entry.request.variables, columns
    masses = total_duals(sums.groups)
    pulls -= np.outer(shifts, masses)
    pulls[norms == 0] = 0
    coef = variables[:, :-1].T
    certified = certify(problem, sums.groups, entry.request.probe, coef, pulls, norms)
    gradient = problem.penalty.l2 * variables
    gradient[:, :-1] -= pulls.T
    gradient[:, -1] = -masses * problem.fit_intercept
    value, hessian = certified.bounds.primal + sums.rounding, sums.intercept_hessian
    return Point(variables, value, gradient, certified, hessian, sums.heaviest, None, recentred)

"""One pass for several tasks: the sums that their points are made from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.data.products import add_transposed, load_products, times
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.columns import load_column_kernels
from snugfit.execution.executor import Pass
from snugfit.execution.shard import Shard
from snugfit.linear.backends.backend import Backend
from snugfit.linear.backends.gram import load_gram_kernels
from snugfit.linear.objective import certificate
from snugfit.linear.objective.loss import Slopes
from snugfit.linear.objective.penalty import inner, pieces
from snugfit.linear.objective.problem import Problem
from snugfit.linear.objective.proximal import proximal_slopes
from snugfit.linear.solvers.newton.costs import Costs
from snugfit.linear.solvers.newton.curvature import (
    ColumnDelivery,
    Columns,
    Curvature,
    CurvatureSum,
    Gatherer,
)
from snugfit.linear.solvers.newton.points import Centres, Point, Request
from snugfit.linear.solvers.placement import Placement, Use
from snugfit.linear.solvers.task import View
from snugfit.memory.arrays import Array


class Entry(NamedTuple):
    number: int  # of the task
    problem: Problem
    view: View
    request: Request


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
    use: Use | None = None  # of a device, by the shard that took the most of one


@dataclass
class GradientPass(Pass[Answer]):
    entries: list[Entry]
    riders: list[Entry]  # get only their curvature, which must not depend on their scores
    offsets: Array  # of each score, for the features' shifts
    columns: Columns | None  # if there is any wish
    seed: int
    placement: Placement

    @property
    def parts(self) -> list[slice]:
        """Each entry's scores."""
        ends = np.cumsum([entry.problem.scores for entry in self.entries]).tolist()
        return list(map(slice, [0, *ends], ends))

    def run(self, shard: Shard) -> Answer:
        source, entries = shard.source, [_with_centres(each, shard) for each in self.entries]
        weights = np.empty((source.features, self.offsets.size))
        for entry, part in zip(entries, self.parts, strict=True):
            weights[:, part] = entry.request.variables[:, :-1].T
        wishing = [each for each in entries + self.riders if each.request.wish]
        wishes = [(each.request.wish, each.problem.scores) for each in wishing]
        scores = max((each.problem.scores for each in wishing), default=0)
        with self.placement.at(shard, len(wishing), scores) as placement:
            backend = placement.backend
            if any(not wish.held for wish, _ in wishes):
                backend.clear()  # held columns too: their stepper has given way
            rows = Costs(source, self.offsets.size).group_rows([wish for wish, _ in wishes])
            compute = partial(self._sum, shard, backend, entries, weights)
            in_order = wishes and not backend.sums_by_group
            answer = shard.reduce(compute, self.combine, math.inf if in_order else rows)
            return answer._replace(use=placement.use if wishes else None)

    def combine(self, first: Answer, second: Answer) -> Answer:
        first.sums[:] = map(Sums.plus, first.sums, second.sums)
        first.pulls[:] += second.pulls
        first.recentred.update(second.recentred)
        for number, curvature in first.curvatures.items():
            curvature.add(second.curvatures[number])
        uses = filter(None, (first.use, second.use))
        return first._replace(use=max(uses, key=lambda use: use.peak_memory, default=None))

    def points(self, answer: Answer, columns: Columns) -> list[Point]:
        return [
            _point(entry, sums, answer.pulls[:, part], columns, entry.number in answer.recentred)
            for entry, sums, part in zip(self.entries, answer.sums, self.parts, strict=True)
        ]

    @np.errstate(all="ignore")  # a step that is too long overflows, and is turned down
    def _sum(
        self,
        shard: Shard,
        backend: Backend,
        entries: list[Entry],
        weights: Array,
        windows: Iterator[Window],
    ) -> Answer:
        gatherers = {
            each.number: self._gatherer(each, shard.source, backend)
            for each in entries + self.riders
            if each.request.wish
        }
        intercepts = np.array([b for each in entries for b in each.request.variables[:, -1]])
        pulls, totals, all_zero = np.zeros(weights.shape), list[Sums](), not weights.any()
        for window in windows:
            seed = [self.seed, int(shard.source.first_rows[window.blocks[0]])]
            if all_zero:
                scores = np.zeros((window.count, intercepts.size))
            else:
                scores = times(window.rows, window.count, weights)
                scores -= self.offsets  # first and apart, so that the intercept keeps its digits
            scores += intercepts
            views = {view: view.of(window) for view in {e.view for e in entries + self.riders}}
            sums = []
            for entry, part in zip(entries, self.parts, strict=True):
                (targets, row_weights), problem = views[entry.view], entry.problem
                own = np.ascontiguousarray(scores[:, part if problem.scores > 1 else part.start])
                own[row_weights == 0] = 0
                slopes = _slopes(entry, shard, window, targets, own)
                sums.append(_sums(entry, targets, row_weights, own, slopes))
                if gatherer := gatherers.get(entry.number):
                    gatherer.add(window.rows, row_weights, slopes, seed)
                costs = problem.C * row_weights[:, np.newaxis]
                scores[:, part] = costs * slopes.duals.reshape(window.count, -1)
            for number, problem, view, _ in self.riders:
                targets, row_weights = views[view]
                slopes = problem.loss.slopes(targets, targets, 0.0)
                gatherers[number].add(window.rows, row_weights, slopes, seed)
            if entries:
                add_transposed(window.rows, scores, pulls)
            totals = list(map(Sums.plus, totals, sums)) or sums
        curvatures = {number: gatherers.pop(number).finish() for number in list(gatherers)}
        moved = {e.number for e in entries if e.request.centres in (Centres.START, Centres.MOVE)}
        return Answer(totals, pulls, curvatures, moved)

    def _gatherer(self, entry: Entry, source: Source, backend: Backend) -> Gatherer:
        wish, scores = entry.request.wish, entry.problem.scores
        assert wish is not None and self.columns is not None
        if wish.held:
            return ColumnDelivery(wish, wish.held, self.columns)
        pairs = Costs(source, scores, backend.sums_by_group).by_pairs(wish.side)
        return CurvatureSum(wish, source, backend, self.columns, scores, pairs)


def load_pass_kernels(problems: list[Problem], rough: bool, centred: bool, source: Source) -> None:
    scores = max(problem.scores for problem in problems)
    load_products(source.layout, {1, min(2, scores * len(problems))})
    load_column_kernels(source)
    certificate.load_certificate_kernel()
    load_gram_kernels(source.layout, pairs=not source.layout.dense, rough=rough)
    if centred:
        nothing = np.empty(0)
        proximal_slopes(problems[0].loss, nothing, nothing, nothing, 1.0)


def _with_centres(entry: Entry, shard: Shard) -> Entry:
    """A shard that has lost them has to start them anew."""
    if not entry.request.centres or shard.has_row_vector(entry.number):
        return entry
    shard.row_vector(entry.number)
    if entry.request.centres is Centres.START:
        return entry
    return entry._replace(request=entry.request._replace(centres=Centres.MOVE))


def _slopes(entry: Entry, shard: Shard, window: Window, targets: Array, scores: Array) -> Slopes:
    loss, width, order = entry.problem.loss, entry.request.width, entry.request.centres
    if not order:
        return loss.slopes(targets, scores, width)
    stored = shard.row_vector(entry.number)
    centres = np.zeros(window.count) if order is Centres.START else stored.read(window)
    if order is Centres.MOVE:
        centres = proximal_slopes(loss, targets, scores, centres, width).duals
    if order is not Centres.KEEP:
        stored.write(window, centres)
    return proximal_slopes(loss, targets, scores, centres, width)


def _sums(entry: Entry, targets: Array, weights: Array, scores: Array, slopes: Slopes) -> Sums:
    problem, rounding, hessian = entry.problem, 0.0, np.zeros((1, 1))
    rows = certificate.Scored(targets, problem.C * weights, scores, slopes.duals)
    if slopes.smoothed is not None:
        rounding = inner(rows.costs, slopes.smoothed - problem.loss.value(targets, scores))
    if slopes.coupling is not None:
        hessian = -(weights * slopes.coupling.T) @ slopes.coupling
    np.fill_diagonal(hessian, weights @ slopes.curvature)
    exact = slopes.smoothed is None
    groups = certificate.group_sums(problem, rows, entry.request.probe, are_slopes=exact)
    return Sums(groups, rounding, hessian, rows.costs.max())


def _point(entry: Entry, sums: Sums, pulls: Array, columns: Columns, recentred: bool) -> Point:
    problem, variables, (shifts, norms) = entry.problem, entry.request.variables, columns
    masses = certificate.total_duals(sums.groups)
    pulls -= np.outer(shifts, masses)
    pulls[norms == 0] = 0
    coef = variables[:, :-1].T
    parts = [certificate.Piece(coef[p], pulls[p], norms[p]) for p in pieces(norms.size)]
    certified = certificate.certify(
        problem, sums.groups, entry.request.probe, lambda f: list(map(f, parts)), forecast=True
    )
    gradient = problem.penalty.l2 * variables
    gradient[:, :-1] -= pulls.T
    gradient[:, -1] = -masses * problem.fit_intercept
    value, hessian = certified.bounds.primal + sums.rounding, sums.intercept_hessian
    return Point(variables, value, gradient, certified, hessian, sums.heaviest, None, recentred)

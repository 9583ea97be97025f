"""One pass for several tasks: the sums that their points are made from."""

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
from snugfit.linear.backends.gram import load_gram_kernels
from snugfit.linear.objective import certificate, proximal
from snugfit.linear.objective.loss import Slopes
from snugfit.linear.objective.penalty import inner, pieces
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.newton.costs import Costs
from snugfit.linear.solvers.newton.hessian import Centring, ColumnDelivery, GramSum
from snugfit.linear.solvers.newton.points import Point, PointRequest
from snugfit.linear.solvers.task import View
from snugfit.memory.arrays import Array
from snugfit.runtime.precise_dot import precise_dot

ROW_VECTORS = 3  # of an interior-point method: the last scores, and two ramps' multipliers
_SCORE_ROUNDING = 4e-16  # of each term of a score
_LARGE = 1e6  # about the most that a correlation can be. Below it, its rounding does not matter


class TaskRequest(NamedTuple):
    number: int  # of the task
    problem: Problem
    view: View
    request: PointRequest


class Answer(NamedTuple):
    correlations: Array
    groups: list[Array]  # each entry's `group_sums`
    totals: Array  # for each entry: what smoothing adds to its losses, and their curvature
    hessians: dict[int, list[Array]]  # by task

    def arrays(self) -> list[Array]:
        hessians = [each for sums in self.hessians.values() for each in sums]
        return [self.correlations, *self.groups, self.totals, *hessians]


@dataclass
class GradientPass(Pass[Answer]):
    entries: list[TaskRequest]
    hessians_only: list[TaskRequest]  # whose curvature does not depend on their scores
    columns: Centring
    rows: int
    seed: int
    is_exact: bool = True  # or else a GPU may work in float32, on rounded values

    @property
    def parts(self) -> list[slice]:
        """Each entry's scores."""
        ends = np.cumsum([entry.problem.scores for entry in self.entries]).tolist()
        return list(map(slice, [0, *ends], ends))

    def run(self, shard: Shard) -> Answer:
        self._check_multipliers(shard)
        for number, problem, _, _ in self.entries:
            for k in range(0 if problem.loss.is_smooth else ROW_VECTORS):
                shard.row_vector((number, k))
        weights = self._weights(shard.source)
        requests = [each.request.hessian for each in self._asking if each.request.hessian]
        rows = Costs(shard.source, weights[0].shape[1]).group_rows(requests)
        answer = shard.reduce(partial(self._sum, shard, weights), self.combine, rows)
        shard.state |= {each.number: each.request.updates for each in self.entries}
        return answer

    def run_on_gpu(self, shard: Shard) -> Answer:
        from snugfit.linear.solvers.newton import gpu_pass

        self._check_multipliers(shard)
        weights = self._weights(shard.source)
        answer = gpu_pass.run(self, shard, weights, partial(self._sum, shard, weights))
        shard.state |= {each.number: each.request.updates for each in self.entries}
        return answer

    def combine(self, first: Answer, second: Answer) -> Answer:
        for ours, theirs in zip(first.arrays(), second.arrays(), strict=True):
            ours += theirs
        return first

    def points(self, answer: Answer) -> Iterator[Point]:
        correlations = (answer.correlations[:, part] for part in self.parts)
        return map(self._point, self.entries, answer.groups, answer.totals, correlations)

    @property
    def _asking(self) -> list[TaskRequest]:
        return [each for each in self.entries + self.hessians_only if each.request.hessian]

    def _check_multipliers(self, shard: Shard) -> None:
        for number, problem, _, request in self.entries:
            if not problem.loss.is_smooth and request.updates:
                shard.kept(number)  # which raises if they are lost

    @np.errstate(all="ignore")
    def _weights(self, source: Source) -> tuple[Array, Array, Array]:
        """A column for each score, what centring takes from its x·w, and its intercept."""
        variables = [each.request.variables.T for each in self.entries]
        stacked = np.ascontiguousarray(np.hstack([np.empty((source.features + 1, 0)), *variables]))
        # What an offset loses to rounding would move all scores alike, so the intercept gets it.
        offsets, lost = precise_dot(self.columns.shifts, stacked[:-1])
        return stacked[:-1], offsets, stacked[-1] - lost

    @np.errstate(all="ignore")  # a step that is too long overflows, and is turned down
    def _sum(
        self, shard: Shard, point: tuple[Array, Array, Array], windows: Iterator[Window]
    ) -> Answer:
        (weights, offsets, intercepts), entries, asking = point, self.entries, self._asking
        hessians = {each.number: self._accumulator(each, shard.source) for each in asking}
        groups = [certificate.empty_sums(each.problem) for each in entries]
        all_zero = not weights.any()
        answer = Answer(np.zeros(weights.shape), groups, np.zeros((len(entries), 2)), {})
        for window in windows:
            seed = [self.seed, int(shard.source.first_rows[window.blocks[0]])]
            if all_zero:
                scores = np.zeros((window.count, offsets.size))
            else:
                scores = times(window.rows, window.count, weights)
                scores -= offsets  # first and apart, so that the intercept keeps its digits
            scores += intercepts
            views = {view: view.of(window) for view in {each.view for each in entries + asking}}
            for entry, part, sums, totals in zip(
                entries, self.parts, groups, answer.totals, strict=True
            ):
                (targets, row_weights), problem = views[entry.view], entry.problem
                own = np.ascontiguousarray(scores[:, part if problem.scores > 1 else part.start])
                own[row_weights == 0] = 0
                slopes = _slopes(entry, shard, window, targets, own)
                rows = certificate.ScoredRows(targets, problem.C * row_weights, own, slopes.duals)
                certificate.add_slopes(
                    problem, rows, slopes, entry.request.probe, sums, shard.source.rows
                )
                if not problem.loss.is_smooth:
                    excess = slopes.smoothed - problem.loss.value(targets, own)
                    totals[0] += inner(rows.costs, excess)
                totals[1] += (row_weights @ slopes.curvature).sum()
                if entry.number in hessians:
                    hessians[entry.number].add(window, row_weights, slopes, seed)
                duals = slopes.duals.reshape(window.count, -1)
                np.multiply(rows.costs[:, np.newaxis], duals, scores[:, part])
            for number, problem, view, _ in self.hessians_only:
                targets, row_weights = views[view]
                slopes = problem.loss.slopes(targets, targets, 0.0)
                hessians[number].add(window, row_weights, slopes, seed)
            if entries:
                add_transposed(window.rows, scores, answer.correlations)
        answer.hessians.update({number: hessians.pop(number).finish() for number in list(hessians)})
        return answer

    def _accumulator(self, entry: TaskRequest, source: Source) -> GramSum | ColumnDelivery:
        request, scores = entry.request.hessian, entry.problem.scores
        assert request is not None
        if request.device:
            return ColumnDelivery(request.device)
        by_pairs = Costs(source, scores).by_pairs(request.blocks[0].size, request.rank)
        return GramSum(request, source, by_pairs, self.columns, scores)

    def _point(self, entry: TaskRequest, sums: Array, totals: Array, correlations: Array) -> Point:
        problem, variables = entry.problem, entry.request.variables
        shifts, norms, _ = self.columns
        masses, coef = certificate.total_duals(sums), variables[:, :-1].T
        correlations -= np.outer(shifts, masses)
        correlations[norms == 0] = 0
        mean_norms = np.abs(shifts) * self.rows**0.5
        parts = [
            certificate.FeatureSlice(coef[p], correlations[p], norms[p], mean_norms=mean_norms[p])
            for p in pieces(norms.size)
        ]
        sizes = (norms + np.abs(shifts)) @ np.abs(coef)
        noise = _SCORE_ROUNDING * problem.C * totals[1] / self.rows / problem.scores * sizes
        is_large = bool(problem.C * norms.max() * self.rows**0.5 > _LARGE)
        certify = partial(
            certificate.certify, problem, sums, entry.request.probe, lambda f: list(map(f, parts))
        )
        certified = max(map(certify, [None] + [noise] * is_large), key=lambda c: c.bounds.dual)
        gradient = problem.penalty.l2 * variables
        gradient[:, :-1] -= correlations.T
        gradient[:, -1] = -masses * problem.fit_intercept
        return Point(variables, certified.bounds.primal + totals[0], gradient, certified, totals[1])


def load_pass_kernels(problems: list[Problem], source: Source) -> None:
    load_products(source.layout, {1, min(2, sum(problem.scores for problem in problems))})
    load_column_kernels(source)
    for problem in problems:
        certificate.load_slopes_kernel(problem, source.rows)
    load_gram_kernels(source.layout)
    if not problems[0].loss.is_smooth:
        nothing = np.empty(0)
        proximal.proximal_slopes(problems[0].loss, nothing, nothing, nothing, 1.0, moves=False)


def _slopes(
    entry: TaskRequest, shard: Shard, window: Window, targets: Array, scores: Array
) -> Slopes:
    loss, (_, width, _, _, updates, is_proximal, _) = entry.problem.loss, entry.request
    if loss.is_smooth:
        return loss.slopes(targets, scores, width)
    stored = [shard.row_vector((entry.number, k)) for k in range(1 if is_proximal else ROW_VECTORS)]
    state = [each.read(window) for each in stored]
    is_due = shard.state.get(entry.number, 0) < updates
    if is_proximal:
        slopes = proximal.proximal_slopes(loss, targets, scores, state[0], width, moves=is_due)
    else:
        slopes = proximal.interior_slopes(loss, targets, scores, state, width, moves=is_due)
    for each, values in zip(stored, state, strict=True):
        each.write(window, values)
    return slopes

"""L-BFGS, preconditioned by the Hessian where that fits, and else by a Nyström sketch of it.

With a whole and fresh Hessian this is Newton's method. With an L1 penalty it keeps to the orthant
of the point and its steepest descent.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from snugfit.linear.backends.quadratic import Factor, LowRankFactor
from snugfit.linear.objective.penalty import inner
from snugfit.linear.solvers.newton.costs import HessianSchedule, block_side
from snugfit.linear.solvers.newton.hessian import Centring, Hessian, HessianRequest
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.newton.sizes import NewtonSizes
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array


class QuasiNewton:
    keeps_signs = True

    def __init__(
        self, task: Task, columns: Centring, schedule: HessianSchedule, plan: NewtonSizes
    ) -> None:
        self._task, self._problem, self._schedule = task, task.problem, schedule
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=plan.history)
        width, scores = columns.norms.size + 1, task.problem.scores
        self._norms = np.append(columns.norms, task.problem.fit_intercept * schedule.rows**0.5)
        self._movable, self._size = self._norms > 0, plan.sketch
        self._ridge = task.problem.penalty.l2 / task.problem.C * (np.arange(width) < width - 1)
        side = block_side(width - 1, scores, plan.side)
        self._blocks = [
            np.flatnonzero(self._movable) + k * width for k in range(scores * (side > 0))
        ]
        if side > width:
            self._blocks = [np.concatenate(self._blocks)]
        self._hessian: Hessian | None = None
        self._factors: list[tuple[Array | slice, Factor | LowRankFactor]] = []
        self._free = self._movable  # the variables that those are for

    def needs(self, here: Point | None) -> HessianRequest | None:
        return None if self._hessian else self._request(here, renewal=False)

    def renewal(self, here: Point) -> HessianRequest | None:
        return self._request(here, renewal=True) if self._schedule.is_due else None

    def learn(self, here: Point, before: Point | None) -> None:
        if before:
            self._pairs.append((here.variables - before.variables, here.gradient - before.gradient))
        if here.hessian and here.hessian is not self._hessian:
            self._hessian, self._factors = here.hessian, []
            is_whole = len(self._blocks) == 1
            if is_whole and (self._schedule.exact or not self._problem.loss.is_smooth):
                self._pairs.clear()

    def step(self, here: Point) -> Array:
        penalty, weights = self._problem.penalty, here.variables[:, :-1]
        if not penalty.sparsifies:
            if (pivots := self._pivots_if_the_rest_is_done(here)) is not None:
                return -self._precondition(here.gradient, pivots)
            return -self._inverse_times(here.gradient, None)
        steepest = here.gradient.copy()
        resting = (-steepest[:, :-1]).clip(*penalty.dead_zone)
        steepest[:, :-1] += np.where(weights == 0, resting, penalty.l1 * np.sign(weights))
        step = -self._inverse_times(steepest, (here.variables != 0) | (steepest != 0))
        step[:, :-1][(weights == 0) & (step[:, :-1] * steepest[:, :-1] >= 0)] = 0
        return step

    def _request(self, here: Point | None, *, renewal: bool) -> HessianRequest:
        if self._blocks:
            return self._schedule.gram(self._blocks, here, renewal=renewal)
        strengths = self._norms * np.random.default_rng(0).uniform(0.7, 1, self._norms.size)
        strengths[-1] = np.inf if self._movable[-1] else 0
        order = np.argsort(-strengths)[: self._movable.sum()]
        return self._schedule.sketch(order, self._problem.scores, self._size)

    def _pivots_if_the_rest_is_done(self, here: Point) -> Array | None:
        """The gap is ‖gradient‖² / 2, and a step on the rest disturbs a very large feature's."""
        if not self._hessian or self._hessian.pivots is None or not self._problem.penalty.l2:
            return None
        pivots = np.zeros(here.gradient.shape, bool)
        pivots[:, self._hessian.pivots] = True
        rest = np.square(here.gradient).sum(where=~pivots) + here.certified.smoothing_gap
        return pivots if rest <= self._task.stopping.tol * here.value else None

    def _inverse_times(self, gradient: Array, free: Array | None) -> Array:
        """The two-loop recursion, among the `free` variables."""

        def among(vector: Array) -> Array:
            return vector if free is None else vector * free

        result, shares, scale = gradient.copy(), [], None
        for step, change in reversed(self._pairs):
            curvature = inner(step, among(change))
            if curvature > 0:
                shares.append((step, change, curvature, share := inner(step, result) / curvature))
                result -= share * among(change)
                if scale is None:
                    scale = curvature / inner(change, self._precondition(among(change), free))
        result = self._precondition(result, free)
        result *= scale or 1
        for step, change, curvature, share in reversed(shares):
            result += (share - inner(change, result) / curvature) * among(step)
        return result

    def _precondition(self, vector: Array, free: Array | None) -> Array:
        among = np.broadcast_to(
            self._movable if free is None else self._movable & free, vector.shape
        )
        if not self._factors or not np.array_equal(among, self._free):
            self._free, self._factors = among, []
            self._factors += self._factorise(among)
        out = np.zeros(vector.shape)
        for places, factor in self._factors:
            out.ravel()[places] = factor.solve(vector.ravel()[places])
        if len(vector) > 1 and not self._problem.penalty.sparsifies:
            out -= out.mean(axis=0)  # the loss is blind to what all scores share
        out /= self._problem.C
        return out

    def _factorise(self, free: Array) -> Iterator[tuple[Array | slice, Factor | LowRankFactor]]:
        assert self._hessian is not None
        (blocks, matrices, damping, *_, diagonal), width = self._hessian, self._ridge.size
        for k, (block, matrix) in enumerate(zip(blocks, matrices, strict=True)):
            if diagonal is None:
                among = np.flatnonzero(free.flat[block])
                yield block[among], Factor(matrix, self._ridge[block % width], damping, among)
            else:
                total = diagonal[k] + self._ridge
                inverses = np.divide(free[k], total, out=np.zeros(width), where=total > 0)
                yield slice(k * width, (k + 1) * width), LowRankFactor(matrix, blocks[0], inverses)

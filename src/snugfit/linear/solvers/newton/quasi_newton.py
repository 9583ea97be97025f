"""L-BFGS, started from the Hessian of the strongest features and the diagonal of the rest.

Where that covers all the features and is fresh, this is Newton's method. With an L1 penalty it
keeps to the orthant of the point and its steepest descent.
"""

from collections import deque

import numpy as np

from snugfit.linear.backends.quadratic import Factor
from snugfit.linear.objective.penalty import inner
from snugfit.linear.solvers.newton.costs import NARROW, Schedule
from snugfit.linear.solvers.newton.curvature import Columns, Curvature, Wish
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array

MOST_COUPLED = 1500  # variables, up to which the Hessian between a row's scores is included
HOT_FEATURES = 200  # when they do not all fit. More would fit the last point's rows too closely
_COLD_SHARE = 0.5  # of the tolerance


def block_side(features: int, scores: int, most: int) -> int:
    if scores * (features + 1) <= min(most, MOST_COUPLED):
        return scores * (features + 1)
    most = min(int(most / scores**0.5), NARROW)
    return features + 1 if features < most else min(most, HOT_FEATURES)


class QuasiNewton:
    keeps_signs = True

    def __init__(
        self, task: Task, columns: Columns, schedule: Schedule, most_side: int, history: int
    ) -> None:
        self._task, self._problem = task, task.problem
        self._schedule = schedule
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=history)
        features, scores = columns.norms.size, task.problem.scores
        side = block_side(features, scores, most_side)
        hot = np.sort(np.argsort(-columns.norms, kind="stable")[: side - 1])
        hot = hot[columns.norms[hot] > 0]
        self._has_cold = hot.size < int(np.count_nonzero(columns.norms))
        hot = np.append(hot, [features] * task.problem.fit_intercept).astype(np.int64)
        self._blocks = [hot + score * (features + 1) for score in range(scores)]
        if side == scores * (features + 1):
            self._blocks = [np.concatenate(self._blocks)]
        self._width = features + 1
        self._least_diagonal = 0.0
        self._curvature: Curvature | None = None
        self._factors: list[tuple[Array, Factor]] = []

    @property
    def _is_exact(self) -> bool:
        return self._schedule.exact and not self._has_cold and len(self._blocks) == 1

    def needs(self, here: Point | None) -> Wish | None:
        return None if self._curvature else self._wish(here, renewal=False)

    def renewal(self, here: Point) -> Wish | None:
        return self._wish(here, renewal=True) if self._schedule.is_due else None

    def learn(self, here: Point, before: Point | None) -> None:
        if before:
            step, change = here.variables - before.variables, here.gradient - before.gradient
            self._pairs.append((step, change))
        if here.curvature and here.curvature is not self._curvature:
            self._curvature, self._factors = here.curvature, []
            if self._has_cold and (diagonal := here.curvature.diagonal) is not None:
                # A rare feature's curvature changes too much from point to point to be trusted.
                cold = diagonal > 0
                cold.ravel()[np.concatenate(self._blocks)] = False
                self._least_diagonal = float(diagonal.sum(where=cold) / max(1, cold.sum()))
            if self._is_exact or (self._task.has_kinks and not self._has_cold):
                self._pairs.clear()

    def step(self, here: Point) -> Array:
        penalty, weights = self._problem.penalty, here.variables[:, :-1]
        if not penalty.has_corner:
            if (hot := self._hot_if_the_rest_is_done(here)) is not None:
                return -self._start_times(hot, None)
            return -self._inverse_times(here.gradient, list(self._pairs), None)
        steepest = here.gradient.copy()
        resting = (-steepest[:, :-1]).clip(*penalty.dead_zone)
        steepest[:, :-1] += np.where(weights == 0, resting, penalty.l1 * np.sign(weights))
        free = (here.variables != 0) | (steepest != 0)
        step = -self._inverse_times(steepest, list(self._pairs), free)
        step[:, :-1][(weights == 0) & (step[:, :-1] * steepest[:, :-1] >= 0)] = 0
        return step

    def _hot_if_the_rest_is_done(self, here: Point) -> Array | None:
        """The gradient of the blocks alone, once the others' share of the gap is small enough.

        The gap is ‖gradient‖² / 2, and any step on the rest would stir that of a large feature.
        """
        if not (self._has_cold and self._problem.penalty.l2):
            return None
        places, hot = np.concatenate(self._blocks), here.gradient.copy()
        hot.ravel()[places] = 0
        rest = inner(hot, hot) / 2 + here.certified.rounding_gap / 2
        if rest > _COLD_SHARE * self._task.stopping.tol * here.value:
            return None
        return np.subtract(here.gradient, hot, hot)

    def _wish(self, here: Point | None, *, renewal: bool) -> Wish:
        task = self._task
        total = here.total_curvature if here else task.view.total_weight * task.null_model.curvature
        return self._schedule.wish(self._blocks, total, renewal=renewal)._replace(
            diagonal=self._has_cold
        )

    def _inverse_times(
        self, gradient: Array, pairs: list[tuple[Array, Array]], free: Array | None
    ) -> Array:
        """The two-loop recursion, among the `free` variables."""

        def among(vector: Array) -> Array:
            return vector if free is None else vector * free

        result, shares, scale = gradient.copy(), [], None
        for step, change in reversed(pairs):
            curvature = inner(step, among(change))
            if curvature > 0:
                shares.append((step, change, curvature, share := inner(step, result) / curvature))
                result -= share * among(change)
                if scale is None:
                    scale = curvature / inner(change, self._start_times(among(change), free))
        result = self._start_times(result, free)
        result *= scale or 1
        for step, change, curvature, share in reversed(shares):
            result += (share - inner(change, result) / curvature) * among(step)
        return result

    def _start_times(self, vector: Array, free: Array | None) -> Array:
        problem, curvature = self._problem, self._curvature
        assert curvature is not None
        ridge, out = problem.penalty.l2 / problem.C, np.zeros(vector.shape)
        if self._has_cold and curvature.diagonal is not None:
            diagonal = np.maximum(curvature.diagonal, self._least_diagonal) + ridge
            np.divide(vector, diagonal, out=out, where=diagonal > 0)
        for number, (block, matrix) in enumerate(
            zip(curvature.blocks, curvature.matrices, strict=True)
        ):
            among = np.arange(block.size) if free is None else np.flatnonzero(free.ravel()[block])
            if number == len(self._factors) or not np.array_equal(self._factors[number][0], among):
                ridges = ridge * (block % self._width < self._width - 1)
                self._factors[number : number + 1] = [
                    (among, Factor(matrix, ridges, curvature.damping, among))
                ]
            out.ravel()[block[among]] = self._factors[number][1].solve(vector.ravel()[block[among]])
        if problem.scores > 1 and free is None:
            out -= out.mean(axis=0)  # the loss is blind to what all scores share
        out /= problem.C
        return out

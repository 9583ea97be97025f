"""Solving a working set of rows between passes, by sequential ascent."""

import numpy as np

from snugfit.execution.columns import RowNorms
from snugfit.linear.backends.ascent import Live, MiniBatch, ascend, scores_of
from snugfit.linear.solvers.dual.features import Occurring
from snugfit.linear.solvers.dual.replica import Iterate
from snugfit.linear.solvers.dual.working_set import Candidates, Members, priorities
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array

COLUMN_BYTES = 8 * 9
# A solve makes at most as many updates as this many passes, or as touch this many entries.
_MOST_PASSES, _LEAST_ENTRIES, _ENTRIES_PER_ROW = 4, 20_000_000, 30
_LEAST_UPDATES_PER_CHECK = 2000
_MOST_THETA = 0.4  # of a feature's curvature, that the proximal term takes
# A weight that keeps moving one way is held less firmly by this factor, and a turn undoes it twice.
_LOOSENING, _LOOSEST = 0.75, 1e-6
# Within a solve the intercept is the weight of a constant feature s, by the method of multipliers.
# That converges fast once s² is about ‖mean x‖² plus the inverse of the objective's curvature in
# the intercept. These factors took the fewest passes in trials.
_OF_SQUARED_MEAN, _OF_MEAN_SQUARE, _OF_INVERSE_CURVATURE = 0.5, 0.02, 15.0


class Subproblem:
    def __init__(
        self, task: Task, space: Workspace, found: Occurring, norms: RowNorms, room: int
    ) -> None:
        """Its rows may take `room` bytes."""
        self._task, self._workspace, self.room = task, space, room
        source, penalty = space.source, task.problem.penalty
        self._proximal: Array | None = None  # the proximal term's weight for each feature
        response = 1.0  # how much x·w changes as a typical row is added to v, as a share of x·x
        if penalty.sparsifies or not source.layout.dense:
            squares = found.norms.astype(float) ** 2 + found.rows * found.means.astype(float) ** 2
            # Just enough that frequent features leave a typical row's step well conditioned.
            thetas = np.minimum(found.counts.sum() / found.rows / found.counts, _MOST_THETA)
            wanted = task.row_curvature(found.rows) * squares * thetas
            self._proximal = np.where(squares > 0, np.maximum(wanted - penalty.l2, 0), 1.0)
            response = float((squares / (self._proximal + penalty.l2)).sum() / (squares.sum() or 1))
        self._holds = np.ones(found.columns.size, np.float32)  # signed by each weight's last move
        self._live = Live(np.empty(0), None if self._proximal is None else penalty.dead_zone)
        self._stride = _OF_SQUARED_MEAN * norms.square_of_mean + _OF_MEAN_SQUARE * norms.mean_square
        self._stride *= response
        self._rng = np.random.default_rng(space.seed)
        self._numbers, self._empty = np.empty(0, np.int64), (found.norms == 0) & (found.means == 0)

    def solve(
        self, candidates: Candidates, start: Iterate, mass: float, target: float
    ) -> tuple[Iterate, Members]:
        """Until the set's gap is `target`. `mass` is C Σ |a| over all the rows.

        The weights lag behind the duals. The set makes up as large a share of that residual as it
        has of the moving rows. A few rows that made up all of it would spoil the weights.
        """
        members, survivors = candidates.choose(self._numbers)
        task, source, live = self._task, self._workspace.source, self._live
        problem, null, self._numbers = task.problem, task.null_model, members.numbers
        new_entries = int(members.lengths[survivors.size :].sum())
        self._workspace.job.bytes_to_working_set += source.layout.entry_bytes * new_entries
        assert start.correlations is not None
        share = min(1.0, members.numbers.size / max(1, candidates.moving))
        low, high = problem.penalty.dead_zone
        start.correlations[self._empty] = 0  # a sweep leaves denormal numbers there
        lag = start.correlations - problem.penalty.l2 * start.coef
        lag -= np.where(start.coef, np.copysign(np.inf, start.coef), lag).clip(low, high)
        lag *= 1 - share
        live.table = np.subtract(start.correlations, lag, start.correlations)
        live.intercept, live.total = start.intercept, share * start.total
        if (proximal := self._proximal) is not None:
            proximal = proximal * np.abs(self._holds)
            rates = 1 / (proximal + problem.penalty.l2)
            live.table = np.column_stack([live.table + proximal * start.coef, rates]).reshape(-1)
        # The curvature falls as the duals do, where rows are fitted well.
        cost = mass / null.slope if mass > 0 and null.slope else problem.C * task.view.total_weight
        curvature = null.curvature * cost
        stride = (self._stride + _OF_INVERSE_CURVATURE / curvature) * problem.fit_intercept
        row_cost = _ENTRIES_PER_ROW + source.entries / source.rows
        allowed = max(_MOST_PASSES * source.rows, _LEAST_ENTRIES / row_cost)
        while True:
            live.intercept += stride * live.total
            ranks = priorities(problem.loss, members.batch, scores_of(members.batch, live))
            gap = float(ranks[moving := np.flatnonzero(ranks >= 0)].sum())
            if allowed <= 0 or not gap > max(target / problem.C, 0):
                break
            allowed -= self._improve(members.batch, moving, stride)
        coef = correlations = live.table
        if proximal is not None:
            levels = live.table[::2]
            coef = (levels - levels.clip(low, high)) * rates
            correlations = levels - proximal * start.coef
            self._loosen(np.sign(coef - start.coef, out=rates))
        live.table = np.empty(0)
        lag += correlations
        return Iterate(coef, live.intercept, lag, live.total + (1 - share) * start.total), members

    def _improve(self, batch: MiniBatch, moving: Array, stride: float) -> int:
        """Returns the cost, in updates of a row."""
        # Enough updates that checking on all the members stays a small part of the work.
        epochs = -(-max(2 * batch.duals.size, _LEAST_UPDATES_PER_CHECK) // moving.size)
        order = self._rng.permuted(np.tile(moving, (epochs, 1)), axis=1).ravel()
        ascend(self._task.problem, batch, order, self._live, stride)
        return order.size + batch.duals.size

    def _loosen(self, signs: Array) -> None:
        factors = np.where(signs * self._holds > 0, _LOOSENING, _LOOSENING**-2)
        np.copysign((factors * np.abs(self._holds)).clip(_LOOSEST, 1), signs, self._holds)

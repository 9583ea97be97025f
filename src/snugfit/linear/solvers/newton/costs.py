"""What a pass and a Hessian cost, and so how often to pay for a new one, and how good a one.

Times are rough nanoseconds of one core. They are fixed, so that a fit does not depend on a clock.
"""

import math
from typing import NamedTuple

import numpy as np

from snugfit.data.source import Source
from snugfit.linear.backends.gram import are_many
from snugfit.linear.solvers.newton.hessian import HessianRequest
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array
from snugfit.runtime.overrides import overrides

# The side of the largest Gram matrix. Sparse features past NARROW have faster routes.
NARROW, MOST_SIDE = 2500, 4096
LEAST_SIDE = 200
FIRST_RANK, _LEAST_RANK = 256, 64
_MOST_COUPLED = 1500  # variables, up to which the Hessian between a row's scores is included
_GRAM_COPIES, _ROOM_SHARE = 3, 0.4
_DENSE_ENTRY, _SPARSE_ENTRY, _ROW, _SPARSE_PAIR, _MULTIPLY_ADD = 0.7, 4.0, 60.0, 2.0, 0.06
_STEP = 1e6  # Python's time for a pass
_UNNOTICED, _CALLS = 2e7, 1e5  # the second is Python's time for each score's block
_SUM, _GRAM_SUM, _GROUP_SHARE = 2.0, 6.0, 0.1  # to start and combine one; and their share of a pass
_FIRST_ROWS_PER_VARIABLE, _GROWTH, _SLOW_GROWTH = 4, 1.5, 1.03
_LONGEST_INTERVAL = 12  # slow steps, after which even an expensive Hessian repays its renewal
_GOOD_PROGRESS = 0.25  # a step that leaves no more of the decrement needs no better curvature
_STALE = 4  # a Hessian is renewed at once when the rows' curvature has fallen by this factor


def side_within(room: int) -> int:
    """The side of a Gram matrix that `room` holds, with its factor and its successor."""
    return max(LEAST_SIDE, math.isqrt(int(_ROOM_SHARE * room) // (8 * _GRAM_COPIES)))


def gram_bytes(side: int) -> int:
    return 8 * _GRAM_COPIES * side * side


def widest_whole(source: Source, room: int) -> int:
    """The side of the largest Hessian that is worth having whole."""
    return min(MOST_SIDE if source.layout.dense else NARROW, side_within(room))


def block_side(features: int, scores: int, most: int) -> int:
    """Of the whole Hessian, or else of each score's own. 0 if it has to be sketched."""
    if scores * (features + 1) <= min(most, _MOST_COUPLED):
        return scores * (features + 1)
    return (features + 1) * (features < most / scores**0.5)


class Costs(NamedTuple):
    source: Source
    scores: int

    @property
    def of_pass(self) -> float:
        source, scores = self.source, self.scores
        entry = _DENSE_ENTRY if source.layout.dense else _SPARSE_ENTRY
        return entry * source.entries * scores**0.5 + _ROW * source.rows * scores

    def by_pairs(self, side: int, rank: int = 0) -> bool:
        is_sparse = not self.source.layout.dense
        return is_sparse and self._row_by_pairs(side) < self._row_by_blas(side, rank)

    def of_gram(self, side: int, rows: float, rank: int = 0) -> float:
        """With its factorisation. Given a `rank`, it is for only so many of its rows."""
        in_pairs = self.by_pairs(side, rank)
        row = self._row_by_pairs(side) if in_pairs else self._row_by_blas(side, rank)
        return rows * row + _MULTIPLY_ADD * side * (2 * rank**2 or side**2 / 3)

    def group_rows(self, requests: list[HessianRequest]) -> float:
        """How many rows repay a set of sums of their own."""
        sums, work = _SUM * (self.source.features + 2 * self.scores) * self.scores, self.of_pass
        for each in requests:
            side, count = each.blocks[0].size, len(each.blocks)
            sums += count * (_GRAM_SUM * side * (each.rank or side) + _CALLS * (count > 1))
            work += count * self.of_gram(side, min(each.rows, self.source.rows), each.rank)
        return self.source.rows * sums / (_GROUP_SHARE * max(work, 1))

    def is_cheap(self, side: int) -> bool:
        is_cheap = self.of_gram(side, self.source.rows) <= max(2 * self.of_pass, _UNNOTICED)
        return is_cheap and not overrides.hessians_are_expensive

    def is_tiny(self, side: int) -> bool:
        return self.of_gram(side, self.source.rows) + self.of_pass <= _UNNOTICED

    def _row_by_blas(self, side: int, rank: int) -> float:
        return _MULTIPLY_ADD * side * (rank or side / 2) + 2 * side

    def _row_by_pairs(self, side: int) -> float:
        variables = self.scores * self.source.entries / self.source.rows
        return _SPARSE_PAIR * min(side, variables) ** 2 / 2


class HessianSchedule:
    """An expensive Hessian is first made from a sample of the rows in float32, or at a low rank.

    While steps stay slow it is made again and better, at intervals that give it about half of
    the time.
    """

    def __init__(self, costs: Costs, task: Task, *, all_rows: bool, each_step: bool) -> None:
        """An interior-point method needs it anew at `each_step`."""
        self.costs, self.rows = costs, costs.source.rows
        self._task, self._all_rows, self._each_step = task, all_rows, each_step
        self._effort = 1.0 + task.problem.loss.is_quadratic  # a first one that lasts should be good
        self._interval = self._steps = self._last_sample = self._curvature = 0.0
        self._slow, self._rank = True, 0
        self.exact = False  # whether the last request was for all rows, in float64
        self.in_float32 = (
            False  # whether the passes are in float32, so that no matrix gains from more
        )

    def stepped(self, here: Point, progress: float) -> None:
        self._curvature = self._curvature if self._steps else here.total_curvature
        self._steps += 1 if _STALE * here.total_curvature >= self._curvature else math.inf
        self._slow = progress > _GOOD_PROGRESS

    @property
    def is_due(self) -> bool:
        if self._task.problem.loss.is_quadratic and self.exact:
            return False
        return self._interval == 0 or (self._slow and self._steps >= self._interval)

    def gram(
        self, blocks: list[Array], here: Point | None, *, renewal: bool, passing: bool = False
    ) -> HessianRequest:
        """A `passing` one is for a set of columns that will likely change after one step."""
        costs, rows, side, apart = self.costs, self.rows, blocks[0].size, len(blocks) > 1
        if renewal:
            self._effort *= _SLOW_GROWTH if self._each_step else _GROWTH
        # More rows would not make up for the terms between scores, which separate blocks lack.
        sample = _FIRST_ROWS_PER_VARIABLE * side * self._effort ** (0.5 if apart else 1)
        cheap = not apart and costs.is_cheap(side)
        if self._all_rows or cheap or are_many(len(blocks), side) or 2 * sample > rows:
            sample = rows
        again = renewal and self._last_sample == sample == rows and not are_many(len(blocks), side)
        is_worth_float64 = (again or (cheap and not passing)) and not self.in_float32
        self.exact = costs.by_pairs(side) or is_worth_float64
        cost = len(blocks) * costs.of_gram(side, rows if self.exact else sample / 2)
        # A step with an L1 penalty takes several factorisations, and any other some solves.
        step = 3 * costs.of_gram(side, 0) if self._task.problem.penalty.sparsifies else 2 * side**2
        share = max(cost / (costs.of_pass + len(blocks) * step + _STEP), 1)
        waiting = share * self._effort if apart else min(share, _LONGEST_INTERVAL)
        self._interval = (
            0 if (cheap and (self.exact or self.in_float32)) or self._each_step else waiting
        )
        self._steps, self._last_sample = 0, sample
        task = self._task
        total = here.total_curvature if here else task.view.total_weight * task.null_model.curvature
        sampled = not self.exact and sample < rows and total > 0
        return HessianRequest(blocks, sample / total if sampled else math.inf, self.exact, sample)

    def sketch(self, order: Array, scores: int, size: int) -> HessianRequest:
        """Of `size` numbers for each score. `order` has the variables, from the strongest down."""
        most = size // order.size
        if most < _LEAST_RANK:  # then the weakest variables are left out
            most = min(FIRST_RANK, math.isqrt(size))
        last, self._rank = self._rank, min(max(FIRST_RANK, 2 * self._rank), most, order.size)
        block, self.exact = np.sort(order[: size // self._rank]), self._rank == last
        cost = scores * self.costs.of_gram(block.size, self.rows, self._rank)
        self._interval, self._steps = cost / self.costs.of_pass / (1 if self.exact else 2), 0
        precise = (self.exact and not self.in_float32) or self.costs.by_pairs(
            block.size, self._rank
        )
        blocks = [block + k * (self.costs.source.features + 1) for k in range(scores)]
        pivots = np.sort(block.searchsorted(order[: self._rank]))
        return HessianRequest(blocks, precise=precise, pivots=pivots)

"""What a pass and a Gram matrix cost, and so how often to pay for a new one, and how good a one.

Times are rough nanoseconds of one core. They are fixed, so that a fit does not depend on a clock.
"""

import math
from typing import NamedTuple

from snugfit.data.source import Source
from snugfit.linear.solvers.newton.curvature import Wish
from snugfit.memory.arrays import Array

NARROW = 2500  # features, up to which one Gram matrix covers them all
LEAST_SIDE = 200
_GRAM_COPIES, _ROOM_SHARE = 3, 0.4
_DENSE_ENTRY, _SPARSE_ENTRY, _ROW, _SPARSE_PAIR, _MULTIPLY_ADD = 0.7, 4.0, 60.0, 2.0, 0.06
_UNNOTICED = 2e7
_SUM, _GRAM_SUM, _GROUP_SHARE = 2.0, 6.0, 0.1  # to start and combine one; and their share of a pass
_FIRST_ROWS_PER_VARIABLE, _GROWTH, _SLOW_GROWTH = 4, 1.5, 1.03
_GOOD_PROGRESS = 0.25  # a step that leaves no more of the decrement needs no better curvature


def side_within(room: int) -> int:
    """The side of a Gram matrix that `room` holds, with its factor and its successor."""
    return max(LEAST_SIDE, math.isqrt(int(_ROOM_SHARE * room) // (8 * _GRAM_COPIES)))


def gram_bytes(side: int) -> int:
    return 8 * _GRAM_COPIES * side * side


def is_narrow(features: int, room: int) -> bool:
    return features < min(NARROW, side_within(room))


class Costs(NamedTuple):
    source: Source
    scores: int
    on_cpu: bool = True  # tensor cores take only dense tiles

    @property
    def of_pass(self) -> float:
        entry = _DENSE_ENTRY if self.source.layout.dense else _SPARSE_ENTRY
        return (
            entry * self.source.entries * self.scores**0.5 + _ROW * self.source.rows * self.scores
        )

    def by_pairs(self, side: int) -> bool:
        may = self.on_cpu and not self.source.layout.dense
        return may and self._row_by_pairs(side) < self._row_by_blas(side)

    def of_gram(self, side: int, rows: float) -> float:
        row = self._row_by_pairs(side) if self.by_pairs(side) else self._row_by_blas(side)
        return rows * row + _MULTIPLY_ADD * side**3 / 3

    def group_rows(self, wishes: list[Wish]) -> float:
        """How many rows repay a set of sums of their own."""
        sums, work = _SUM * self.source.features * self.scores, self.of_pass
        for wish in wishes:
            sums += _GRAM_SUM * len(wish.blocks) * wish.side**2
            work += len(wish.blocks) * self.of_gram(wish.side, min(wish.rows, self.source.rows))
        return self.source.rows * sums / (_GROUP_SHARE * max(work, 1))

    def is_cheap(self, side: int) -> bool:
        return self.of_gram(side, self.source.rows) <= max(2 * self.of_pass, _UNNOTICED)

    def is_tiny(self, side: int) -> bool:
        return self.of_gram(side, self.source.rows) + self.of_pass <= _UNNOTICED

    def _row_by_blas(self, side: int) -> float:
        return _MULTIPLY_ADD * side * side / 2 + 2 * side

    def _row_by_pairs(self, side: int) -> float:
        return (
            _SPARSE_PAIR * min(side, self.scores * self.source.entries / self.source.rows) ** 2 / 2
        )


class Schedule:
    """A dear Gram matrix is first made from a sample of the rows, in float32.

    While steps stay slow it is made again from more of them, at intervals that give it about
    half of the time.
    """

    def __init__(self, costs: Costs, *, constant: bool, all_rows: bool, restless: bool) -> None:
        """The curvature is `constant` for least squares, and `restless` at rounded kinks."""
        self._costs = costs
        self._constant, self._all_rows, self._restless = constant, all_rows, restless
        self._effort = 2.0 if constant else 1.0  # a first one that will last should be good
        self._interval = self._steps = self._last_sample = 0.0
        self._slow = True
        self.exact = False  # whether the last wish was for all rows, in float64

    def stepped(self, progress: float) -> None:
        self._steps += 1
        self._slow = progress > _GOOD_PROGRESS

    def is_cheap(self, side: int) -> bool:
        return self._costs.is_cheap(side)

    @property
    def is_due(self) -> bool:
        if self._constant and self.exact:
            return False
        return self._interval == 0 or (self._slow and self._steps >= self._interval)

    def wish(
        self, blocks: list[Array], total_curvature: float, *, renewal: bool, passing: bool = False
    ) -> Wish:
        """A `passing` one is for a set of columns that will likely change after one step."""
        costs, rows = self._costs, self._costs.source.rows
        side = max(block.size for block in blocks)
        if renewal:
            self._effort *= _SLOW_GROWTH if self._restless else _GROWTH
        # More rows would not make up for the terms between scores, which separate blocks lack.
        sample = (
            _FIRST_ROWS_PER_VARIABLE
            * side
            * (self._effort if len(blocks) == 1 else self._effort**0.5)
        )
        if self._all_rows or 2 * sample > rows:
            sample = rows
        cheap = len(blocks) == 1 and costs.is_cheap(side)
        self.exact = costs.by_pairs(side) or (self._last_sample == sample == rows and renewal)
        if cheap:
            sample, self.exact = rows, self.exact or not passing
        share = (
            len(blocks) * costs.of_gram(side, rows if self.exact else sample / 2) / costs.of_pass
        )
        waiting = max(share, 1) * (self._effort if len(blocks) > 1 or self.exact else 1)
        each_step = (cheap and self.exact) or self._restless
        self._interval, self._steps = 0 if each_step else waiting, 0
        self._last_sample = sample
        sampled = not self.exact and sample < rows and total_curvature > 0
        return Wish(
            blocks, sample / total_curvature if sampled else math.inf, self.exact, rows=sample
        )

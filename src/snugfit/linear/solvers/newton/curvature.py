"""The Hessian of the losses among some variables, in units of C, summed during a pass.

A task's variables are a matrix with a row for each score: the weights, and then the intercept of
the centred features. A block is an ascending array of flat places in that matrix.
"""

import math
from typing import NamedTuple

import numpy as np

from snugfit.data.products import SquareSums
from snugfit.data.rows import Rows
from snugfit.data.source import Source
from snugfit.linear.backends.backend import Backend, HeldColumns
from snugfit.linear.backends.gram import Chosen, Grams, SparseGrams, Variables
from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array

_DAMPING, _ROUGH_DAMPING = 1e-13, 1e-6  # shares of the diagonal that rounding may have taken
_LEAST_SHARE_SAMPLED = 0.6  # of a diagonal entry. A sample can miss a rare feature's rows


class Columns(NamedTuple):
    """What the features are centred on, and their norms then. A norm of 0 marks a constant."""

    shifts: Array
    norms: Array


class Wish(NamedTuple):
    blocks: list[Array]
    keep: float  # a row is sampled with this times its curvature as its chance
    precise: bool  # float64, and not float32
    diagonal: bool = False  # of all the variables, beside the blocks
    rows: float = 0.0  # about how many the sample will have
    held: HeldColumns | None = None  # where the block's columns go, in place of their Gram matrix

    @property
    def side(self) -> int:
        return max(block.size for block in self.blocks)


class Curvature(NamedTuple):
    blocks: list[Array]
    matrices: list[Array]
    diagonal: Array | None
    damping: float
    sampled: bool

    def add(self, other: "Curvature") -> None:
        """That of other rows."""
        for ours, theirs in zip(
            (*self.matrices, self.diagonal), (*other.matrices, other.diagonal), strict=True
        ):
            if ours is not None:
                ours += theirs

    def make_up_for_sampling(self) -> None:
        if self.sampled:
            assert self.diagonal is not None
            for block, matrix in zip(self.blocks, self.matrices, strict=True):
                least = _LEAST_SHARE_SAMPLED * self.diagonal.ravel()[block]
                np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), least))


class CurvatureSum:
    def __init__(
        self,
        wish: Wish,
        source: Source,
        backend: Backend,
        columns: Columns,
        scores: int,
        pairs: bool,
    ) -> None:
        self._wish, self._width = wish, source.features + 1
        features = np.unique(np.concatenate([block % self._width for block in wish.blocks]))
        features = features[features < source.features]
        units = columns.norms[features] / math.sqrt(source.rows)
        chosen = Chosen(features, columns.shifts[features], 1 / np.where(units > 0, units, 1))
        lists: list[Variables] = []
        self._parts: list[list[slice]] = []  # of each block, by score
        for block in wish.blocks:
            of_score, places = block // self._width, np.searchsorted(features, block % self._width)
            starts = [*np.unique(of_score, return_index=True)[1].tolist(), block.size]
            self._parts.append(parts := list(map(slice, starts, starts[1:])))
            lists += [Variables(places[part], of_score[part], 0) for part in parts]
            lists += [Variables(places, of_score, 1)] * (len(parts) > 1)
        self._grams: Grams = (
            SparseGrams(chosen, lists, source.features, scores)
            if pairs
            else backend.grams(
                chosen, lists, source.features, np.float64 if wish.precise else np.float32
            )
        )
        wanted = wish.diagonal or wish.keep < math.inf
        self._squares = [SquareSums(source.layout, columns.shifts) for _ in range(scores * wanted)]
        self._totals = np.zeros(scores)

    def add(self, rows: Rows, weights: Array, slopes: Slopes, seed: list[int]) -> None:
        curvatures = weights[:, np.newaxis] * slopes.curvature.reshape(weights.size, -1)
        curvatures[~np.isfinite(curvatures)] = 0  # such a point is turned down for its value
        boosts = np.ones((weights.size, 1))
        if self._wish.keep < math.inf:
            # Where each score has a block of its own, it has its own sample too.
            apart = len(self._wish.blocks) > 1
            sizes = (
                curvatures * len(self._totals) if apart else curvatures.sum(axis=1, keepdims=True)
            )
            chances = np.minimum(self._wish.keep * sizes, 1)
            drawn = np.random.default_rng(seed).random((weights.size, 1)) < chances
            boosts = np.divide(1, chances, out=np.zeros(chances.shape), where=drawn)
        picks = np.flatnonzero((curvatures * boosts).any(axis=1))
        factors = [np.sqrt(curvatures[picks] * boosts[picks])]
        if slopes.coupling is not None:
            factors.append(
                slopes.coupling[picks] * np.sqrt(weights[picks, np.newaxis] * boosts[picks])
            )
        self._grams.add(rows, picks, factors)
        self._totals += curvatures.sum(axis=0)
        for squares, own in zip(self._squares, curvatures.T, strict=False):
            squares.add(rows, np.ascontiguousarray(own))

    def finish(self) -> Curvature:
        wish, grams, matrices, diagonal = self._wish, iter(self._grams.finish()), [], None
        for parts in self._parts:
            own = [next(grams) for _ in parts]
            matrices.append(matrix := next(grams) if parts[1:] else own[0])
            if parts[1:]:
                np.negative(matrix, matrix)
                for part, of_one_score in zip(parts, own, strict=True):
                    matrix[part, part] = of_one_score
        if self._squares:
            diagonal = np.column_stack([[each.result() for each in self._squares], self._totals])
        damping = _DAMPING if wish.precise else _ROUGH_DAMPING
        return Curvature(wish.blocks, matrices, diagonal, damping, wish.keep < math.inf)


class ColumnDelivery:
    """In place of a `CurvatureSum`, hands a pass's rows to a device that holds their columns."""

    def __init__(self, wish: Wish, held: HeldColumns, columns: Columns) -> None:
        self._blocks, self._held = wish.blocks, held
        held.choose(wish.blocks[0], columns.shifts)

    def add(self, rows: Rows, weights: Array, slopes: Slopes, seed: list[int]) -> None:
        self._held.add(rows, np.nan_to_num(weights * slopes.curvature, posinf=0))

    def finish(self) -> Curvature:
        return Curvature(self._blocks, [], None, _ROUGH_DAMPING, False)


Gatherer = CurvatureSum | ColumnDelivery

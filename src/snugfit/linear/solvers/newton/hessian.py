"""The Hessian of the losses, in units of C, summed during a pass: whole in blocks, or sketched.

A task's variables are a matrix with a row for each score: the weights, and then the intercept of
the centred features. A block is an ascending array of flat places in that matrix.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from snugfit.data.products import SquareSums
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.linear.backends.gram import (
    LONGEST_STEP,
    DenseGrams,
    GramFeatures,
    GramVariables,
    SparseGrams,
)
from snugfit.linear.backends.quadratic import nystrom_factor
from snugfit.linear.objective.loss import Slopes
from snugfit.memory.arrays import Array

if TYPE_CHECKING:
    from snugfit.linear.backends.gpu.columns import GpuColumns

_DAMPING, _ROUGH_DAMPING = 1e-13, 1e-6  # shares of the diagonal that rounding may have taken
_WOODBURY_DAMPING = 1e-10  # with less, that identity loses all its digits
_LEAST_SHARE_SAMPLED = 0.6  # of a diagonal entry. A sample can miss a rare feature's rows


class Centring(NamedTuple):
    """What the features are centred on, and their norms then. A norm of 0 marks a constant."""

    shifts: Array
    norms: Array
    stored: Array  # how many entries each has


class HessianRequest(NamedTuple):
    blocks: list[Array]
    keep: float = math.inf  # a row is sampled with this times its curvature as its chance
    precise: bool = False  # float64, and not float32
    rows: float = math.inf  # about how many the sample will have
    device: "GpuColumns | None" = None  # takes the block's columns, in place of a Gram matrix
    pivots: Array | None = None  # places in each block, of the rows that a sketch is made from

    @property
    def rank(self) -> int:
        return 0 if self.pivots is None else self.pivots.size


class Hessian(NamedTuple):
    blocks: list[Array]
    matrices: list[Array]  # of each block: its Hessian, or the F of its sketch Fᵀ F
    damping: float
    sampled: bool
    pivots: Array | None = None  # of a sketch, in a score's variables
    diagonal: Array | None = None  # what goes beside a sketch, with a row for each score


def assemble(
    request: HessianRequest, sums: list[Array], source: Source, columns: Centring
) -> Hessian:
    """From what an accumulator has summed over all the rows."""
    (diagonal, *matrices), blocks, sampled = sums, request.blocks, request.keep < math.inf
    damping = _DAMPING if request.precise else _ROUGH_DAMPING
    for block, matrix in zip(blocks if sampled else [], matrices, strict=False):
        least = _LEAST_SHARE_SAMPLED * diagonal.ravel()[block]
        np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), least))
    if request.pivots is None:
        return Hessian(blocks, matrices, damping, sampled)
    factors = [nystrom_factor(each, request.pivots, damping) for each in matrices]
    pivots = blocks[0][request.pivots]
    for rest, F in zip(diagonal, factors, strict=True):
        least = max(damping, _WOODBURY_DAMPING) * rest
        rest[blocks[0]] -= np.einsum("ij,ij->j", F, F)
        rest[pivots] = 0
        if source.features > source.rows:
            # Unequal entries would lead out of the rows' span, where only the penalty curves.
            mean = rest.sum() / max(1, source.rows - len(F))
            rest[:-1] = mean if source.layout.dense else np.maximum(rest[:-1], mean)
        elif not source.layout.dense:
            # A rare feature's own curvature would give it long steps, which others then undo.
            units = np.append(columns.norms**2 / np.maximum(columns.stored, 1), 0)
            np.maximum(rest, units * (rest.sum() / (units @ (rest > least) or 1)), out=rest)
            rest[pivots] = 0
        np.maximum(rest, least, out=rest)
    return Hessian(blocks, factors, damping, False, pivots, diagonal)


class GramSum:
    def __init__(
        self,
        request: HessianRequest,
        source: Source,
        by_pairs: bool,
        columns: Centring,
        scores: int,
    ) -> None:
        self._request, width = request, source.features + 1
        features = np.unique(np.concatenate([block % width for block in request.blocks]))
        features = features[features < source.features]
        units = columns.norms[features] / math.sqrt(source.rows)
        chosen = GramFeatures(features, columns.shifts[features], 1 / np.where(units > 0, units, 1))
        lists: list[GramVariables] = []
        self._parts: list[list[slice]] = []  # of each block, by score
        for block in request.blocks:
            of_score, places = block // width, np.searchsorted(features, block % width)
            starts = [*np.unique(of_score, return_index=True)[1].tolist(), block.size]
            self._parts.append(parts := list(map(slice, starts, starts[1:])))
            lists += [
                GramVariables(places[part], of_score[part], 0, request.pivots) for part in parts
            ]
            lists += [GramVariables(places, of_score, 1)] * (len(parts) > 1)
        self.grams = (
            SparseGrams(chosen, lists, source.features, scores)
            if by_pairs
            else DenseGrams(chosen, lists, source.features, "f8" if request.precise else "f4")
        )
        wanted = request.keep < math.inf or request.pivots is not None
        self.squares = [SquareSums(source.layout, columns.shifts) for _ in range(scores * wanted)]

    def add(self, window: Window, weights: Array, slopes: Slopes, seed: list[int]) -> None:
        curvatures = scaled = _curvatures(weights, slopes)
        apart, boosts = len(self._parts) > 1, np.ones((weights.size, 1))
        if apart:
            least = np.abs(slopes.duals) * (weights / LONGEST_STEP)[:, np.newaxis]
            np.fmax(curvatures, least, out=curvatures)
        if self._request.keep < math.inf:
            # Where each score has a block of its own, it has its own sample too.
            sizes = curvatures * len(self._parts) if apart else curvatures.sum(1, keepdims=True)
            chances = np.minimum(self._request.keep * sizes, 1)
            drawn = np.random.default_rng(seed).random((weights.size, 1)) < chances
            boosts = np.divide(1, chances, out=np.zeros(chances.shape), where=drawn)
            scaled = curvatures * boosts
        picks = np.flatnonzero(scaled.any(axis=1))
        factors = [np.sqrt(scaled[picks])]
        if slopes.coupling is not None and not apart:
            factors.append(slopes.coupling[picks] * np.sqrt(weights[picks, None] * boosts[picks]))
        self.grams.add(window.rows, picks, factors)
        for squares, own in zip(self.squares, curvatures.T, strict=False):
            squares.add(window.rows, np.ascontiguousarray(own))

    def finish(self) -> list[Array]:
        grams = iter(self.grams.finish())
        sums = [np.array([np.append(each.result(), each.weight) for each in self.squares])]
        for parts in self._parts:
            own = [next(grams) for _ in parts]
            sums.append(matrix := next(grams) if parts[1:] else own[0])
            if parts[1:]:
                np.negative(matrix, matrix)
                for part, of_one_score in zip(parts, own, strict=True):
                    matrix[part, part] = of_one_score
        return sums


class ColumnDelivery(NamedTuple):
    """Sums nothing, but sends the host's share of a pass to a device that holds its columns."""

    device: "GpuColumns"

    def add(self, window: Window, weights: Array, slopes: Slopes, seed: list[int]) -> None:
        self.device.add_window(window, _curvatures(weights, slopes)[:, 0])

    def finish(self) -> list[Array]:
        return [np.empty(0)]


def _curvatures(weights: Array, slopes: Slopes) -> Array:
    curvatures = weights[:, np.newaxis] * slopes.curvature.reshape(weights.size, -1)
    curvatures[~np.isfinite(curvatures)] = 0  # such a point is turned down for its value
    return curvatures

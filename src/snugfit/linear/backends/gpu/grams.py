"""Gram matrices of a sample of the rows on the device. `backends/gram.py` defines them.

Dense rows go through tensor cores, and sparse ones are summed pair by pair.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from snugfit.data.source import Source
from snugfit.execution.gpu.chunks import entries, extents, rows_at, scrambled
from snugfit.execution.gpu.device import launch
from snugfit.execution.gpu.products import LEAST_SIDE, Tile, operand, precision, stages
from snugfit.execution.gpu.rows import Gpu
from snugfit.linear.backends.gpu.sums import Curvatures, class_tile
from snugfit.linear.backends.gram import LONGEST_STEP, PANEL, Grams, SparseGrams
from snugfit.memory.arrays import Array

_ROWS_PER_SUM = 2048  # that a tile sums in float32, before it adds to the total in float64
_LONGEST_STEP, _PANEL = tl.constexpr(LONGEST_STEP), tl.constexpr(PANEL)


class Sampling(NamedTuple):
    C: float
    keep: float  # a row is drawn with this times its curvature as its chance
    apart: bool  # whether each score has a matrix, and a sample, of its own
    seed: int


class GpuGrams:
    def __init__(
        self, gpu: Gpu, source: Source, grams: Grams, scores: int, sampling: Sampling, precise: bool
    ) -> None:
        """It sums what `grams` would, and `fetch` leaves the sums there."""
        self._gpu, self._grams, self._scores, self._sampling = gpu, grams, scores, sampling
        self._dtype = torch.float64 if precise else torch.float32
        self._seeds, upload = itertools.count(sampling.seed % 2**30, 7919), gpu.bus.upload
        chosen, lists, pivots = grams.chosen, grams.lists, grams.lists[0].pivots
        if isinstance(grams, SparseGrams):
            self._places = upload(grams.places, torch.int32)
            self._slots = upload(grams.slots, torch.int32)
            self._lanes = min(Tile.of(source, gpu.device.tuning).lanes, gpu.device.tuning.side // 4)
            if pivots is not None and pivots.size == lists[0].places.size:
                pivots = None  # a square matrix is summed on one side only
            elif pivots is not None:  # then each variable's row of the matrix, or -1
                pivots = np.full(lists[0].places.size, -1)
                pivots[lists[0].rows] = np.arange(lists[0].rows.size)
        else:
            places = np.concatenate([each.places for each in lists])
            of_score = np.concatenate([each.scores for each in lists])
            columns, shifts, scales = (
                np.append(*each)[places] for each in zip(chosen, (-1, -1, 1), strict=True)
            )
            sizes = [each.places.size for each in lists]
            self._tables = upload(
                np.column_stack([columns, of_score, shifts, scales]), torch.float64
            ).split(sizes)
        self._given = upload(sampling[:2], torch.float64)
        self._pivots = None if pivots is None else upload(pivots, torch.int32)
        self._sums = gpu.arena.zeros(scores + sum(each.size for each in grams.sums))
        self._weights, *self._matrices = self._sums.split(
            [scores, *(each.size for each in grams.sums)]
        )
        self._counter = gpu.arena.take(1, dtype=torch.int32)

    def add(self, rows: Curvatures) -> None:
        """Leaves in the curvatures those that the matrices estimate the sum of."""
        apart, scores, count = self._sampling.apart, rows.scores, len(rows.span)
        shape = class_tile(self._gpu.device.tuning, self._scores)
        given = (count, scores, scores.matrix.shape[1], rows.column, self._scores, self._given)
        out = rows.spare, rows.picked, self._counter.zero_(), self._weights
        seed = next(self._seeds) % 2**31
        launch(_draw, (triton.cdiv(count, shape[0]),), *given, seed, *out, apart, *shape)
        add = self._add_pairs if isinstance(self._grams, SparseGrams) else self._add_products
        for number, variables in enumerate(self._grams.lists):
            factors = (rows.spare, scores.coupling)[variables.factors]
            sample = rows.chunk, rows.span.start, rows.picked, self._counter, factors, self._scores
            add(number, count, *sample, self._pivots, self._matrices[number], variables.places.size)

    def fetch(self) -> Array:
        """Returns each score's total curvature."""
        weights, found = np.split(self._gpu.bus.fetch(self._sums), [self._scores])
        for matrix in self._grams.sums:
            matrix.reshape(-1)[:], found = np.split(found, [matrix.size])
        return weights

    def _add_products(self, number: int, count: int, *given: object) -> None:
        tuning, (height, width) = self._gpu.device.tuning, self._grams.sums[number].shape
        side = max(LEAST_SIDE, min(tuning.side, triton.next_power_of_2(width)))
        tiles = triton.cdiv(width, side), triton.cdiv(height, side)
        splits = min(
            triton.cdiv(tuning.programs, tiles[0] * tiles[1]), triton.cdiv(count, _ROWS_PER_SUM)
        )
        kind = tl.float64 if self._dtype == torch.float64 else tl.float32
        shape = side, max(tuning.side // 2, LEAST_SIDE), _ROWS_PER_SUM, kind, precision(self._dtype)
        launch(
            _add_products,
            (*tiles, splits),
            *given,
            height,
            self._tables[number],
            *shape,
            num_stages=stages(self._dtype),
        )

    def _add_pairs(self, number: int, count: int, *given: object) -> None:
        tuning, scores = self._gpu.device.tuning, self._grams.lists[number].scores
        rows = max(2, tuning.tile // self._lanes**2)
        tables = self._places, self._slots[number], self._slots.shape[1] - 1
        grid = (min(tuning.programs, triton.cdiv(count, rows)),)
        launch(
            _add_pairs,
            grid,
            *given,
            *tables,
            int(scores[0]),
            int(scores[-1]) + 1,
            rows,
            self._lanes,
        )


@triton.jit(do_not_specialize=["count", "columns", "column", "classes", "seed"])
def _draw(
    count,
    scores,
    columns,
    column,
    classes,
    given,
    seed,
    factors,
    picked,
    counter,
    totals,
    APART: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """Pick rows by their curvature, and find the factors that make up for the others."""
    own, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CLASSES)[None, :]
    TYPE: tl.constexpr = factors.dtype.element_ty
    C, keep = tl.load(given).to(TYPE), tl.load(given + 1).to(TYPE)
    there, at = (own < count)[:, None] & (k < classes), own[:, None] * classes + k
    curvatures = tl.load(scores.curvatures + at, there, 0)
    curvatures = tl.where(
        curvatures < float("inf"), curvatures, 0
    )  # its value turns such a point down
    if APART:
        duals = tl.load(scores.matrix + own[:, None] * columns + column + k, there, 0)
        curvatures = tl.maximum(curvatures, tl.abs(duals) / C / _LONGEST_STEP)
        sizes = curvatures * classes
    else:
        sizes = tl.sum(curvatures, 1)[:, None]
    chances = tl.where(sizes > 0, tl.minimum(keep * sizes, 1), 0)
    is_drawn = (scrambled(own, seed) >> 7)[:, None] < chances * 2**24
    roots = tl.where(is_drawn, 1 / tl.sqrt(chances), 0)
    scaled = tl.sqrt(curvatures) * roots
    coupling = tl.load(scores.coupling + at, there, 0)
    tl.debug_barrier()  # one thread may store what another loads
    tl.store(scores.curvatures + at, curvatures, there)
    tl.store(scores.coupling + at, coupling * roots, there)
    tl.store(factors + at, scaled, there)
    tl.atomic_add(
        totals + k, tl.sum(curvatures, 0)[None, :].to(tl.float64), k < classes, sem="relaxed"
    )
    wanted = (tl.max(scaled, 1) > 0).to(tl.int32)
    ends = tl.atomic_add(counter, tl.sum(wanted, 0), sem="relaxed") + tl.cumsum(wanted, 0)
    tl.store(picked + ends - 1, own, wanted > 0)


@triton.jit
def _weighted(chunk, starts, factors, real, table, variables, there):
    """The tile (x[feature] - shift) · scale · F[score] of some rows and variables."""
    TYPE: tl.constexpr = factors.dtype.element_ty
    at, both = table + 4 * variables[None, :], real[:, None] & there[None, :]
    columns = tl.load(at, there[None, :], 0).to(tl.int64)
    scores = tl.load(at + 1, there[None, :], 0).to(tl.int32)
    values = tl.load(
        chunk.data + starts[:, None] + columns * chunk.column_stride, both & (columns >= 0), 0
    )
    values = values.to(TYPE) - tl.load(at + 2, there[None, :], 0).to(TYPE)
    return (
        values
        * tl.load(at + 3, there[None, :], 0).to(TYPE)
        * tl.load(factors[:, None] + scores, both, 0)
    )


@triton.jit(do_not_specialize=["first", "scores", "width", "height"])
def _add_products(
    chunk,
    first,
    picked,
    counter,
    factors,
    scores,
    pivots,
    out,
    width,
    height,
    table,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """out += WᵀW for the weighted rows W. The constant is a feature of 0 that is shifted by -1."""
    across = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    down = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    count, variables = tl.load(counter), down
    if pivots is None:  # the host mirrors the panels below the diagonal
        count = tl.where(
            tl.program_id(0) * SIDE // _PANEL > tl.program_id(1) * SIDE // _PANEL, 0, count
        )
    else:
        variables = tl.load(pivots + down, down < height, 0)
    for start in range(tl.program_id(2) * SPAN, count, tl.num_programs(2) * SPAN):
        total = tl.full((SIDE, SIDE), 0, TYPE)
        for top in range(start, tl.minimum(start + SPAN, count), DEPTH):
            real = top + tl.arange(0, DEPTH) < count
            own = tl.load(picked + top + tl.arange(0, DEPTH), real, 0)
            starts = rows_at(chunk, first + own, real)[0].to(tl.int64) * chunk.row_stride
            left = _weighted(
                chunk, starts, factors + own * scores, real, table, variables, down < height
            )
            right = _weighted(
                chunk, starts, factors + own * scores, real, table, across, across < width
            )
            left, right = tl.trans(operand(left.to(TYPE))), operand(right.to(TYPE))
            total = tl.dot(left, right, total, PRECISION, out_dtype=TYPE)
        there = (down < height)[:, None] & (across < width)[None, :]
        at = out + down[:, None].to(tl.int64) * width + across[None, :]
        tl.atomic_add(at, total.to(tl.float64), there, sem="relaxed")


@triton.jit
def _variables(chunk, sample, tables, lane, score, LANES: tl.constexpr):
    """A tile of some rows' variables of one score, or -1, and their weighted values.

    The constant follows a row's last entry.
    """
    starts, lengths, real, factors = sample
    places, slots, constant, scores = tables
    values, columns, known = entries(chunk, starts, lengths, lane, LANES, tl.float64)
    is_constant = real[:, None] & (lane + tl.arange(0, LANES)[None, :] == lengths[:, None])
    place = tl.where(is_constant, constant, tl.load(places + columns, known, -1))
    values = tl.where(is_constant, 1, values) * tl.load(factors + score, real, 0)[:, None]
    return tl.load(slots + place * scores + score, place >= 0, -1), values


@triton.jit(do_not_specialize=["first", "scores", "width", "constant", "low", "high"])
def _add_pairs(
    chunk,
    first,
    picked,
    counter,
    factors,
    scores,
    row_of,
    out,
    width,
    places,
    slots,
    constant,
    low,
    high,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Add each pair of a row's variables, uncentred. A square `out` gets it on one side only."""
    count, tables = tl.load(counter), (places, slots, constant, scores)
    for top in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        real = top + tl.arange(0, ROWS) < count
        own = tl.load(picked + top + tl.arange(0, ROWS), real, 0)
        starts, lengths, longest = extents(chunk, rows_at(chunk, first + own, real)[0], real)
        sample, tiles = (starts, lengths, real, factors + own * scores), longest // LANES + 1
        for one in range(tiles * (high - low)):
            u, left = _variables(
                chunk, sample, tables, one % tiles * LANES, low + one // tiles, LANES
            )
            if row_of is not None:
                u = tl.load(row_of + u, u >= 0, -1)
            for other in range(tl.where(tl.max(u) < 0, 0, tiles * (high - low))):
                v, right = _variables(
                    chunk, sample, tables, other % tiles * LANES, low + other // tiles, LANES
                )
                there = (u >= 0)[:, :, None] & (v >= 0)[:, None, :]
                if row_of is None:
                    there &= v[:, None, :] <= u[:, :, None]
                at = out + u.to(tl.int64)[:, :, None] * width + v[:, None, :]
                tl.atomic_add(at, left[:, :, None] * right[:, None, :], there, sem="relaxed")

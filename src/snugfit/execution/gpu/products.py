"""Products of rows on the device with a matrix, in that matrix's type. Sums are in float64.

Matrices are contiguous, with one row for each feature, or for each place from the first.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from snugfit.data.source import Source
from snugfit.execution.gpu.budget import HOT, copies_for
from snugfit.execution.gpu.chunks import Chunk, entries, extents, rows_at, sum_address
from snugfit.execution.gpu.device import Tuning, launch
from snugfit.execution.gpu.rows import Gpu
from snugfit.memory.arrays import Array

_LEAST_LANES = 8  # a sector of memory
LEAST_SIDE = 16  # of a tile that tensor cores take
_MOST_SCORES = 32  # in a tile
_TILES_PER_SUM = 32  # of dense rows, that a program sums before it adds to the total


class Tile(NamedTuple):
    rows: int
    lanes: int
    scores: int = 1

    @classmethod
    def of(cls, source: Source, tuning: Tuning, scores: int = 1) -> "Tile":
        rows = min(triton.next_power_of_2(source.rows), 2 * tuning.side)
        typical = source.entries // source.rows
        columns = min(triton.next_power_of_2(scores), _MOST_SCORES)
        if source.layout.dense and scores > 1:
            return cls(tuning.side, max(tuning.side // 2, LEAST_SIDE), max(columns, LEAST_SIDE))
        lanes = triton.next_power_of_2(
            max(triton.cdiv(typical, tuning.tiles_per_row), _LEAST_LANES)
        )
        lanes = min(lanes, max(tuning.tile // 2 // columns, 1))
        return cls(min(max(tuning.tile // lanes // columns, 2), max(rows, 2)), lanes, columns)


def precision(dtype: torch.dtype) -> str:
    """Of a product of tiles. Three passes of TF32 give float32's digits."""
    return "tf32x3" if dtype == torch.float32 and not torch.version.hip else "ieee"


def stages(dtype: torch.dtype) -> int:
    return 3 if dtype == torch.float32 else 1  # more outgrow most GPUs' shared memory


def times(tile: Tile, chunk: Chunk, span: range, matrix: torch.Tensor, out: torch.Tensor) -> None:
    """out = X M."""
    scores = matrix.shape[1]
    grid = triton.cdiv(len(span), tile.rows), triton.cdiv(scores, tile.scores)
    given = chunk, span.start, span.stop, matrix, scores, out, *tile, precision(out.dtype)
    launch(_times, grid, *given, num_stages=stages(out.dtype))


class Ranks(NamedTuple):
    """Where sparse features are summed: the most frequent come first, and then all in order."""

    hot: Array
    table: torch.Tensor | None

    @classmethod
    def by(cls, counts: Array, gpu: Gpu, source: Source) -> "Ranks":
        if source.layout.dense:
            return cls(np.empty(0, np.int64), None)
        hot = np.argpartition(-counts, min(HOT, counts.size) - 1)[:HOT]
        table = np.arange(hot.size, hot.size + counts.size, dtype=np.uint32)
        table[hot] = np.arange(hot.size)
        return cls(hot, gpu.bus.upload(table, torch.uint32))


class DeviceSums:
    """Xᵀ M, or Σ m (x - shift)² over the entries that are stored."""

    def __init__(
        self, gpu: Gpu, source: Source, ranks: Ranks, scores: int, shifts: Any = None
    ) -> None:
        self._bus, self._ranks, self._shifts = gpu.bus, ranks, shifts
        self._tile = Tile.of(source, gpu.device.tuning, scores)
        self._copies = copies_for(source.rows, scores)
        self._sums = gpu.arena.zeros(self._copies * ranks.hot.size + source.features, scores)

    def add(self, chunk: Chunk, span: range, matrix: torch.Tensor) -> None:
        tile, scores = self._tile, self._sums.shape[1]
        given = chunk, span.start, span.stop, matrix, scores, self._shifts, self._sums
        across = triton.cdiv(scores, tile.scores)
        if chunk.offsets is None:
            down = triton.cdiv(len(span), _TILES_PER_SUM * tile.rows)
            grid = triton.cdiv(chunk.width, tile.lanes) * down, across
            shape = *tile, _TILES_PER_SUM, precision(matrix.dtype)
            launch(_add_dense, grid, *given, *shape, num_stages=stages(matrix.dtype))
        else:
            hot, table = self._ranks
            grid = triton.cdiv(len(span), tile.rows), across
            launch(_add_sparse, grid, *given, table, hot.size, self._copies, *tile)

    def fetch(self) -> Array:
        hot = self._ranks.hot
        copies, sums = np.split(self._bus.fetch(self._sums), [self._copies * hot.size])
        sums[hot] = copies.reshape(self._copies, hot.size, sums.shape[1]).sum(axis=0)
        return sums


@triton.jit
def operand(tile):
    """Triton 3.6 cannot compile a product in float64 if it sees that a tile was loaded narrow."""
    return tl.sum(tile[:, :, None], 2) if tile.dtype == tl.float64 else tile


@triton.jit(do_not_specialize=["first", "end"])
def _times(
    chunk,
    first,
    end,
    matrix,
    scores,
    out,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SCORES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    TYPE: tl.constexpr = out.dtype.element_ty
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real, k = own < end - first, tl.program_id(1) * SCORES + tl.arange(0, SCORES)[None, :]
    starts, lengths, longest = extents(chunk, rows_at(chunk, first + own, real)[0], real)
    total = tl.full((ROWS, LANES if SCORES == 1 else SCORES), 0, TYPE)
    for lane in range(0, longest, LANES):
        values, columns, known = entries(chunk, starts, lengths, lane, LANES, TYPE)
        if SCORES == 1:
            total += values * tl.load(matrix + columns, known, 0)
        elif chunk.offsets is None:
            down = (lane + tl.arange(0, LANES)[:, None]).to(tl.int64)
            tile = tl.load(matrix + down * scores + k, (down < chunk.width) & (k < scores), 0)
            total = tl.dot(operand(values), tile, total, PRECISION, out_dtype=TYPE)
        else:
            at = matrix + columns.to(tl.int64)[:, :, None] * scores + k[None, :, :]
            found = tl.load(at, known[:, :, None] & (k < scores)[None, :, :], 0)
            total += tl.sum(values[:, :, None] * found, 1)
    results = tl.sum(total, 1)[:, None] if SCORES == 1 else total
    tl.store(out + own[:, None] * scores + k, results, real[:, None] & (k < scores))


@triton.jit
def _terms(values, columns, known, shifts):
    if shifts is not None:
        centred = values - tl.load(shifts + columns, known, 0)
        values = centred * centred
    return values


@triton.jit(do_not_specialize=["first", "end"])
def _add_dense(
    chunk,
    first,
    end,
    matrix,
    scores,
    shifts,
    sums,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SCORES: tl.constexpr,
    TILES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    TYPE: tl.constexpr = matrix.dtype.element_ty
    across = (chunk.width + LANES - 1) // LANES
    lane, start = tl.program_id(0) % across * LANES, tl.program_id(0) // across * TILES * ROWS
    k = tl.program_id(1) * SCORES + tl.arange(0, SCORES)[None, :]
    total = tl.full((ROWS, LANES) if SCORES == 1 else (LANES, SCORES), 0, TYPE)
    for top in range(start, tl.minimum(start + TILES * ROWS, end - first), ROWS):
        own = top + tl.arange(0, ROWS)
        real = own < end - first
        scales = tl.load(matrix + own[:, None] * scores + k, real[:, None] & (k < scores), 0)
        starts, lengths, _longest = extents(chunk, rows_at(chunk, first + own, real)[0], real)
        values, columns, known = entries(chunk, starts, lengths, lane, LANES, TYPE)
        values = _terms(values, columns, known, shifts)
        if SCORES == 1:
            total += tl.where(scales != 0, values * scales, 0)  # a row without weight may overflow
        else:
            total = tl.dot(tl.trans(operand(values)), scales, total, PRECISION, out_dtype=TYPE)
    results = tl.sum(total, 0)[:, None] if SCORES == 1 else total
    down = (lane + tl.arange(0, LANES)[:, None]).to(tl.int64)
    there = (down < chunk.width) & (k < scores)
    tl.atomic_add(sums + down * scores + k, results.to(tl.float64), there, sem="relaxed")


@triton.jit(do_not_specialize=["first", "end", "hot", "copies"])
def _add_sparse(
    chunk,
    first,
    end,
    matrix,
    scores,
    shifts,
    sums,
    ranks,
    hot,
    copies,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SCORES: tl.constexpr,
):
    TYPE: tl.constexpr = matrix.dtype.element_ty
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real, k = own < end - first, tl.program_id(1) * SCORES + tl.arange(0, SCORES)[None, :]
    scales = tl.load(matrix + own[:, None] * scores + k, real[:, None] & (k < scores), 0)
    starts, lengths, longest = extents(chunk, rows_at(chunk, first + own, real)[0], real)
    for lane in range(0, longest, LANES):
        values, columns, known = entries(chunk, starts, lengths, lane, LANES, TYPE)
        values = _terms(values, columns, known, shifts)
        places = sum_address(
            tl.load(ranks + columns, known, 0).to(tl.int64), own[:, None], hot, copies
        )
        if SCORES == 1:
            at, terms, there = sums + places, values * scales, known & (scales != 0)
        else:
            at = sums + places[:, :, None] * scores + k[None, :, :]
            terms = values[:, :, None] * scales[:, None, :]
            there = known[:, :, None] & (scales != 0)[:, None, :]
        tl.atomic_add(at, terms.to(tl.float64), there, sem="relaxed")


class DeviceSquareSums:
    """What `SquareSums` sums on the host, for several columns of weights."""

    def __init__(
        self, gpu: Gpu, source: Source, ranks: Ranks, scores: int, shifts: torch.Tensor
    ) -> None:
        layout, parts = source.layout, (gpu, source, ranks, scores)
        self._squares = DeviceSums(*parts, shifts) if layout.value_type else None
        self._stored = None if layout.dense else DeviceSums(*parts)

    def add(self, chunk: Chunk, span: range, weights: torch.Tensor) -> None:
        if self._squares:
            self._squares.add(chunk, span, weights)
        if self._stored:
            self._stored.add(chunk._replace(data=None), span, weights)

    def fetch(self) -> list[Array | None]:
        """The squares and the weights of stored entries, with a row for each column of weights."""
        return [each.fetch().T if each else None for each in (self._squares, self._stored)]


def spans(count: int, most: int) -> list[range]:
    return [range(start, min(start + most, count)) for start in range(0, count, most)]

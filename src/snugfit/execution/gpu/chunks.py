"""Rows on the device, and what kernels call to read them, whatever their layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Chunk(NamedTuple):
    """Kernels take the rows at a range of places. Row i is entries offsets[i] to offsets[i + 1]."""

    offsets: Any  # None: the rows are dense
    indices: Any
    data: Any  # None: every value is 1. Triton keeps the name `values` for itself
    labels: Any
    weights: Any  # None: all are 1
    numbers: Any  # of the rows in their shard. None: they are all there, in order
    picks: Any  # the row at each place. None: that of the same number
    width: int
    row_stride: int
    column_stride: int = 1


@triton.jit
def rows_at(chunk, places, real):
    """The rows at these places, and their numbers in the shard."""
    rows = places if chunk.picks is None else tl.load(chunk.picks + places, real, 0)
    return rows, rows if chunk.numbers is None else tl.load(chunk.numbers + rows, real, 0)


@triton.jit
def extents(chunk, rows, real):
    """Where the rows' entries start, how many each has, and the most of those."""
    if chunk.offsets is None:
        starts, lengths = rows.to(tl.int64) * chunk.row_stride, tl.where(real, chunk.width, 0)
        longest = chunk.width
    else:
        starts = tl.load(chunk.offsets + rows, real, 0)
        lengths = (tl.load(chunk.offsets + rows + 1, real, 0) - starts).to(tl.int32)
        longest = tl.max(lengths, 0)
    return starts, lengths, longest


@triton.jit
def entries(chunk, starts, lengths, first, LANES: tl.constexpr, TYPE: tl.constexpr):
    """A tile of the rows' entries from the `first` on, padded with zeros.

    Returns their values, their columns, and which of those are real. Dense rows share one row of
    columns.
    """
    lanes = first + tl.arange(0, LANES)[None, :]
    if chunk.offsets is None:
        columns, real = lanes, lanes < chunk.width
        there = (lengths > 0)[:, None] & real
        at = starts[:, None] + lanes.to(tl.int64) * chunk.column_stride
    else:
        there, at = lanes < lengths[:, None], starts[:, None] + lanes
        columns, real = tl.load(chunk.indices + at, there, 0), there
    values = there if chunk.data is None else tl.load(chunk.data + at, there, 0)
    return values.to(TYPE), columns, real


@triton.jit
def sum_address(ranks, rows, hot, copies):
    """Where to add to the sums of features, of which the first `hot` have so many copies.

    Atomics on one address take turns, so rows that run side by side add to different copies.
    """
    return ranks.to(tl.int64) + hot * tl.where(ranks < hot, rows % copies, copies - 1)


@triton.jit
def scrambled(numbers, seed):
    """31 random bits for each."""
    bits = (numbers.to(tl.uint32) + seed.to(tl.uint32)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 13)) * 0x297A2D39
    return ((bits ^ (bits >> 16)) >> 1).to(tl.int32)

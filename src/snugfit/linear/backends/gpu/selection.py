"""The kernel that puts rows into a working set."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from snugfit.execution.gpu.chunks import extents, rows_at

# One word counts both the rows and the entries that are spoken for, so that they stay in one order.
_ENTRY_BITS = tl.constexpr(35)
MOST_ROWS, MOST_ENTRIES = 2**27, 2**34


class Destination(NamedTuple):
    chunk: Any  # if it has `picks`, it shares the rows that are offered, and they are not copied
    counts: Any  # the rows that it holds, and then that word
    members: Any  # whether it holds each row of the shard. None if no row is offered twice


@triton.jit(do_not_specialize=["first", "end", "most_rows", "most_entries"])
def append(
    chunk,
    first,
    end,
    counter,
    priorities,
    threshold,
    target,
    most_rows,
    most_entries,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Add the rows whose priority reaches the `threshold`, for as long as there is room.

    Given a `counter` in place of priorities, add so many rows.
    """
    own, to = tl.program_id(0) * ROWS + tl.arange(0, ROWS), target.chunk
    wanted = own < end - first
    if counter is None:
        wanted &= tl.load(priorities + own, wanted, 0) >= threshold
    else:
        wanted &= own < tl.load(counter)
    rows, numbers = rows_at(chunk, first + own, wanted)
    if target.members is not None:
        wanted &= tl.load(target.members + numbers, wanted, 0) == 0
    # Once it is full the word is left alone, or it would overflow. An atomic is read by one thread.
    taken = tl.atomic_add(target.counts + 1, 0, sem="relaxed")
    taken += tl.full((ROWS,), 0, tl.int64)
    wanted &= (taken >> _ENTRY_BITS < most_rows) & (taken % 2**_ENTRY_BITS <= most_entries)
    starts, lengths, longest = extents(chunk, rows, wanted)
    sizes = wanted.to(tl.int64) << _ENTRY_BITS
    if to.picks is None and chunk.offsets is not None:
        sizes += lengths
    ends = tl.atomic_add(target.counts + 1, tl.sum(sizes, 0), sem="relaxed") + tl.cumsum(sizes, 0)
    slots, ends = (ends >> _ENTRY_BITS) - 1, ends % 2**_ENTRY_BITS
    wanted &= (slots < most_rows) & (ends <= most_entries)
    tl.atomic_max(target.counts, tl.max(tl.where(wanted, slots + 1, 0), 0), sem="relaxed")
    if to.picks is not None:
        tl.store(to.picks + slots, rows, wanted)
    else:
        tl.store(to.labels + slots, tl.load(chunk.labels + rows, wanted), wanted)
        tl.store(to.numbers + slots, numbers, wanted)
        if to.weights is not None:
            tl.store(to.weights + slots, tl.load(chunk.weights + rows, wanted), wanted)
        if chunk.offsets is None:
            places = slots * chunk.width
        else:
            places = ends - lengths
            tl.store(to.offsets + slots + 1, ends, wanted)
        for lane in range(0, longest, LANES):
            lanes = lane + tl.arange(0, LANES)[None, :]
            there = wanted[:, None] & (lanes < lengths[:, None])
            source = starts[:, None] + lanes.to(tl.int64) * chunk.column_stride
            at = places[:, None] + lanes
            if to.indices is not None:
                tl.store(to.indices + at, tl.load(chunk.indices + source, there), there)
            if to.data is not None:
                tl.store(to.data + at, tl.load(chunk.data + source, there), there)
        if target.members is not None:
            tl.debug_barrier()  # one thread may store what another loads
            tl.store(target.members + numbers, 1, wanted)

"""How a fit divides its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from snugfit.data.source import Source
from snugfit.data.windows import WindowShape
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job
from snugfit.runtime.threads import in_flight, threads_within

FEATURE_BYTES = 3 * 8  # the live, the frozen and the best weights
ROW_BYTES = 144  # a row's state and NumPy's temporaries, in a window or in the working set
BLOCK_BYTES = 160  # what dealing and planning take for each block
# Larger windows mix no better, and push the weights out of the CPU's cache.
WINDOW_BYTES = 8 * MB
LEAST_WINDOW_BYTES = 2 * MB
LEAST_WORKING_SET_BYTES = 2 * MB


@dataclass(frozen=True)
class Plan:
    # These two shape the result, within its gap.
    window: WindowShape
    working_set_bytes: int
    # These change only the time.
    threads: int
    spill_duals: bool
    resident_bytes: int  # of a store, kept in memory from pass to pass


@contextmanager
def reserve_plan(source: Source, job: Job) -> Iterator[Plan]:
    fixed = FEATURE_BYTES * source.features + BLOCK_BYTES * source.block_rows.size
    all_rows = ROW_BYTES * source.rows + source.layout.entry_bytes * source.entries

    def shaping_sizes(room: int) -> tuple[WindowShape, int]:
        window_bytes = min(max(room // 12, LEAST_WINDOW_BYTES), WINDOW_BYTES)
        working_set = min(max(room // 2, LEAST_WORKING_SET_BYTES), 2 * all_rows)
        return WindowShape.within(source, window_bytes, ROW_BYTES), working_set

    def cost(room: int, threads: int) -> int:
        window, working_set = shaping_sizes(room)
        return fixed + working_set + in_flight(threads) * window.size + threads * source.read_bytes

    room = job.budget.nominal_room(source.held_bytes + fixed)
    dual_bytes = 8 * source.rows
    with job.budget.reserve(
        cost(0, 1),
        f"fitting {source.features:,} features ({FEATURE_BYTES} bytes each)",
        most=cost(room, job.threads) + dual_bytes + source.disk_bytes,
    ) as granted:
        while cost(room, 1) > granted:  # the process holds more than an ordinary one
            room //= 2
        threads = threads_within(granted, partial(cost, room), job.threads)
        spare = granted - cost(room, threads)
        spill_duals = spare < dual_bytes
        yield Plan(
            *shaping_sizes(room), threads, spill_duals, spare - (0 if spill_duals else dual_bytes)
        )

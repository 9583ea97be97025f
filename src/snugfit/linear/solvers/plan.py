"""How a fit divides its memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.data.source import Source
from snugfit.data.windows import WindowShape
from snugfit.linear.solvers.placement import WORKING_BYTES
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.limits import MB
from snugfit.runtime.threads import in_flight, threads_within

BLOCK_BYTES = 160  # what dealing and planning take for each block
# Larger windows mix no better, and push the weights out of the CPU's cache.
WINDOW_BYTES = 8 * MB
_BLOCK_ROWS_AT_THAT_SIZE = 2000  # or fewer. A window of larger blocks grows, to have enough of them
LEAST_WINDOW_BYTES = 2 * MB
ARENA_BYTES = 2 * MB  # of freed memory that malloc keeps for a thread


class Shape(NamedTuple):
    """The sizes that shape the result, within its gap. They follow from the stated limit."""

    tasks: int  # that share the passes. The others wait their turn
    window: WindowShape
    fast: int  # a working set's bytes, or a Gram matrix's side
    size: int  # in bytes, of all but the windows
    thread_size: int = 0
    history: int = 0  # steps that L-BFGS remembers
    spare_anchors: bool = False  # room for those that dual ascent could do without


@dataclass(frozen=True)
class Plan:
    shape: Shape
    # These change only the time.
    threads: int
    spill: bool  # the state of each row
    resident_bytes: int  # of a store, kept in memory from pass to pass


def window_within(source: Source, room: int, row_bytes: int) -> WindowShape:
    most = WINDOW_BYTES * max(1, int(source.block_rows.max()) // _BLOCK_ROWS_AT_THAT_SIZE)
    size = min(max(room // 12, LEAST_WINDOW_BYTES), most)
    return WindowShape.within(source, size, row_bytes)


def nominal_room(workspace: Workspace, tasks: list[Task]) -> int:
    results = sum(task.coef.nbytes for task in tasks)
    libraries = workspace.placement.host_bytes
    return workspace.job.budget.nominal_room(workspace.source.held_bytes + results + libraries)


@contextmanager
def reserve_plan(
    workspace: Workspace, room: int, shape_for: Callable[[int], Shape], row_state_bytes: int = 0
) -> Iterator[Plan]:
    """`shape_for(0)` is the least that will do. `row_state_bytes` are for each row and task."""
    source, job = workspace.source, workspace.job
    for_a_gpu = WORKING_BYTES * workspace.backend.is_remote

    def cost(shape: Shape, threads: int) -> int:
        windows = in_flight(threads) * shape.window.size
        reading = BLOCK_BYTES * source.block_rows.size + threads * source.read_bytes
        return shape.size + threads * shape.thread_size + windows + reading + for_a_gpu

    shape = shape_for(room)
    with job.budget.reserve(
        cost(shape_for(0), 1),
        f"fitting {source.features:,} features",
        most=cost(shape, job.threads)
        + row_state_bytes * source.rows * shape.tasks
        + ARENA_BYTES * job.threads
        + source.disk_bytes,
    ) as granted:
        while cost(shape, 1) > granted:  # the process holds more than an ordinary one
            shape = shape_for(room := room // 2)
        threads = threads_within(granted, lambda count: cost(shape, count), job.threads)
        spare, state = granted - cost(shape, threads), row_state_bytes * source.rows * shape.tasks
        for_data = spare - (0 if spare < state else state) - ARENA_BYTES * threads
        plan = Plan(shape, threads, spare < state, max(0, for_data))
        source.keep_resident(plan.resident_bytes)
        try:
            yield plan
        finally:
            source.keep_resident(0)

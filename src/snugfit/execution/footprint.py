"""The memory that a run of passes takes, as its solver states it."""

from collections.abc import Callable
from typing import NamedTuple, Self

from snugfit.data.source import Source
from snugfit.memory.limits import MB

# Larger windows are no faster, and push the weights out of the CPU's cache.
WINDOW_BYTES = 8 * MB
LEAST_WINDOW_BYTES = 2 * MB


class Footprint(NamedTuple):
    """In bytes. None of it may depend on the threads or the workers, since it shapes results."""

    window: int = LEAST_WINDOW_BYTES  # of rows that a thread takes at a time, or else one block
    row: int = 0  # that a pass needs for each row of a window
    solver: int = 0  # where the fit was called
    shard: int = 0  # beside each shard
    thread: int = 0  # for each thread, beside its window
    message: int = 0  # the most that a pass, or its result, holds
    rounds: int = 0  # of a sweep. The threads together hold one round's rows
    row_vectors: int = 0  # how many `Shard.row_vector` makes. They go to disk if they must
    repeats: bool = False  # whether there are several passes, so that data is worth keeping
    device: int = 0  # on each GPU, beside the rows. 0 if the passes need none
    device_row: int = 0  # there too, for each row of its shard
    selects: bool = False  # whether a working set takes the rows' place there, unless they all fit
    load_kernels: Callable[[Source], None] | None = None  # called before anything is sized

    @property
    def footprint(self) -> Self:
        return self


def window_within(room: int) -> int:
    return min(max(room // 12, LEAST_WINDOW_BYTES), WINDOW_BYTES)

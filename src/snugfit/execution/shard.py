"""The rows that one process has, with its threads, their windows, and what passes leave there.

Results have the same bits on any number of threads: the data alone cuts the rows into groups.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from snugfit.data.expansion.expander import load_expansion_kernels
from snugfit.data.runs import load_run_kernels
from snugfit.data.source import Source
from snugfit.data.windows import (
    LabelEncoder,
    LabelWindow,
    Window,
    WindowShape,
    in_order,
    reading_bytes,
)
from snugfit.execution.footprint import Footprint
from snugfit.execution.row_vector import RowVector
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.memory.pool import Pool
from snugfit.runtime.job import Job
from snugfit.runtime.overrides import overrides
from snugfit.runtime.team import Team
from snugfit.runtime.threads import Item, Result, in_flight, ordered_map, threads_within

_BLOCK_BYTES = 240  # what shuffling and summing take for each block
_ARENA_BYTES = 2 * MB  # of freed memory that malloc keeps for a thread
_ENTRIES_PER_SUM = 8  # repay starting a sum at 0, and adding it to the total

_log = logging.getLogger("snugfit")


class StateLostError(Exception):
    """What an earlier pass left beside the rows is gone, as it is after the loss of a worker."""


class Shard:
    def __init__(
        self,
        source: Source,
        encode: LabelEncoder | None,
        job: Job,
        footprint: Footprint,
        threads: int,
        spills: bool,
    ) -> None:
        self.source, self.job, self.footprint = source, job, footprint
        self.state: dict[object, Any] = {}
        self.team = Team(threads)
        shape = _window_shape(source, footprint, threads)
        self.windows = Pool(lambda: Window(source, shape, encode), threads)
        self.window_blocks, self._spills, self._encode = shape.blocks, spills, encode
        self._row_vectors: dict[object, RowVector] = {}

    @property
    def rows_per_sum(self) -> float:
        """The `group_rows` for a result that has a few numbers for each feature."""
        return (
            _ENTRIES_PER_SUM * self.source.features * self.source.rows / (self.source.entries + 1)
        )

    def close(self) -> None:
        self.team.close()
        self.state.clear()
        self.source.keep_resident(0)
        for vector in self._row_vectors.values():
            vector.close()
        del self.windows

    def kept(self, key: object) -> Any:
        """What an earlier pass put into `state`."""
        if key not in self.state:
            raise StateLostError
        return self.state[key]

    def row_vector(self, key: object) -> RowVector:
        """One number for each row, 0 at first."""
        if key not in self._row_vectors:
            folder = self.job.spill_dir if self._spills else None
            self._row_vectors[key] = RowVector(self.source, folder)
        return self._row_vectors[key]

    def reduce(
        self,
        compute: Callable[[Iterator[Window]], Result],
        combine: Callable[[Result, Result], Result],
        group_rows: float = 0,
    ) -> Result:
        """Cut the rows into groups, `compute` each on any thread, and `combine` them in order.

        A group has about `group_rows` or more, so that a large result is worth its combining.
        Infinity makes one group, whose windows then come in order.
        """
        blocks = self._window_blocks()
        # A power of two divides evenly among most numbers of threads.
        most = 1 << max(1, int(self.source.rows / max(group_rows, 1)).bit_length() - 1)
        count = min(len(blocks), 1 if group_rows == np.inf else most)
        groups = np.array_split(np.arange(len(blocks)), count)
        tickets, turn, totals = itertools.count(), threading.Condition(), list[Result]()
        combined, filled = 0, itertools.count(1)

        def windows(thread: int, group: Array, window: Window) -> Iterator[Window]:
            for number in group.tolist():
                self.team.check()
                for upcoming in blocks[number + 1 : number + 2]:
                    self.source.prefetch(upcoming)
                window.fill(blocks[number])
                yield window
                done = next(filled)
                if thread == 0:
                    self.job.advance(done / len(blocks))

        def work(thread: int) -> None:
            nonlocal combined
            with self.windows.borrow() as window:
                while (ticket := next(tickets)) < count:
                    result = compute(windows(thread, groups[ticket], window))
                    with turn:
                        while combined < ticket:
                            self.team.check()
                            turn.wait(0.05)
                        totals[:] = [combine(totals[0], result) if totals else result]
                        combined += 1
                        turn.notify_all()
                    del result

        with self.job.timeline.phase("solving"):
            self.team.run(work, count)
        return totals[0]

    def scan(self, compute: Callable[[Window], Result]) -> Generator[Result]:
        """`compute` of each window, in order. A result must not be a view of its window."""
        blocks, threads = self._window_blocks(), self.team.size

        def work(number: int) -> Result:
            for upcoming in blocks[number + threads :][:1]:
                self.source.prefetch(upcoming)
            with self.windows.borrow() as window:
                window.fill(blocks[number])
                return compute(window)

        with closing(ordered_map(work, range(len(blocks)), min(threads, len(blocks)))) as results:
            for done, result in enumerate(results, 1):
                yield result
                self.job.advance(done / len(blocks))

    def share_out(self, groups: list[Array], work: Callable[[Iterator[Window]], None]) -> None:
        """Each thread does `work` on a window for each group of blocks that it gets to first."""
        tickets = itertools.count()

        def windows(thread: int, window: Window) -> Iterator[Window]:
            while (ticket := next(tickets)) < len(groups):
                self.team.check()
                for upcoming in groups[ticket + self.team.size :][:1]:
                    self.source.prefetch(upcoming)
                window.fill(groups[ticket])
                yield window
                if thread == 0:
                    self.job.advance((ticket + 1) / len(groups))

        def on_a_thread(thread: int) -> None:
            with self.windows.borrow() as window:
                work(windows(thread, window))

        with self.job.timeline.phase("solving"):
            self.team.run(on_a_thread, len(groups))

    def labels(self) -> Iterator[LabelWindow]:
        """Those of all the rows, in order. No entry is read."""
        shape = _window_shape(self.source, self.footprint, 1)
        window = LabelWindow(self.source, shape, self._encode)
        for blocks in in_order(self.source.block_rows.size, shape.blocks):
            window.fill(blocks)
            yield window

    @contextmanager
    def sample(self, size: int) -> Iterator[Window]:
        """A window of up to `size` bytes, of blocks from all over the shard."""
        source, footprint = self.source, self.footprint
        blocks = WindowShape.within(source, min(size, footprint.window), footprint.row).blocks
        with self.windows.borrow() as window:
            window.fill(np.linspace(0, source.block_rows.size - 1, blocks).round().astype(int))
            yield window

    def map(self, work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        """For work that needs no rows, such as on pieces of a long vector."""
        results: list[Any] = [None] * len(items)
        tickets = itertools.count()

        def take_turns(_: int) -> None:
            while (ticket := next(tickets)) < len(items):
                results[ticket] = work(items[ticket])

        self.team.run(take_turns, len(items))
        return results

    def _window_blocks(self) -> list[Array]:
        shape = WindowShape.within(self.source, self.footprint.window, self.footprint.row)
        return in_order(self.source.block_rows.size, shape.blocks)


@contextmanager
def reserve_shard(
    source: Source, encode: LabelEncoder | None, job: Job, footprints: list[Footprint], purpose: str
) -> Iterator[Shard]:
    """For the first of `footprints` that fits. The caller closes the shard.

    Threads, row vectors in memory, and then data in memory get what room is left.
    """
    wanted = footprints[0]
    with job.loading_kernels(8 * source.entries):
        load_run_kernels()
        if source.expander:
            load_expansion_kernels()
        if wanted.load_kernels:
            wanted.load_kernels(source)

    def cost(footprint: Footprint, threads: int) -> int:
        window = _window_shape(source, footprint, threads)
        each = footprint.thread + window.size + reading_bytes(source, window)
        ahead = (in_flight(threads) - threads) * window.rows * footprint.row * (not wanted.repeats)
        fixed = footprint.solver + footprint.shard + _BLOCK_BYTES * source.block_rows.size
        return fixed + threads * each + ahead

    def row_bytes(footprint: Footprint) -> int:
        return 8 * source.rows * footprint.row_vectors

    most = cost(wanted, job.threads) + row_bytes(wanted) + _ARENA_BYTES * job.threads
    most += source.resident_bytes * wanted.repeats
    with job.budget.reserve(cost(footprints[-1], 1), purpose, most=most) as granted:
        footprint = next(each for each in footprints if cost(each, 1) <= granted)
        threads = threads_within(granted, lambda count: cost(footprint, count), job.threads)
        spare = granted - cost(footprint, threads)
        spills = spare < row_bytes(footprint) if overrides.spills is None else overrides.spills
        resident = max(0, spare - row_bytes(footprint) * (not spills) - _ARENA_BYTES * threads)
        kept = overrides.resident_bytes
        source.keep_resident(resident * wanted.repeats if kept is None else kept)
        _log.debug(
            "For %s: %d threads, %d bytes to keep stored rows in memory, and the rows' state %s.",
            *(purpose, threads, resident, "on disk" if spills else "in memory"),
        )
        yield Shard(source, encode, job, footprint, threads, spills)


def _window_shape(source: Source, footprint: Footprint, threads: int) -> WindowShape:
    share = -(-source.block_rows.size // (footprint.rounds * threads)) if footprint.rounds else 1
    return WindowShape.within(source, footprint.window, footprint.row, share)

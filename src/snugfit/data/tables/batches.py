"""One pass over a table's batches, on as many threads as the limit allows."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from snugfit.data.chunks import MAX_LINE_BYTES
from snugfit.data.spool import Spool
from snugfit.data.tables.arrow_runtime import plain_allocator
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.reader import BATCH_BYTES, BATCH_WORK_BYTES, LazyBatch
from snugfit.data.tables.table import Table
from snugfit.memory import meter
from snugfit.memory.limits import format_size
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result, in_flight, ordered_map, threads_within

_WORK_PER_LONG_ROW_BYTE = 32  # if it is read as words
# A refusal advises for the worst that may follow: the longest row allowed, beside what is left of
# the last.
_LONGEST_ROW_WORK = _WORK_PER_LONG_ROW_BYTE * MAX_LINE_BYTES * 3 // 2


class BatchPipeline:
    """Runs a function over a table's batches on threads, in order and within the limit.

    The source is read only once. A batch that `look_ahead` has yielded is kept, and comes again.
    """

    def __init__(
        self, lazy_batches: Generator[LazyBatch], name: str, job: Job, held: int = 0
    ) -> None:
        """`held` is what the source holds while it is read."""
        self.skipped = Counter[str]()  # rows so far, by reason
        self.growth = 1  # a batch is cut into so many, if so much more than usual is made from it
        self._name, self._job, self._reader_bytes = name, job, held
        self._upcoming = deque([lazy_batches])
        self._spools: list[Spool] = []
        self._is_open, self._room = False, 0  # the room is for the batches, while they are read

    @staticmethod
    def of(table: Table, names: list[str], job: Job) -> "BatchPipeline":
        held = table.reader_bytes(names)
        return BatchPipeline(table.lazy_batches(names, job), table.name, job, held)

    def map(self, work: Callable[[Any], Result]) -> Generator[Result]:
        """Yield `work` of each batch with rows, in order. Once closed, the last comes again."""

        def run(batch: Batch) -> tuple[list[Result], Counter[str]]:
            return ([work(batch)] if batch.size else []), batch.skipped  # which work may add to

        with closing(self._map(run, self._job.threads, self.growth)) as done:
            for lazy, (results, skipped) in done:
                yield from results
                self.skipped += skipped
                self._job.advance(lazy.share_done)

    def look_ahead(self) -> Generator[Batch]:
        """Yield batches with rows, all of which come again once this is closed."""
        self._spools.append(spool := Spool(self._job))
        try:
            with closing(self._map(lambda batch: batch, 1)) as done:
                for lazy, batch in done:
                    if batch.size:
                        yield batch
                    spool.add((batch, *lazy[1:]))
        finally:
            self._upcoming.appendleft(replayed(spool))

    def make_room(self, size: int) -> None:
        """Confirm that `size` more bytes fit, which the caller is about to allocate."""
        if size:
            self._confirm(f"the levels of {self._name}", later=size, coming=size)

    def close(self) -> None:
        for lazy_batches in self._upcoming:
            lazy_batches.close()
        for spool in self._spools:
            spool.close()

    def _confirm(self, purpose: str, later: int, coming: int = 0) -> None:
        step = self._room * 2 // 3  # the rest is in use between two batches
        self._job.budget.confirm(purpose, later=later, coming=coming, step=step)

    @contextmanager
    def _reserved(self, most_threads: int, purpose: str) -> Iterator[int]:
        """Yields the room for the batches and the source together."""
        least, most = (self._reader_bytes + _work_bytes(x) for x in (1, most_threads))
        with self._job.budget.reserve(least, purpose, most=most, later=BATCH_WORK_BYTES) as room:
            before, self._room = meter.resident(), room - self._reader_bytes
            try:
                yield room
            finally:
                if not self._is_open:  # what the source now holds would count twice next time
                    self._reader_bytes -= min(max(0, meter.resident() - before), self._reader_bytes)
                self._is_open, self._room = True, 0

    def _map(
        self, work: Callable[[Batch], Any], most_threads: int, growth: int = 1
    ) -> Generator[tuple[LazyBatch, Any]]:
        budget, purpose, taken = self._job.budget, f"reading {self._name}", deque[LazyBatch]()

        def run(lazy: LazyBatch) -> Any:
            if _is_long(lazy):
                size = _WORK_PER_LONG_ROW_BYTE * lazy.size
                row = f"a row of about {format_size(lazy.size)} in {self._name}"
                budget.require(size - room, row, later=max(0, _LONGEST_ROW_WORK - size), wait=False)
            return work(lazy.read())

        with plain_allocator(), self._reserved(most_threads, purpose) as room:
            threads = threads_within(self._room, _work_bytes, most_threads)
            try:
                # A batch with a long row runs alone, and has the room of all the threads.
                for is_long, some in itertools.groupby(self._take(taken, growth), _is_long):
                    with closing(ordered_map(run, some, 1 if is_long else threads)) as results:
                        for result in results:
                            yield taken[0], result
                            taken.popleft()
                            self._confirm(purpose, BATCH_WORK_BYTES)
            finally:
                self._upcoming.appendleft(taken.popleft() for _ in range(len(taken)))

    def _take(self, taken: deque[LazyBatch], growth: int) -> Iterator[LazyBatch]:
        while self._upcoming:
            if not (lazy := next(self._upcoming[0], None)):
                self._upcoming.popleft()
            elif lazy.growth < growth:
                self._upcoming.appendleft(_cut(lazy, growth))
            else:
                taken.append(lazy)
                yield lazy


def _cut(lazy: LazyBatch, growth: int) -> Generator[LazyBatch]:
    batch = lazy.read()
    count = max(1, min(batch.size, math.ceil(growth / lazy.growth * lazy.size / BATCH_BYTES)))
    parts = np.arange(batch.size) * count // max(1, batch.size)
    for number in range(count):
        part = batch.only(parts == number) if count > 1 else batch
        part.skipped = Counter() if number else batch.skipped
        size = lazy.size * growth // (count * lazy.growth)
        yield LazyBatch(partial(lambda each: each, part), lazy.share_done, size, growth)


def _work_bytes(threads: int) -> int:
    # A finished batch that waits its turn holds about half of what it took.
    return BATCH_WORK_BYTES * (threads + in_flight(threads) + 1) // 2


def _is_long(lazy: LazyBatch) -> bool:
    return lazy.size > 1.5 * BATCH_BYTES


def replayed(spool: Spool) -> Generator[LazyBatch]:
    """Read back a spool of batches, each of which was saved with the rest of its `LazyBatch`."""
    return (LazyBatch(partial(lambda batch: batch, each), *rest) for each, *rest in spool.drain())

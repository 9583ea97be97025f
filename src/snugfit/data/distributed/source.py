"""Rows that Dask's workers hold. Work goes to them, and a lost partition is loaded again."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.distributed import tasks, worker
from snugfit.data.distributed.cluster import Cluster, Submission
from snugfit.data.distributed.partitions import Partition, PartitionSummary, SourceSettings
from snugfit.data.labels import LabelCounts
from snugfit.data.rows import Layout
from snugfit.data.source import KEEPS_LOSING, MESSAGE_COPIES, MOST_LOSSES, Block, Source
from snugfit.errors import InputError, NoRowsError
from snugfit.memory.budget import ORDINARY_PROCESS
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result

_DASK_BYTES = 80 * MB  # of a worker, beyond an ordinary process
_PIECE_BYTES = 4 * MB


class PartitionLoader(NamedTuple):
    """The function and the tasks that load each partition, again if its worker is lost."""

    load: Callable[..., Partition]
    submissions: list[Submission]
    within: str = ""  # goes before a place in a part, with {} for the part's number


class DistributedSource(Source):
    """A source whose rows stay on Dask's workers. Its blocks are only handles to the parts."""

    def __init__(
        self, name: str, loader: PartitionLoader, cluster: Cluster, stack: ExitStack
    ) -> None:
        """Closing it closes `stack`."""
        self.name, self._loader, self.cluster = name, loader, cluster
        self._summaries: dict[int, PartitionSummary] = {}
        self._holders: dict[int, str] = {}  # the address of each part
        self._load(range(len(loader.submissions)))
        if not self._summaries:
            raise NoRowsError(f"{name} has no rows. Check that it was written to its end.")
        summaries = list(self._summaries.values())
        self.block_rows = np.array([each.rows for each in summaries])
        self.block_entries = np.array([each.entries for each in summaries])
        self._first_row = dict(zip(self._summaries, self.first_rows.tolist(), strict=True))
        self.columns = self.features = max(each.columns for each in summaries)
        self.layout = self._common_layout(summaries)
        self.split_by = summaries[0].split_by
        self.weighted = any(each.weighted for each in summaries)
        zeros = [each.libsvm_has_index_0 for each in summaries]
        self.libsvm_has_index_0 = None if zeros[0] is None else any(zeros)
        self.labels = LabelCounts()
        for number, each in self._summaries.items():
            self.labels.merge(each.labels, loader.within.format(number))
        self.skipped = sum((Counter(each.skipped) for each in summaries), Counter())
        free = cluster.least_limit - ORDINARY_PROCESS - _DASK_BYTES
        self.worker_room = max(free, cluster.least_limit // 16)
        self._stack = stack.pop_all()

    @property
    def bytes_moved(self) -> dict[str, int]:
        sent, returned = self.cluster.bytes_sent, self.cluster.bytes_returned
        return super().bytes_moved | {"to_workers": sent, "from_workers": returned}

    def count_from(self, first_index: int) -> None:
        self.first_index, self.features = first_index, max(0, self.columns - first_index)

    def content_digest(self) -> str:
        digests = dict.fromkeys(each.digest for each in self._summaries.values())
        return xxhash.xxh3_128(repr((*digests, self.first_index, self.share)).encode()).hexdigest()

    def read(self, block: int) -> Block:
        raise TypeError("Rows stay on their workers. Use reduce or stream.")

    def reduce(
        self,
        work: Callable[[Source, Job], Result],
        combine: Callable[[Result, Result], Result],
        job: Job,
        finish: Callable[[Result, Source], Any] | None = None,
    ) -> Any:
        return self._ask(lambda: (list(self._parts_by_address()), work), combine, finish)

    def stream(
        self, work: Callable[[Source, Job], Iterable[Result]], job: Job, row_bytes: int
    ) -> Generator[Result]:
        longest = max(each.longest_block for each in self._summaries.values())
        step = max(1, _PIECE_BYTES // (row_bytes * longest))
        with job.budget.reserve(MESSAGE_COPIES * step * longest * row_bytes, "workers' results"):
            for number, summary in self._summaries.items():
                for start in range(0, summary.blocks, step):
                    piece = slice(start, start + step)
                    yield from self._ask(partial(self._for_piece, work, number, piece), max, None)

    def close(self) -> None:
        self._stack.close()

    def _parts_by_address(self) -> dict[str, list[int]]:
        parts = defaultdict(list)
        for number, address in sorted(self._holders.items()):
            parts[address].append(number)
        return parts

    def _for_piece(self, work: Any, number: int, piece: slice) -> tuple[list[str], Any]:
        address = self._holders[number]
        place = self._parts_by_address()[address].index(number)
        return [address], partial(tasks.on_piece, work, place, piece)

    def _ask(
        self, request_for: Callable[[], tuple[list[str], Any]], combine: Any, finish: Any
    ) -> Any:
        """Run a reduction. `request_for` gives the workers and work, and is called after a loss."""
        features, layout, _ = self._as_stored if self.expander else (self.features, self.layout, 0)
        shared = SourceSettings(
            self.name,
            layout,
            features,
            self.first_index,
            self.weighted,
            self.encoding is not None,
            self.share,
            self.first_held_out,
            self.offset,
            self.expansion,
        )
        for _ in range(MOST_LOSSES):
            (addresses, work), parts = request_for(), self._parts_by_address()
            first_rows = [{k: self._first_row[k] for k in parts[each]} for each in addresses]
            request = tasks.Reduction(
                self.cluster.settings, shared, first_rows, work, combine, finish
            )
            try:
                total = self.cluster.call(tasks.reduce_with, request, addresses)
            except worker.LostError as error:
                cause = error.__cause__
                self._recover()
                continue
            self.bytes_from_disk += total.bytes_read
            for text in total.notes:
                self.cluster.note(text)
            return total.result
        raise InputError(KEEPS_LOSING.format(self.name)) from cause

    def _recover(self) -> None:
        found = self.cluster.parts_by_worker()
        lost = {k: at for k, at in self._holders.items() if k not in found.get(at, ())}
        for number, address in lost.items():
            self.cluster.note(f"Worker {address} is lost. Its part is being read again.")
            del self._holders[number]
        self.cluster.await_replacements()
        self._load(sorted(lost))
        self.cluster.reset()

    def _load(self, numbers: Iterable[int]) -> None:
        loads = Counter(dict.fromkeys(self.cluster.addresses(), 0))
        loads.update(address for address in self._holders.values() if address in loads)
        submissions = {}
        for number in numbers:
            loads[address := min(loads, key=loads.__getitem__)] += 1
            task = self._loader.submissions[number]
            submissions[number] = Submission(address, (number, *task.given), task.inputs)
        loader = self._loader
        load = partial(tasks.load_and_keep, self.cluster.key, loader.load, loader.within)
        with closing(self.cluster.run(load, list(submissions.values()))) as replies:
            for number, (address, summary) in zip(submissions, replies, strict=True):
                if self._summaries.get(number, summary) != summary:
                    raise InputError(
                        f"{self.name} changed during the fit: a part that had to be read again "
                        "came out otherwise. Write it to files that stay as they are."
                    )
                if summary:
                    self._summaries[number], self._holders[number] = summary, address

    def _common_layout(self, summaries: list[PartitionSummary]) -> Layout:
        dense = {each.layout.dense for each in summaries}
        if len(dense) > 1 or (True in dense and len({each.columns for each in summaries}) > 1):
            raise InputError(
                f"The partitions of {self.name} differ in width, or only some are sparse. "
                "Make them alike."
            )
        kinds = [each.layout.value_type for each in summaries if each.layout.value_type]
        return Layout(dense.pop(), np.result_type(*kinds) if kinds else None)

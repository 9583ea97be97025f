"""Rows that workers hold. Work goes to them, and a part that is lost is loaded again."""

import collections
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.labels import LabelCensus
from snugfit.data.rows import Layout
from snugfit.data.source import MESSAGE_COPIES, Block, Source
from snugfit.data.spread import visits
from snugfit.data.spread.cluster import Cluster, Order
from snugfit.data.spread.joined import Common, Part, Summary
from snugfit.errors import InputError, NoRowsError
from snugfit.memory.budget import ORDINARY_PROCESS
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result

_DASK_BYTES = 80 * MB  # of a worker, beyond an ordinary process
_PIECE_BYTES = 4 * MB
_MOST_LOSSES = 5  # in one pass
_PAUSE_SECONDS, _MOST_MISSES = 0.1, 7  # after which a worker that takes no task counts as lost


class Recipe(NamedTuple):
    """How the parts are made, any number of times."""

    load: Callable[..., Part]
    orders: list[Order]
    within: str = ""  # goes before a place in a part, with {} for the part's number


class _Holding(NamedTuple):
    address: str
    parts: tuple[int, ...]


class Spread(Source):
    """Each of its blocks stands for a whole part, and cannot be read."""

    def __init__(self, name: str, recipe: Recipe, cluster: Cluster, stack: ExitStack) -> None:
        """Closing it closes `stack`."""
        self.name, self._recipe, self.cluster = name, recipe, cluster
        self._summaries: dict[int, Summary] = {}
        self._holdings: list[_Holding] = []
        self._load(range(len(recipe.orders)))
        if not self._summaries:
            raise NoRowsError(f"{name} has no rows. Check that it was written to its end.")
        summaries = list(self._summaries.values())
        self.block_rows = np.array([each.rows for each in summaries])
        self.block_entries = np.array([each.entries for each in summaries])
        self._first_row = dict(zip(self._summaries, self.first_rows.tolist(), strict=True))
        self.columns = self.features = max(each.columns for each in summaries)
        self.layout = self._common_layout(summaries)
        self.weighted = any(each.weighted for each in summaries)
        zeros = [each.libsvm_has_index_0 for each in summaries]
        self.libsvm_has_index_0 = None if zeros[0] is None else any(zeros)
        self.labels = LabelCensus()
        for number, each in self._summaries.items():
            self.labels.merge(each.labels, recipe.within.format(number))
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
        raise TypeError("Rows stay on their workers. Use gather or stream.")

    def gather(self, work: Callable[[Source, Job], Result], job: Job) -> Iterator[Result]:
        return self._ask(work, set(self._summaries), None)

    def stream(
        self, work: Callable[[Source, Job], Iterable[Result]], job: Job, row_bytes: int
    ) -> Generator[Result]:
        longest = max(each.longest_block for each in self._summaries.values())
        step = max(1, _PIECE_BYTES // (row_bytes * longest))
        with job.budget.reserve(MESSAGE_COPIES * step * longest * row_bytes, "workers' results"):
            for number, summary in self._summaries.items():
                for start in range(0, summary.blocks, step):
                    piece = number, slice(start, start + step)
                    for results in self._ask(partial(visits.listed, work), {number}, piece):
                        yield from results

    def close(self) -> None:
        self._stack.close()

    def _ask(
        self, work: Callable[[Source, Job], Result], wanted: set[int], piece: Any
    ) -> Iterator[Result]:
        """Each wanted part is in exactly one of the results."""
        common = Common(
            self.name,
            self.layout,
            self.features,
            self.first_index,
            self.weighted,
            self.share,
            self.encoding is not None,
        )
        visit, losses, misses = partial(visits.visit, self.cluster.key, common, work), 0, 0
        while asked := [each for each in self._holdings if wanted.intersection(each.parts)]:
            orders = [
                Order(each.address, ({part: self._first_row[part] for part in each.parts}, piece))
                for each in asked
            ]
            missed = []
            with closing(self.cluster.run(visit, orders)) as replies:
                for holding, done in zip(asked, replies, strict=True):
                    if not done.found:
                        missed.append((holding, done.address))
                        continue
                    wanted.difference_update(holding.parts)
                    self.bytes_from_disk += done.result[1]
                    yield done.result[0]
                    del done
            is_lost = bool(missed) and self._recover(missed, misses)
            losses, misses = losses + is_lost, 0 if is_lost else misses + 1
            if losses > _MOST_LOSSES:
                raise InputError(
                    f"Workers were lost {losses} times in one pass over {self.name}. See their "
                    "logs. If they run out of memory, give them more, or less other work."
                )

    def _recover(self, missed: list[tuple[_Holding, str]], misses: int) -> bool:
        """Given where each one's task ran. Returns whether any was lost."""
        alive = self.cluster.addresses() if misses < _MOST_MISSES else []
        lost = [each for each, ran in missed if each.address == ran or each.address not in alive]
        if not lost:  # an idle worker took the task from a busy or paused one
            time.sleep(_PAUSE_SECONDS * 2**misses)
            return False
        for holding in lost:
            self.cluster.note(f"Worker {holding.address} is lost. Its part is being read again.")
            self._holdings.remove(holding)
        self.cluster.await_replacements()
        self._load(sorted(part for each in lost for part in each.parts))
        return True

    def _load(self, numbers: Iterable[int]) -> None:
        loads = collections.Counter(dict.fromkeys(self.cluster.addresses(), 0))
        loads.update(each.address for each in self._holdings if each.address in loads)
        orders, held = {}, collections.defaultdict(list)
        for number in numbers:
            loads[address := min(loads, key=loads.__getitem__)] += 1
            order = self._recipe.orders[number]
            orders[number] = Order(address, (number, *order.given), order.inputs)
        load = partial(
            visits.load_and_keep, self.cluster.key, self._recipe.load, self._recipe.within
        )
        with closing(self.cluster.run(load, list(orders.values()))) as replies:
            for number, (address, summary, _) in zip(orders, replies, strict=True):
                if self._summaries.get(number, summary) != summary:
                    raise InputError(
                        f"{self.name} changed during the fit: a part that had to be read again "
                        "came out otherwise. Write it to files that stay as they are."
                    )
                if summary:
                    self._summaries[number] = summary
                    held[address].append(number)
        self._holdings += [_Holding(address, tuple(parts)) for address, parts in held.items()]
        self._holdings.sort(key=lambda each: each.parts)

    def _common_layout(self, summaries: list[Summary]) -> Layout:
        dense = {each.layout.dense for each in summaries}
        if len(dense) > 1 or (True in dense and len({each.columns for each in summaries}) > 1):
            raise InputError(
                f"The partitions of {self.name} differ in width, or only some are sparse. "
                "Make them alike."
            )
        kinds = [each.layout.value_type for each in summaries if each.layout.value_type]
        return Layout(dense.pop(), np.result_type(*kinds) if kinds else None)

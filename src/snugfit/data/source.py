"""What the rest of snugfit asks of data: blocks of rows, in any order, from any thread."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.dataset import SplitSide
from snugfit.data.encoding.keys import scrambled
from snugfit.data.encoding.schema import Encoding
from snugfit.data.expansion.expander import LAYOUT, Expander
from snugfit.data.expansion.terms import Expansion
from snugfit.data.labels import LabelCounts
from snugfit.data.offsets import Offset
from snugfit.data.rows import Layout, Rows
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job
from snugfit.runtime.overrides import overrides
from snugfit.runtime.threads import Result

# Small blocks mix well when shuffled into windows; large ones are cheap to read.
BLOCK_ROWS = 1024
BLOCK_ENTRIES = 65_536
LOCATED_BYTES = 4 * 10**6  # that `locate` reads at a time, beside one more block
MAX_INDEX = 2**31 - 1
MESSAGE_COPIES = 6  # of what goes to or from a worker, if the scheduler is in this process too
MOST_LOSSES = 5  # of workers, in one pass
KEEPS_LOSING = (
    f"Workers were lost {MOST_LOSSES} times in one pass over {{}}. See their logs. If they run out "
    "of memory, give them more, or less other work. They must also be able to reach each other."
)


class Block(NamedTuple):
    """Consecutive rows with their labels. Arrays may be of any numeric type. Offsets start at 0."""

    rows: Rows
    labels: Array | None
    weights: Array | None = None  # None: all are 1
    split_keys: Array | None = None  # each row's time or group

    @property
    def size(self) -> int:
        return self.rows.offsets.size - 1


class Runs(NamedTuple):
    """The positions of some blocks within larger arrays, so that one call can copy them all."""

    arrays: tuple[Array | None, ...]  # a block's six. Dense rows need no offsets
    starts: Array  # in each array, of each block


class Source(ABC):
    """A data set as numbered blocks of rows, which any thread may read in any order.

    Arrays, stores and rows on Dask's workers are all sources, so solvers need know only this.
    """

    name: str  # for messages
    layout: Layout
    features: int
    block_rows: Array
    block_entries: Array  # an upper bound for each block
    labels: LabelCounts
    label_names: Array | None = None  # if blocks hold their labels as places in this list
    weighted = False  # whether blocks have weights
    first_index: int | None = None  # LIBSVM only: the index that stands for column 0
    encoding: Encoding | None = None  # if the rows came from a table
    float16 = False  # whether the values were rounded so
    skipped: Mapping[str, int] = MappingProxyType({})  # a table's rows left out, by reason
    warnings: Sequence[str] = ()  # from when the table was read
    share: SplitSide | None = None  # if only one side of a split is to be used
    split_by: str | None = None  # "time" or "group", if blocks have split keys
    first_held_out = 0.0  # the least split key that is, in a split by time or by group
    offset: Offset | None = None  # that windows take out of the rows
    expander: Expander | None = None  # that windows apply to the rows
    held_bytes = 0  # of the caller's arrays
    description_bytes = 0  # what reading or writing its encoding as JSON may take
    read_bytes = 0  # what one `read` may take while it runs
    disk_bytes = 0
    resident_bytes = 0  # what `keep_resident` could hold
    bytes_from_disk = 0  # so far
    worker_room: int | None = None  # if workers hold the rows: the least that one has for its work
    tensor: Any = None  # the rows as PyTorch's, if the caller has them on a GPU
    gpu: Any = None  # what a fit keeps of the rows on a GPU
    # For a shard that has peers, during `reduce`: replaces each one's vector by their sum.
    all_reduce: Callable[[Array], None] | None = None

    @property
    def rows(self) -> int:
        return int(self.block_rows.sum())

    @property
    def windows_are_weighted(self) -> bool:
        return bool(self.weighted or self.share or self.offset)

    @property
    def has_labels_as_cells(self) -> bool:
        """Whether its labels were read from a table, and are not the caller's own values."""
        return bool(self.encoding and self.encoding.target.field.name)

    @property
    def entries(self) -> int:
        return int(self.block_entries.sum())

    @functools.cached_property
    def kept(self) -> dict[str, Any]:
        """What is left with a worker's rows from pass to pass. Closing the rows closes it."""
        return {}

    @property
    def bytes_moved(self) -> dict[str, int]:
        return {"disk_to_memory": self.bytes_from_disk}

    @functools.cached_property
    def first_rows(self) -> Array:
        return self.block_rows.cumsum() - self.block_rows

    @functools.cached_property
    def used_rows(self) -> int:
        if not self.share:
            return self.rows
        starts = range(0, self.rows, BLOCK_ENTRIES)
        numbers = (np.arange(at, min(at + BLOCK_ENTRIES, self.rows)) for at in starts)
        count = sum(int(self.is_used(each).sum()) for each in numbers)
        if not count:
            raise InputError(f"{self.name} has too few rows to split. Hold out another share.")
        return count

    def is_used(self, split_keys: Array) -> Array:
        """Which of these rows are on the side of the split that is in use."""
        if not self.share:
            return np.ones(split_keys.size, bool)
        if self.split_by:
            return (split_keys >= self.first_held_out) == self.share.is_held_out
        draws = scrambled((split_keys + 1).astype(np.uint64))
        return (draws < int(self.share.held_out * 2**64)) == self.share.is_held_out

    @contextmanager
    def offset_left_in(self) -> Iterator[None]:
        """Windows that are filled in this block have the labels and the weights as given."""
        offset, self.offset = self.offset, None
        try:
            yield
        finally:
            self.offset = offset

    @property
    def expansion(self) -> Expansion | None:
        return self.expander.expansion if self.expander else None

    def expand(self, expansion: Expansion | None, job: Job | None = None) -> None:
        """From now on, windows have this expansion's features, and the sizes here are of those."""
        if expansion and job:
            job.budget.require(expansion.working_bytes, "curves and pairs", later=job.later_bytes)
        self.features, self.layout, self.block_entries = self._as_stored
        self.expander = Expander(expansion) if expansion else None
        if expansion:
            self.features, self.layout = expansion.starts[-1], LAYOUT
            self.block_entries = self.block_entries + expansion.row_entries * self.block_rows

    @functools.cached_property
    def _as_stored(self) -> tuple[int, Layout, Array]:
        return self.features, self.layout, self.block_entries

    def content_digest(self) -> str:
        """The same for the same rows, wherever they are kept."""
        digest = xxhash.xxh3_128()
        for number in range(self.block_rows.size):
            rows, labels, weights, _ = self.read(number)
            for part in (*rows, weights):
                digest.update(b"" if part is None else part.tobytes())
            digest.update(b"" if labels is None else repr(labels.tolist()).encode())
        return digest.hexdigest()

    @abstractmethod
    def read(self, block: int) -> Block:
        """The block, whose arrays must not be changed."""

    def locate(self, blocks: Array) -> Iterator[Runs]:
        """These blocks in order, as many at a time as can be.

        Python's work on each block by itself would keep other threads waiting for the GIL.
        """
        for number in blocks.tolist():
            rows, *others = self.read(number)
            yield Runs((*rows, *others), np.zeros((6, 1), np.int64))

    def reduce(
        self,
        work: Callable[["Source", Job], Result],
        combine: Callable[[Result, Result], Result],
        job: Job,
        finish: Callable[[Result, "Source"], Any] | None = None,
    ) -> Any:
        """Combine `work` of each shard of the rows, done where that shard is, perhaps twice.

        The total goes through `finish`, beside one of the shards.
        """
        total = work(self, job)
        return finish(total, self) if finish else total

    def stream(
        self, work: Callable[["Source", Job], Iterable[Result]], job: Job, row_bytes: int
    ) -> Generator[Result]:
        """What `work` yields, in the order of the rows. That is `row_bytes` for each."""
        yield from work(self, job)

    def view(self, first: int, last: int) -> Block | None:
        """These blocks and those between as one, if kernels can read its entries where they are."""
        return None

    def read_labels(self, block: int) -> tuple[Array | None, Array | None]:
        """The block's labels and weights."""
        return self.read(block)[1:3]

    def prefetch(self, blocks: Array) -> None:  # noqa: B027
        """Give notice that these blocks will be read soon."""

    def keep_resident(self, size: int) -> None:  # noqa: B027
        """Keep up to `size` bytes in memory once they have been read."""

    def close(self) -> None:  # noqa: B027
        pass


def block_starts(offsets: Array) -> list[int]:
    """Cut rows with these offsets into blocks of even size. Ends with the number of rows."""
    rows = offsets.size - 1
    # In these units a block's worth of rows or of entries is 1, whichever a row has more of.
    filled = np.maximum(np.diff(offsets) / BLOCK_ENTRIES, 1 / rows_per_block()).cumsum()
    if rows == 0:
        return [0]
    blocks = int(np.ceil(filled[-1]))
    cuts = np.searchsorted(filled, np.arange(1, blocks) * filled[-1] / blocks, "right")
    return sorted({0, *cuts.tolist(), rows})


def even_blocks(batches: Iterable[Block]) -> Iterator[Block]:
    """Cut sparse rows into full blocks, at places that do not depend on how they are batched."""
    rest: list[Block] = []
    for batch in batches:
        rows, start = joined_blocks([*rest, batch]), 0
        offsets = rows.rows.offsets
        while True:
            fitting = int(offsets.searchsorted(offsets[start] + BLOCK_ENTRIES, "right")) - 1
            if (end := max(start + 1, min(start + rows_per_block(), fitting))) >= rows.size:
                break
            yield slice_block(rows, start, end)
            start = end
        rest = [slice_block(rows, start, rows.size)]
    yield from rest


def joined_blocks(blocks: list[Block]) -> Block:
    """Concatenate blocks, which must all have the same arrays."""
    if not blocks[1:]:
        return blocks[0]
    lengths = np.concatenate([np.diff(each.rows.offsets.astype(np.int64)) for each in blocks])
    sections = zip(*((*each.rows[1:], *each[1:]) for each in blocks), strict=True)
    indices, values, *rest = (None if x[0] is None else np.concatenate(x) for x in sections)
    return Block(Rows(np.append(0, lengths.cumsum()), indices, values), *rest)


def slice_block(block: Block, start: int, end: int) -> Block:
    offsets, indices, values = block.rows
    entries = slice(int(offsets[start]), int(offsets[end]))
    rows = Rows(
        offsets[start : end + 1] - offsets[start],
        None if indices is None else indices[entries],
        None if values is None else values[entries],
    )
    return Block(rows, *(None if each is None else each[start:end] for each in block[1:]))


def rows_per_block() -> int:
    return overrides.block_rows or BLOCK_ROWS

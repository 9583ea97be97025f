"""What the rest of snugfit asks of data: blocks of rows, in any order, from any thread."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from snugfit.data.labels import LabelCensus
from snugfit.data.rows import Layout, Rows
from snugfit.memory.arrays import Array

# Small blocks mix well when dealt into windows; large ones are cheap to read.
BLOCK_ROWS = 1024
BLOCK_ENTRIES = 65_536
MAX_INDEX = 2**31 - 1


class Block(NamedTuple):
    """Consecutive rows. Its arrays may be of any numeric type, and its offsets start at 0."""

    rows: Rows
    labels: Array | None

    @property
    def size(self) -> int:
        return self.rows.offsets.size - 1


class Source(ABC):
    name: str  # for messages
    layout: Layout
    features: int
    block_rows: Array
    block_entries: Array  # an upper bound for each block
    labels: LabelCensus
    first_index: int | None = None  # LIBSVM only: the index that stands for column 0
    first_index_stated = False  # by the user, and not merely guessed
    held_bytes = 0  # of the caller's arrays
    read_bytes = 0  # what one `read` may take while it runs
    disk_bytes = 0  # what `keep_resident` could hold
    bytes_from_disk = 0  # so far

    @property
    def rows(self) -> int:
        return int(self.block_rows.sum())

    @property
    def entries(self) -> int:
        return int(self.block_entries.sum())

    @abstractmethod
    def read(self, block: int) -> Block:
        """The block, valid until this thread reads another."""

    def prefetch(self, blocks: Iterable[int]) -> None:  # noqa: B027
        """These blocks will be read soon."""

    def keep_resident(self, size: int) -> None:  # noqa: B027
        """Keep up to `size` bytes in memory once they have been read."""

    def close(self) -> None:  # noqa: B027
        pass


def block_starts(offsets: Array) -> list[int]:
    """Cut rows with these offsets into blocks of even size. Ends with the number of rows."""
    rows = offsets.size - 1
    # In these units a block's worth of rows or of entries is 1, whichever a row has more of.
    filled = np.maximum(np.diff(offsets) / BLOCK_ENTRIES, 1 / BLOCK_ROWS).cumsum()
    if rows == 0:
        return [0]
    blocks = int(np.ceil(filled[-1]))
    cuts = np.searchsorted(filled, np.arange(1, blocks) * filled[-1] / blocks, "right")
    return sorted({0, *cuts.tolist(), rows})


def slice_block(block: Block, start: int, end: int) -> Block:
    offsets, indices, values = block.rows
    entries = slice(int(offsets[start]), int(offsets[end]))
    rows = Rows(
        offsets[start : end + 1] - offsets[start],
        None if indices is None else indices[entries],
        None if values is None else values[entries],
    )
    return Block(rows, None if block.labels is None else block.labels[start:end])

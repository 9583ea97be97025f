"""What a reader of one file or frame provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.tables.spelling import Spelling
from snugfit.memory.budget import Budget
from snugfit.memory.limits import MB

Cells = Any  # a pyarrow.Array, of whatever type the file has
Slice = tuple[list[Cells], int]  # some rows of each column, and their size in bytes

# Batches are cut by the data alone, so that what is learned from them ignores the limit.
BATCH_CELLS = 400_000
BATCH_BYTES = 4 * 2**20
BATCH_WORK_BYTES = 44 * MB  # a batch, and all that is made from it on its way to a store
COLUMN_WORK_BYTES = 12_000  # on top of that, in buffers that are mostly empty
_FIRST_ROWS = 256


class RawBatch(NamedTuple):
    columns: list[Cells]
    size: int
    place: Callable[[int], str]  # of a row, for a message
    blank_rows: int = 0  # of bare separators, which were left out


class Piece(NamedTuple):
    """A batch that any thread can finish reading."""

    read: Callable[[], RawBatch]
    share_done: float  # of the part
    text_bytes: int = 0  # if it is cut from text, where one long row can make it any size


class Part(ABC):
    name: str
    columns: list[str]
    has_header = True
    batch_bytes = BATCH_BYTES
    spelling = Spelling()
    reader_bytes = 0  # held while it is read, beyond the batches

    @abstractmethod
    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        """These columns, which ascend."""

    def batch_rows(self, columns: int, bytes_per_row: float) -> int:
        return max(
            1, int(min(BATCH_CELLS / max(1, columns), self.batch_bytes / max(1, bytes_per_row)))
        )

    def slices(
        self, take: Callable[[int, int], Slice], total: int, rows: int = _FIRST_ROWS
    ) -> Iterator[tuple[int, list[Cells]]]:
        """Cut `total` rows into batches with `take(start, rows)`. Yields their rows and columns.

        Rows may get longer at any point, so batches grow by steps and one too large is taken again.
        """
        start = 0
        while start < total:
            rows = min(rows, total - start)
            columns, size = take(start, rows)
            fitting = self.batch_rows(len(columns), size / rows)
            if rows <= 1.25 * fitting:
                yield rows, columns
                start += rows
            rows = min(4 * rows, fitting)


def bytes_of(cells: Cells) -> int:
    """Of a slice alone. Arrow would count the whole of a dictionary, or of what views point to."""
    if pa.types.is_dictionary(cells.type):
        return len(cells) * (8 + cells.dictionary.nbytes // max(1, len(cells.dictionary)))
    if pa.types.is_string_view(cells.type):
        views = np.frombuffer(cells.buffers()[1], np.int32, 4 * len(cells), 16 * cells.offset)
        return 4 * len(cells) + int(views[::4].sum())  # each starts with its length
    return cells.nbytes


def numbered(name: str, first_row: int, columns: list[Cells], size: int) -> RawBatch:
    """A batch whose rows are known by their number, from 1."""
    return RawBatch(columns, size, lambda row: f"{name}, row {first_row + row + 1}")

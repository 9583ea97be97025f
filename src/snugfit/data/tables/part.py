"""What a reader of one file, frame or stream provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from snugfit.data.tables.batch import Batch, Places
from snugfit.data.tables.cells import Group, joined, places_by_type
from snugfit.data.tables.spelling import Spelling
from snugfit.memory.budget import Budget
from snugfit.memory.limits import MB

Slice = TypeVar("Slice")

BATCH_CELLS = 250_000
BATCH_BYTES = 2 * 2**20
BATCH_WORK_BYTES = 36 * MB  # a batch, and all that is made from it on its way to a store
_FIRST_ROWS = 256


class Piece(NamedTuple):
    """A batch that any thread can finish reading."""

    read: Callable[[], Batch]
    share_done: float  # of the part
    size: int  # in bytes. One long row can make it any size


class Part(ABC):
    name: str
    columns: list[str]
    has_header = True
    batch_bytes = BATCH_BYTES
    spelling = Spelling()
    separator: str | None = None  # if it is text

    @abstractmethod
    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        """These columns, which ascend."""

    def reader_bytes(self, columns: list[int]) -> int:
        """What it holds while these columns are read, beyond the batches."""
        return 0

    def batch_rows(self, columns: int, bytes_per_row: float) -> int:
        return max(
            1, int(min(BATCH_CELLS / max(1, columns), self.batch_bytes / max(1, bytes_per_row)))
        )

    def slices(
        self,
        take: Callable[[int, int], tuple[Slice, int]],
        total: int,
        columns: int,
        rows: int = _FIRST_ROWS,
    ) -> Iterator[tuple[Slice, int, int]]:
        """Cut `total` rows into batches. `take(start, rows)` gives some rows and their bytes.

        Yields each with its rows and bytes. Rows may get longer at any point, so batches grow by
        steps and one too large is taken again.
        """
        start, rows = 0, min(rows, self.batch_rows(columns, 1))
        while start < total:
            rows = min(rows, total - start)
            taken, size = take(start, rows)
            fitting = self.batch_rows(columns, size / rows)
            if rows <= 1.25 * fitting:
                yield taken, rows, size
                start += rows
            if not rows <= 1.25 * fitting <= 1.5 * rows:
                rows = min(8 * rows, fitting)

    def arrow_pieces(self, batch: Any, first_row: int, share_done: float) -> Iterator[Piece]:
        """Of a pyarrow.RecordBatch of any size, all of whose columns are wanted."""
        by_type, width = places_by_type(batch.schema.types), batch.num_columns
        ragged = [
            k for each in by_type if _is_ragged(batch.schema.field(each[0]).type) for k in each
        ]

        def take(start: int, rows: int) -> tuple[Any, int]:
            some = batch.slice(start, rows)
            return some, 8 * rows * (width - len(ragged)) + sum(bytes_of(some[k]) for k in ragged)

        def read(some: Any, first: int) -> Batch:
            return numbered(grouped(some.columns, by_type), self.name, first, len(some))

        size = batch.get_total_buffer_size()
        fitting = self.batch_rows(width, size / max(1, len(batch)))
        even = -(-len(batch) // max(1, round(len(batch) / fitting)))
        is_small = len(batch) <= 1.25 * fitting
        whole = [(batch, len(batch), size)][: len(batch)]
        for some, rows, size in whole if is_small else self.slices(take, len(batch), width, even):
            yield Piece(partial(read, some, first_row), share_done, size)
            first_row += rows


def _is_ragged(kind: Any) -> bool:
    return not pa.types.is_primitive(kind)


def bytes_of(cells: Any) -> int:
    """Of a slice alone. Arrow would count the whole of a dictionary, or of what views point to."""
    if pa.types.is_dictionary(cells.type):
        return len(cells) * max(8, cells.dictionary.nbytes // max(1, len(cells.dictionary)))
    if pa.types.is_string_view(cells.type):
        views = np.frombuffer(cells.buffers()[1], np.int32, 4 * len(cells), 16 * cells.offset)
        return 4 * len(cells) + int(views[::4].sum())  # each starts with its length
    return cells.nbytes


def grouped(columns: list[Any], by_type: list[list[int]]) -> list[Group]:
    return [(places, joined([columns[k] for k in places])) for places in by_type]


def numbered(groups: list[Group], name: str, first_row: int, rows: int) -> Batch:
    """A batch whose rows are known by their number, from 1."""
    places = Places(f"{name}, row", np.arange(first_row + 1, first_row + rows + 1))
    return Batch.of(groups, places, is_typed=True)

"""`TableReader`, the base class of the readers of files, frames and streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from snugfit.data.tables.batch import Batch, RowLocations
from snugfit.data.tables.cell_format import CellFormat
from snugfit.data.tables.cells import Group, joined, places_by_type
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job

Slice = TypeVar("Slice")

BATCH_CELLS = 250_000
BATCH_BYTES = 2 * 2**20
BATCH_WORK_BYTES = 36 * MB  # a batch, and all that is made from it on its way to a store
_FIRST_ROWS = 256
_SHORT_ENTRY_BYTES = 16  # of a dictionary: to count them would cost more than to hash them
_OFFSET_BYTES = {
    pa.string().id: 4,
    pa.binary().id: 4,
    pa.large_string().id: 8,
    pa.large_binary().id: 8,
    pa.string_view().id: 16,
}


class LazyBatch(NamedTuple):
    """A batch that is yet to be decoded, which any thread can do by calling `read`."""

    read: Callable[[], Batch]
    share_done: float  # of the reader's rows
    size: int  # in bytes. One long row can make it any size
    growth: int = 1  # that the size allows for, as in `BatchPipeline`


class TableReader(ABC):
    """Reads one file, frame or stream as batches of bounded size.

    A file's reader is made from an `InputFile`, and is listed in `FORMATS` in `data/formats.py`. It
    sets `name` and `columns`, and implements `lazy_batches`, most easily by passing Arrow record
    batches to `split_arrow_batch`.
    """

    name: str
    columns: list[str]
    takes_options = False  # whether it is made from the `Dataset` and `HeaderHints` too
    has_header = True
    batch_bytes = BATCH_BYTES
    cell_format = CellFormat()
    separator: str | None = None  # if it is text
    undeclared: frozenset[str] = frozenset()  # columns that may come as dictionaries, but are none

    @abstractmethod
    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        """Yield all the rows of the columns at these positions, which ascend."""

    def reader_bytes(self, columns: list[int]) -> int:
        """The memory that the reader holds while it reads these columns, beyond the batches."""
        return 0

    def batch_rows(self, columns: int, bytes_per_row: float) -> int:
        fitting = min(BATCH_CELLS / max(1, columns), self.batch_bytes / max(1, bytes_per_row))
        return max(1, int(fitting))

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

    def split_arrow_batch(
        self, batch: Any, first_row: int, share_done: float
    ) -> Iterator[LazyBatch]:
        """Cut a pyarrow.RecordBatch of any size, with just the wanted columns, into batches.

        `first_row` counts the rows before it, and `share_done` is the progress to show, 0 to 1.
        """
        by_type, width = places_by_type(batch.schema.types), batch.num_columns
        ragged = [
            k for each in by_type if _is_ragged(batch.schema.field(each[0]).type) for k in each
        ]

        def take(start: int, rows: int) -> tuple[Any, int]:
            some = batch.slice(start, rows)
            return some, 8 * rows * (width - len(ragged)) + sum(bytes_of(some[k]) for k in ragged)

        def read(some: Any, first: int) -> Batch:
            return numbered(grouped(some.columns, by_type), self.name, first, len(some))

        # The first guess cuts it evenly.
        fitting = self.batch_rows(width, batch.get_total_buffer_size() / max(1, len(batch)))
        count = max(1, round(len(batch) / fitting))
        for some, rows, size in self.slices(take, len(batch), width, -(-len(batch) // count)):
            yield LazyBatch(partial(read, some, first_row), share_done, size)
            first_row += rows


def without_saved_index(names: Iterable[object]) -> list[str]:
    """The names, with "" for an index that pandas has saved, so that it is left out."""
    return ["" if name.startswith("__index_level_") else name.strip() for name in map(str, names)]


def _is_ragged(kind: Any) -> bool:
    return not pa.types.is_primitive(kind)


def bytes_of(cells: Any) -> int:
    """The decoded size of a slice. Arrow would count a dictionary, or what views point to."""
    if pa.types.is_dictionary(cells.type):
        codes = cells.indices.drop_null() if cells.null_count else cells.indices
        return 4 * len(cells) + _length(cells.dictionary, codes.to_numpy())
    if pa.types.is_string_view(cells.type):
        return 4 * len(cells) + _length(cells, slice(None))
    return cells.nbytes


def _length(cells: Any, which: Any) -> int:
    """The bytes of some cells together, or a little more."""
    kind, count, first = cells.type, len(cells), cells.offset
    if not count or not (width := _OFFSET_BYTES.get(kind.id)):
        return 8 * np.size(which)
    if pa.types.is_string_view(kind):  # each view starts with its length
        lengths = np.frombuffer(cells.buffers()[1], np.int32, 4 * count, 16 * first)[::4]
        return int(lengths[which].sum())
    offsets = np.frombuffer(cells.buffers()[1], f"i{width}", count + 1, width * first)
    if count <= which.size and (longest := int(np.diff(offsets).max())) <= _SHORT_ENTRY_BYTES:
        return longest * which.size
    which = which.astype(np.intp)
    return int((offsets[1:].take(which) - offsets.take(which)).sum())


def grouped(columns: list[Any], by_type: list[list[int]]) -> list[Group]:
    return [(places, joined([columns[k] for k in places])) for places in by_type]


def numbered(groups: list[Group], name: str, first_row: int, rows: int) -> Batch:
    """A batch whose rows are known by their number, from 1."""
    places = RowLocations(f"{name}, row", np.arange(first_row + 1, first_row + rows + 1))
    return Batch.of(groups, places, is_typed=True)

"""Parquet and Arrow files, in batches that are small however large the file's own groups are."""

import functools
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from snugfit.data.inputs import InputFile
from snugfit.data.tables.part import Part, Piece, Slice, bytes_of, numbered
from snugfit.errors import InputError
from snugfit.memory.budget import Budget
from snugfit.memory.mapped import TOUCH_BYTES

_ROWS_PER_READ = 512
_READ_BUFFER_BYTES = 2**16
# An open Parquet column holds a dictionary and a page, both packed and unpacked. Writers keep
# each near 1MB, except those that leave a whole column chunk in one page.
_OPEN_COLUMN_BYTES = 4 * 2**20
_WRITERS_OF_LARGE_PAGES = ("DuckDB", "fastparquet")
_UNPACKED_PER_PACKED_BYTE = 4
_LZ4_AND_ZSTD_FRAMES = (b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd")


@contextmanager
def _reading(file: InputFile, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{file} cannot be read as {kind}: {error} Check that it is whole."
        ) from None


def _without_saved_index(schema: pa.Schema) -> list[str]:
    """pandas saves an unnamed index as a column. With no name it is left out, as in a CSV file."""
    return ["" if name.startswith("__index_level_") else name.strip() for name in schema.names]


def _open_bytes(chunk: Any, large_pages: bool) -> int:
    whole = 3 * chunk.total_uncompressed_size + _READ_BUFFER_BYTES // 2
    if large_pages:
        return whole
    if chunk.has_dictionary_page and chunk.total_uncompressed_size < 2 * chunk.num_values:
        # Codes of under two bytes: a small dictionary, and pages that are packed already.
        packed = chunk.data_page_offset - chunk.dictionary_page_offset
        return min(whole, _OPEN_COLUMN_BYTES, _OPEN_COLUMN_BYTES // 2 + 12 * packed)
    return min(whole, _OPEN_COLUMN_BYTES)


class ParquetPart(Part):
    def __init__(self, file: InputFile) -> None:
        self.name, self._file = file.name, file
        with self._open() as parquet:
            self._names = parquet.schema_arrow.names
            self.columns = _without_saved_index(parquet.schema_arrow)
            metadata = parquet.metadata
        large_pages = (metadata.created_by or "").startswith(_WRITERS_OF_LARGE_PAGES)
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            held = sum(_open_bytes(chunk, large_pages) for chunk in chunks)
            self.reader_bytes = max(self.reader_bytes, held)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # Without a buffer, or with pre_buffer, PyArrow reads whole column chunks at once.
        options = {"buffer_size": _READ_BUFFER_BYTES, "pre_buffer": False}
        with (
            _reading(self._file, "Parquet"),
            pa.parquet.ParquetFile(self._file.path, **options) as parquet,
        ):
            yield parquet

    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        names = [self._names[column] for column in columns]
        with self._open() as parquet:
            done = 0
            for batch in self._gathered(parquet, names):
                take = functools.partial(_views, batch, names, None)
                for size, cells in self.slices(take, len(batch), len(batch)):
                    ready = functools.partial(numbered, self.name, done, cells, size)
                    done += size
                    yield Piece(ready, done / parquet.metadata.num_rows)

    def _gathered(self, parquet: Any, names: list[str]) -> Iterator[Any]:
        """Nothing tells how long rows are before they are read, so few are read at a time."""
        gathered, rows, size = [], 0, 0
        for group in range(parquet.num_row_groups):
            about = parquet.metadata.row_group(group)
            step = self.batch_rows(len(names), about.total_byte_size / max(1, about.num_rows))
            for batch in parquet.iter_batches(
                min(step, _ROWS_PER_READ), [group], names, use_threads=False
            ):
                gathered.append(batch)
                rows, size = rows + len(batch), size + batch.get_total_buffer_size()
                if rows + len(batch) > self.batch_rows(len(names), size / max(1, rows)):
                    whole, gathered, rows, size = pa.concat_batches(gathered), [], 0, 0
                    yield whole
        if gathered:
            yield pa.concat_batches(gathered)


class ArrowPart(Part):
    """The IPC file (Feather) or stream format. It is mapped, and each slice is copied out."""

    def __init__(self, file: InputFile) -> None:
        self.name, self._file = file.name, file
        self.reader_bytes = 6 * TOUCH_BYTES
        mapping = self._map()
        with _reading(file, "Arrow"):
            reader = self._open(mapping)
            self.columns = _without_saved_index(reader.schema)
            # A compressed batch is unpacked whole, and PyArrow tells neither that nor its size.
            if any(mapping.find(magic, 0, TOUCH_BYTES) >= 0 for magic in _LZ4_AND_ZSTD_FRAMES):
                first = next(self._batches(self._open(mapping, [0])), ())
                cells = len(first) * len(self.columns)
                packed = len(mapping) // max(1, getattr(reader, "num_record_batches", 1))
                self.reader_bytes += packed + max(_UNPACKED_PER_PACKED_BYTE * packed, 16 * cells)

    def _map(self) -> mmap.mmap:
        with self._file.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _open(self, mapping: mmap.mmap, columns: list[int] | None = None) -> Any:
        opener = pa.ipc.open_file if mapping[:6] == b"ARROW1" else pa.ipc.open_stream
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
        return opener(pa.py_buffer(mapping), options=options)

    @staticmethod
    def _batches(reader: Any) -> Iterator[Any]:
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            return map(reader.get_batch, range(reader.num_record_batches))
        return iter(reader)

    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        mapping, done, number = self._map(), 0, 0
        with _reading(self._file, "Arrow"):
            reader = self._open(mapping)  # asked for some columns only, it would copy them whole
            for batch in self._batches(reader):
                number += 1
                share = number / getattr(reader, "num_record_batches", float("inf"))
                for size, views in self.slices(
                    functools.partial(_views, batch, columns, mapping), len(batch)
                ):
                    copies = []
                    for cells in views:
                        cells.validate(full=True)  # kernels will follow its offsets
                        copies.append(_copied(cells))
                        mapping.madvise(mmap.MADV_DONTNEED)
                    yield Piece(functools.partial(numbered, self.name, done, copies, size), share)
                    done += size
                batch, cells, views = None, None, []  # before the next is unpacked


def _views(
    batch: Any, columns: list[Any], mapping: mmap.mmap | None, start: int, rows: int
) -> Slice:
    views, size = [batch.column(column).slice(start, rows) for column in columns], 0
    for view in views:
        size += bytes_of(view)
        if mapping:
            mapping.madvise(mmap.MADV_DONTNEED)
    return views, size


def _copied(cells: Any) -> Any:
    if pa.types.is_string_view(cells.type):  # a copy of views would still point into the file
        return cells.cast(pa.string())
    return pa.concat_arrays([cells])

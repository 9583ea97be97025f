"""Arrow's own files, in batches that are small however large the file's own are."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.ipc

from snugfit.data.inputs import InputFile
from snugfit.data.tables.cells import joined
from snugfit.data.tables.reader import LazyBatch, TableReader, bytes_of, without_saved_index
from snugfit.errors import InputError
from snugfit.memory.mapped import TOUCH_BYTES
from snugfit.runtime.job import Job

_UNPACKED_PER_PACKED_BYTE = 4
_LZ4_AND_ZSTD_FRAMES = (b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd")


@contextmanager
def reading(file: InputFile, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{file} cannot be read as {kind}: {error} Check that it is whole."
        ) from None


class ArrowReader(TableReader):
    """The IPC file (Feather) or stream format. It is mapped, and each slice is copied out."""

    def __init__(self, file: InputFile) -> None:
        self.name, self._file = file.name, file
        self._held = 6 * TOUCH_BYTES
        mapping = self._map()
        with reading(file, "Arrow"):
            reader = self._open(mapping)
            self.columns = without_saved_index(reader.schema.names)
            # A compressed batch is unpacked whole, and PyArrow tells neither that nor its size.
            if any(mapping.find(magic, 0, TOUCH_BYTES) >= 0 for magic in _LZ4_AND_ZSTD_FRAMES):
                first = next(self._batches(self._open(mapping, [0])), ())
                cells = len(first) * len(self.columns)
                packed = len(mapping) // max(1, getattr(reader, "num_record_batches", 1))
                self._held += packed + max(_UNPACKED_PER_PACKED_BYTE * packed, 16 * cells)

    def reader_bytes(self, columns: list[int]) -> int:
        return self._held

    def _map(self) -> mmap.mmap:
        with self._file.open() as file:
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

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        mapping, done, number = self._map(), 0, 0
        with reading(self._file, "Arrow"):
            reader = self._open(mapping)  # asked for some columns only, it would copy them whole
            for batch in self._batches(reader):
                number += 1
                share = number / getattr(reader, "num_record_batches", float("inf"))
                take = partial(_views, batch.select(columns), mapping)
                for views, rows, _ in self.slices(take, len(batch), len(columns)):
                    copies = []
                    for cells in views.columns:
                        cells.validate(full=True)  # kernels will follow its offsets
                        copies.append(joined([cells]))
                        mapping.madvise(mmap.MADV_DONTNEED)
                    copy = pa.record_batch(copies, views.schema.names) if copies else views
                    yield from self.split_arrow_batch(copy, done, share)
                    done += rows
                batch = cells = views = take = None  # type: ignore[assignment]  # room for the next


def _views(batch: Any, mapping: mmap.mmap, start: int, rows: int) -> tuple[Any, int]:
    views, size = batch.slice(start, rows), 0
    for view in views.columns:
        size += bytes_of(view)
        mapping.madvise(mmap.MADV_DONTNEED)
    return views, size

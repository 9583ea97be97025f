"""Arrow's own files, in batches that are small however large the file's own are."""

import io
import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.ipc

from snugfit.data.inputs import InputFile
from snugfit.data.tables.cells import joined
from snugfit.data.tables.reader import LazyBatch, TableReader, bytes_of, without_saved_index
from snugfit.errors import InputError
from snugfit.memory.limits import format_size
from snugfit.memory.mapped import TOUCH_BYTES
from snugfit.memory.system import CAN_DROP_PAGES, drop_mapping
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


class _CheckedFile(io.FileIO):
    """Refuses the job, and does not pass its limit, if a read is far larger than was `reserved`."""

    def __init__(self, file: InputFile, reserved: int, job: Job) -> None:
        super().__init__(file.path)
        self._name, self._reserved, self._job = file.name, reserved, job

    def read(self, size: int | None = -1) -> bytes:
        if size and size > self._reserved:
            purpose = f"a record batch of {format_size(size)} in {self._name}"
            self._job.budget.require(size, purpose, later=self._job.later_bytes, wait=False)
        return super().read(size)


class ArrowReader(TableReader):
    """The IPC file (Feather) or stream format. It is mapped, and each slice is copied out.

    Where mapped pages cannot be dropped, each of the file's record batches is read whole instead.
    """

    def __init__(self, file: InputFile) -> None:
        self.name, self._file = file.name, file
        self._held, self._batch_bytes = 6 * TOUCH_BYTES, 0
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
                self._batch_bytes = packed
            elif not CAN_DROP_PAGES and (first := next(self._batches(reader), None)) is not None:
                self._batch_bytes = first.get_total_buffer_size()
                self._held += 2 * self._batch_bytes  # malloc may keep the last one's memory

    def reader_bytes(self, columns: list[int]) -> int:
        return self._held

    def _map(self) -> mmap.mmap:
        with self._file.open() as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _open(self, source: mmap.mmap | io.FileIO, columns: list[int] | None = None) -> Any:
        opener = pa.ipc.open_file if self._file.head(6) == b"ARROW1" else pa.ipc.open_stream
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
        return opener(
            pa.py_buffer(source) if isinstance(source, mmap.mmap) else source, options=options
        )

    @staticmethod
    def _batches(reader: Any) -> Iterator[Any]:
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            return map(reader.get_batch, range(reader.num_record_batches))
        return iter(reader)

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        done, number = 0, 0
        with reading(self._file, "Arrow"), ExitStack() as stack:
            if CAN_DROP_PAGES:
                reader = self._open(mapping := self._map())  # asked for columns, it would copy them
                release: Callable[[], None] = partial(drop_mapping, mapping)
            else:
                file = _CheckedFile(self._file, self._batch_bytes + TOUCH_BYTES, job)
                reader, release = self._open(stack.enter_context(file)), lambda: None
            for batch in self._batches(reader):
                number += 1
                share = number / getattr(reader, "num_record_batches", float("inf"))
                take = partial(_views, batch.select(columns), release)
                for views, rows, _ in self.slices(take, len(batch), len(columns)):
                    copies = []
                    for cells in views.columns:
                        cells.validate(full=True)  # kernels will follow its offsets
                        copies.append(joined([cells]))
                        release()
                    copy = pa.record_batch(copies, views.schema.names) if copies else views
                    yield from self.split_arrow_batch(copy, done, share)
                    done += rows
                batch = cells = views = take = None  # type: ignore[assignment]  # room for the next


def _views(batch: Any, release: Callable[[], None], start: int, rows: int) -> tuple[Any, int]:
    views, size = batch.slice(start, rows), 0
    for view in views.columns:
        size += bytes_of(view)
        release()
    return views, size

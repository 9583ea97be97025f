"""Parquet files, in batches that are small however large the file's row groups are."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from snugfit.data.inputs import InputFile
from snugfit.data.tables.arrow_files import reading
from snugfit.data.tables.parquet_pages import Pages, extent, pages_of
from snugfit.data.tables.reader import BATCH_WORK_BYTES, LazyBatch, TableReader, without_saved_index
from snugfit.memory.limits import format_size
from snugfit.runtime.job import Job
from snugfit.runtime.threads import read_ahead

_READ_BUFFER_BYTES = 2**16
# An open Parquet column holds a dictionary and a page, both packed and unpacked. Writers keep
# each near 1MB, except those that leave a whole column chunk in one page.
_OPEN_COLUMN_BYTES = 4 * 2**20
_WRITERS_OF_LARGE_PAGES = ("DuckDB", "fastparquet")
_COPIES_OF_A_PAGE = 3
_DICTIONARY_GROWTH = 12  # from its compressed size to what an open column holds for it
_LONG_ENTRY_BYTES = 100
# So many are decoded at once, as each column's dictionary must first return to the CPU's cache.
_BATCHES_AT_ONCE = 4


class ParquetReader(TableReader):
    """Reads one Parquet file, a row group at a time and in batches of bounded size."""

    def __init__(self, file: InputFile) -> None:
        self.name, self._file = file.name, file
        with reading(file, "Parquet"), self._file.open() as opened:
            parquet = pa.parquet.ParquetFile(opened)
            self._names = parquet.schema_arrow.names
            self.columns = without_saved_index(self._names)
            typed = zip(self.columns, parquet.schema_arrow.types, strict=True)
            self.undeclared = frozenset(x for x, kind in typed if not pa.types.is_dictionary(kind))
            self._column_bytes = _most_held(parquet.metadata, self._names)

    def reader_bytes(self, columns: list[int]) -> int:
        # One group is being decoded, one is being yielded, and some of a third is still in use.
        decoded = 3 * _BATCHES_AT_ONCE * self.batch_bytes
        return int(self._column_bytes[columns].sum()) + decoded

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        names, done = [self._names[column] for column in columns], 0
        with reading(self._file, "Parquet"):
            with self._file.open() as opened:
                metadata = pa.parquet.read_metadata(opened)
            leaves = np.flatnonzero(np.isin(_owners(metadata, self._names), columns)).tolist()
            for group in range(metadata.num_row_groups):
                if not (about := metadata.row_group(group)).num_rows:
                    continue
                chunks = list(map(about.column, leaves))
                with self._file.local_copy(map(extent, chunks)) as path, path.open("rb") as file:
                    pages = _pages_by_name(file, chunks, names)
                    self._require_room(pages, self.reader_bytes(columns), job)
                    decoded = self._batches(str(path), metadata, group, names, pages)
                    with closing(read_ahead(decoded, job.threads)) as batches:
                        for batch in batches:
                            share = (done + len(batch)) / metadata.num_rows
                            yield from self.split_arrow_batch(batch, done, share)
                            done += len(batch)

    def _require_room(self, pages: dict[str, Pages], reserved: int, job: Job) -> None:
        largest = [each.largest for each in pages.values()]
        if (excess := _COPIES_OF_A_PAGE * sum(largest) - reserved) > 0:
            purpose = f"a page of {format_size(max(largest))} in {self.name}"
            later = (job.threads + 1) * BATCH_WORK_BYTES  # which the threads would take first
            job.budget.require(excess, purpose, later=later, wait=False)

    def _batches(
        self, path: str, metadata: Any, group: int, names: list[str], pages: dict[str, Pages]
    ) -> Generator[Any]:
        total, most = metadata.row_group(group).num_rows, self.batch_rows(len(names), 1)
        coded = [name for name, each in pages.items() if _stays_coded(each, most)]
        ends = {name: np.append(0, each.rows.cumsum()) for name, each in pages.items()}
        rows = np.unique(np.concatenate([[0, total], *ends.values()]))
        sizes = 8.0 * (len(names) - len(pages)) * rows  # the bytes of the rows up to those
        for name, each in pages.items():
            cell_bytes = 4 if _stays_coded(each, most) else 4 + each.longest_entry
            decoded = np.where(each.is_coded, each.rows * cell_bytes, each.sizes)
            sizes += np.interp(rows, ends[name], np.append(0, decoded.cumsum()))
        # Without a buffer, or with pre_buffer, PyArrow reads whole column chunks at once.
        with pa.parquet.ParquetFile(
            path,
            metadata=metadata,
            read_dictionary=coded,
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
        ) as parquet:

            def fitting(start: int) -> int:
                size = np.interp(start, rows, sizes) + _BATCHES_AT_ONCE * self.batch_bytes
                return min(
                    _BATCHES_AT_ONCE * most, max(1, int(np.interp(size, sizes, rows)) - start)
                )

            done = 0
            for batch in parquet.iter_batches(fitting(0), [group], names, use_threads=False):
                yield batch.select(names)  # a name with a dot also brings fields of a struct
                parquet.reader.set_batch_size(fitting(done := done + len(batch)))


def _stays_coded(pages: Pages, batch_rows: int) -> bool:
    """Whether to keep the dictionary, which is copied into each batch: if few or long entries."""
    pays = 2 * pages.entries < batch_rows or pages.longest_entry > _LONG_ENTRY_BYTES
    return pays and bool(pages.is_coded.all())


def _pages_by_name(file: BinaryIO, chunks: list[Any], names: list[str]) -> dict[str, Pages]:
    """The pages of each column whose cells vary in length."""
    flat = set(names)
    return {
        chunk.path_in_schema: pages_of(file, chunk)
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and chunk.path_in_schema in flat
    }


def _owners(metadata: Any, names: list[str]) -> list[int]:
    """For each column chunk of a row group, the column that it is part of."""
    places, owners = {name: place for place, name in enumerate(names)}, []
    for leaf in range(metadata.num_columns):
        path = metadata.schema.column(leaf).path
        while path and path not in places:
            path = path.rpartition(".")[0]
        owners.append(places.get(path, 0))
    return owners


def _most_held(metadata: Any, names: list[str]) -> Any:
    """For each column, what it may hold while it is open."""
    large_pages = (metadata.created_by or "").startswith(_WRITERS_OF_LARGE_PAGES)
    owners, most = _owners(metadata, names), np.zeros(len(names))
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        held = [_open_bytes(group.column(leaf), large_pages) for leaf in range(len(owners))]
        most = np.maximum(most, np.bincount(owners, held, len(names)))
    return most


def _open_bytes(chunk: Any, large_pages: bool) -> int:
    whole = _COPIES_OF_A_PAGE * chunk.total_uncompressed_size + _READ_BUFFER_BYTES // 2
    if large_pages:
        return whole
    if chunk.has_dictionary_page and chunk.total_uncompressed_size < 2 * chunk.num_values:
        # Codes of under two bytes: a small dictionary, and pages that are packed already.
        packed = chunk.data_page_offset - chunk.dictionary_page_offset
        return min(whole, _OPEN_COLUMN_BYTES, _OPEN_COLUMN_BYTES // 2 + _DICTIONARY_GROWTH * packed)
    return min(whole, _OPEN_COLUMN_BYTES)

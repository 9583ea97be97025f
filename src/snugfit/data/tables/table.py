"""Several files, or a frame, as one table whose columns are known by name."""

import copy
import dataclasses
import pkgutil
import re
import urllib.parse
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.dataset import Dataset, files_of, is_dask, is_frame, start_reading
from snugfit.data.encoding.schema import SavedDialect
from snugfit.data.formats import format_of
from snugfit.data.inputs import InputFile, describe
from snugfit.data.names import Header, quoted
from snugfit.data.tables.arrow_runtime import plain_allocator
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cell_format import CellFormat
from snugfit.data.tables.frames import DaskFrameReader, FrameReader
from snugfit.data.tables.header import HeaderHints
from snugfit.data.tables.reader import LazyBatch, TableReader
from snugfit.data.tables.streams import StreamReader
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class _TableFile(NamedTuple):
    """One of a table's files: its reader, and the columns that its partition folders add."""

    reader: TableReader
    header: Header  # the reader's own columns, then its partitions'
    partitions: list[str | None]

    def locate(self, names: list[str]) -> tuple[list[int], Array]:
        """The file's columns among `names`, and each name's place in those and the partitions."""
        positions = np.array([self.header.find(name) or 0 for name in names], int)
        own = np.unique(positions[positions < len(self.reader.columns)])
        every = np.append(own, range(len(self.reader.columns), len(self.header.names)))
        return own.tolist(), every.searchsorted(positions)

    def batch(self, lazy: LazyBatch, places: Array) -> Batch:
        batch = lazy.read()
        groups, slots = batch.groups, batch.slots
        if count := len(self.partitions):
            cells = pa.array(self.partitions, pa.string()).take(np.arange(count).repeat(batch.size))
            slots = np.vstack([slots, [(len(groups), place) for place in range(count)]])
            groups = [*groups, cells]
        batch = dataclasses.replace(batch, cell_format=self.reader.cell_format)
        return dataclasses.replace(batch, groups=groups, slots=slots[places])


class Table:
    """Several files, a frame or a stream, read as one table whose columns match by name."""

    def __init__(
        self, data: Dataset, hints: HeaderHints, trained: CellFormat | None = None
    ) -> None:
        """`trained` is how a model's own data was spelled, for files that do not show theirs."""
        trained = trained or CellFormat()
        files = files_of(data)
        with plain_allocator():
            readers = [_open(file, data, hints) for file in files] or [_reader_for(data)]
        self.name = describe(files) if files else readers[0].name
        partitions = [_partitions(file) for file in files] or [{}]
        self._files = [_table_file(*pair) for pair in zip(readers, partitions, strict=True)]
        # A folder such as run=3 above all the files tells none of them apart.
        same = {k for k, x in partitions[0].items() if all(p.get(k) == x for p in partitions)}
        self._constant_partitions = same - set(readers[0].columns)
        orders = (data.day_first, *(x.cell_format.day_first for x in readers), trained.day_first)
        self.day_first = next((order for order in orders if order is not None), None)
        for reader in readers:
            own = reader.cell_format
            settled = own.day_first is not None and data.day_first is None
            is_as_saved = reader.separator and reader.separator == hints.dialect.separator
            reader.cell_format = own._replace(
                decimal=data.decimal or own.decimal or (trained.decimal if is_as_saved else None),
                ambiguous_points=own.ambiguous_points or trained.decimal == ",",
                day_first=own.day_first if settled else self.day_first,
            )
        self.decimal = "," if any(x.cell_format.decimal == "," for x in readers) else data.decimal
        separator = next((reader.separator for reader in readers if reader.separator), None)
        self.dialect = SavedDialect(separator, data.encoding, data.quotes)

    @property
    def has_header(self) -> bool:
        return self._files[0].reader.has_header

    @property
    def width(self) -> int:
        return len(self._files[0].reader.columns)

    @property
    def columns(self) -> list[str]:
        """The first file's column names. A saved index has no name, and is left out."""
        names = self._files[0].header.names
        return [name for name in names if name and name not in self._constant_partitions]

    @property
    def undeclared(self) -> frozenset[str]:
        """The columns whose dictionaries are only a way to read them, and declare no categories."""
        return frozenset().union(*(file.reader.undeclared for file in self._files))

    def resolve(self, given: str, option: str) -> list[str]:
        """The columns meant by a name, a position, a range such as 1-13, or a list of those."""
        header = self._files[0].header
        if (position := header.find(given.strip())) is not None:
            return [header.names[position]]
        if "," in given:
            return [name for each in given.split(",") for name in self.resolve(each, option)]
        if span := re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", given):
            first, last = int(span[1]), int(span[2] or span[1])
            if first <= last < len(header.names) and self.has_header:
                return header.names[first : last + 1]
            if first < last and not self.has_header:  # numbered as in training, target and all
                return [
                    name for at in range(first, last + 1) for name in self.resolve(str(at), option)
                ]
        hint = "" if self.has_header else " (it has no header, so they go by position)"
        raise header.absent(given, f"which {option} names{hint}")

    def only_later(self, name: str) -> bool:
        """Whether some file has this column, though the first does not."""
        first, *later = (file.header.find(name) is not None for file in self._files)
        return not first and any(later)

    def has(self, name: str) -> bool:
        return all(file.header.find(name) is not None for file in self._files)

    def require(self, names: list[str], why_needed: str) -> None:
        for _, header, _ in self._files:
            header.require(names, why_needed)

    def refuse_others(self, known: list[str]) -> None:
        """Refuse a column that only a later file has, which would otherwise be lost silently."""
        known_names = Header(list({*known, *self._constant_partitions}), self.name)
        for reader, header, _ in self._files[1:]:
            for name in filter(None, header.names):
                if known_names.find(name) is None:
                    raise InputError(
                        f"{reader.name} has the column {quoted(name)}, which "
                        f"{self._files[0].reader.name} lacks. Pass --ignore {quoted(name)}."
                    )

    def number_columns(self, width: int, target: str | None) -> None:
        """Check that files without a header have `width` columns, or all but the target."""
        for place, (reader, _, partitions) in enumerate(self._files):
            if reader.has_header or len(reader.columns) == width:
                continue
            if target is None or len(reader.columns) != width - 1:
                raise InputError(
                    f"{reader.name} has no header and {len(reader.columns)} columns, where {width} "
                    "are expected. Without names, columns can only match by position."
                )
            partition_names = self._files[place].header.names[len(reader.columns) :]
            reader.columns = [name for name in map(str, range(width)) if name != target]
            self._files[place] = _TableFile(
                reader, Header(reader.columns + partition_names, reader.name), partitions
            )

    def of_files(self, places: list[int]) -> "Table":
        """A table of some of its files, which are read just as they are among all."""
        table = copy.copy(self)
        table._files = [self._files[place] for place in places]
        return table

    @property
    def cell_format(self) -> CellFormat:
        """The format of numbers and dates in the first file, or in the frame."""
        return self._files[0].reader.cell_format

    def take_date_order(self, day_first: bool | None) -> None:
        """Read dates in this order, unless an option, a text file or a model has given one."""
        if self.day_first is None:
            self.day_first = day_first
            for reader, _, _ in self._files:
                reader.cell_format = reader.cell_format._replace(day_first=day_first)

    def dated(self, batch: Batch) -> Batch:
        """A batch with the table's order of dates, if it was read before that was known."""
        if batch.cell_format.day_first is None:
            batch.cell_format = batch.cell_format._replace(day_first=self.day_first)
        return batch

    def as_partition(self, name: str, cell_format: CellFormat) -> "Table":
        """Give this frame the name and the format of the Dask frame that it is a partition of."""
        reader = self._files[0].reader
        self.name, reader.name, reader.cell_format = name, name, cell_format
        return self

    def reader_bytes(self, names: list[str]) -> int:
        """What reading these columns holds, beyond the batches."""
        return max(each.reader.reader_bytes(each.locate(names)[0]) for each in self._files)

    def lazy_batches(self, names: list[str], job: Job) -> Generator[LazyBatch]:
        """Yield all the rows, in batches that have the named columns in that order."""
        for number, file in enumerate(self._files):
            own, places = file.locate(names)
            for lazy in file.reader.lazy_batches(own, job):
                share = (number + lazy.share_done) / len(self._files)
                yield LazyBatch(partial(file.batch, lazy, places), share, lazy.size)


def _reader_for(data: Dataset) -> TableReader:
    if is_frame(data.source):
        return (DaskFrameReader if is_dask(data.source) else FrameReader)(data.source)
    start_reading(data)
    return StreamReader(data.source)


def _open(file: InputFile, data: Dataset, hints: HeaderHints) -> TableReader:
    reader = pkgutil.resolve_name(format_of(file).reader)
    return reader(file, data, hints) if reader.takes_options else reader(file)


def _partitions(file: InputFile) -> dict[str, str | None]:
    """The columns that folders such as year=2024 stand for."""
    folders = (folder.partition("=") for folder in file.folder.parts if "=" in folder[1:])
    return {
        key: None if value == _NULL_PARTITION else urllib.parse.unquote(value)
        for key, _, value in folders
    }


def _table_file(reader: TableReader, partitions: dict[str, str | None]) -> _TableFile:
    own = Header(reader.columns, reader.name)
    extra = {key: value for key, value in partitions.items() if own.find(key) is None}
    return _TableFile(reader, Header([*reader.columns, *extra], reader.name), list(extra.values()))

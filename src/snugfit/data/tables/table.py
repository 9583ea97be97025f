"""Several files, or a frame, as one table whose columns are known by name."""

import copy
import dataclasses
import re
import urllib.parse
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.dataset import Dataset, files_of, is_dask, is_frame, start_reading
from snugfit.data.encoding.schema import SavedDialect
from snugfit.data.formats import Format, format_of
from snugfit.data.inputs import InputFile, describe
from snugfit.data.names import Header, quoted
from snugfit.data.tables.arrow_files import ArrowPart
from snugfit.data.tables.arrow_runtime import plain_allocator
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.delimited import DelimitedPart
from snugfit.data.tables.frames import DaskFramePart, FramePart
from snugfit.data.tables.header import Expected
from snugfit.data.tables.parquet import ParquetPart
from snugfit.data.tables.part import Part, Piece
from snugfit.data.tables.spelling import Spelling
from snugfit.data.tables.streams import StreamPart
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class _Member(NamedTuple):
    part: Part
    header: Header  # the part's own columns, then its partitions'
    partitions: list[str | None]

    def locate(self, names: list[str]) -> tuple[list[int], Array]:
        """The part's columns among `names`, and each name's place in those and the partitions."""
        positions = np.array([self.header.find(name) or 0 for name in names], int)
        own = np.unique(positions[positions < len(self.part.columns)])
        every = np.append(own, range(len(self.part.columns), len(self.header.names)))
        return own.tolist(), every.searchsorted(positions)

    def batch(self, piece: Piece, places: Array) -> Batch:
        batch = piece.read()
        groups, slots = batch.groups, batch.slots
        if count := len(self.partitions):
            cells = pa.array(self.partitions, pa.string()).take(np.arange(count).repeat(batch.size))
            slots = np.vstack([slots, [(len(groups), place) for place in range(count)]])
            groups = [*groups, cells]
        spelling = self.part.spelling
        return dataclasses.replace(batch, groups=groups, slots=slots[places], spelling=spelling)


class Table:
    def __init__(self, data: Dataset, expected: Expected, trained: Spelling | None = None) -> None:
        """`trained` is how a model's own data was spelled, for files that do not show theirs."""
        trained = trained or Spelling()
        files = files_of(data)
        with plain_allocator():
            parts = [_open(file, data, expected) for file in files] or [_part_for(data)]
        self.name = describe(files) if files else parts[0].name
        partitions = [_partitions(file) for file in files] or [{}]
        self._members = [_member(*pair) for pair in zip(parts, partitions, strict=True)]
        # A folder such as run=3 above all the files tells none of them apart.
        same = {
            key
            for key, value in partitions[0].items()
            if all(p.get(key) == value for p in partitions)
        }
        self._idle_partitions = same - set(parts[0].columns)
        orders = (data.day_first, *(part.spelling.day_first for part in parts), trained.day_first)
        self.day_first = next((order for order in orders if order is not None), None)
        for part in parts:
            own = part.spelling
            settled = own.day_first is not None and data.day_first is None
            is_as_saved = part.separator and part.separator == expected.dialect.separator
            part.spelling = own._replace(
                decimal=data.decimal or own.decimal or (trained.decimal if is_as_saved else None),
                doubt_points=own.doubt_points or trained.decimal == ",",
                day_first=own.day_first if settled else self.day_first,
            )
        self.decimal = "," if any(x.spelling.decimal == "," for x in parts) else data.decimal
        separator = next((part.separator for part in parts if part.separator), None)
        self.dialect = SavedDialect(separator, data.encoding, data.quotes)

    @property
    def has_header(self) -> bool:
        return self._members[0].part.has_header

    @property
    def width(self) -> int:
        return len(self._members[0].part.columns)

    @property
    def columns(self) -> list[str]:
        """The first file's. A column without a name is a saved index, and is left out."""
        names = self._members[0].header.names
        return [name for name in names if name and name not in self._idle_partitions]

    @property
    def undeclared(self) -> frozenset[str]:
        """The columns whose dictionaries are only a way to read them, and declare no categories."""
        return frozenset().union(*(member.part.undeclared for member in self._members))

    def resolve(self, given: str, option: str) -> list[str]:
        """The columns meant by a name, a position, a range such as 1-13, or a list of those."""
        header = self._members[0].header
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
        first, *later = (member.header.find(name) is not None for member in self._members)
        return not first and any(later)

    def has(self, name: str) -> bool:
        return all(member.header.find(name) is not None for member in self._members)

    def require(self, names: list[str], why_needed: str) -> None:
        for _, header, _ in self._members:
            header.require(names, why_needed)

    def refuse_others(self, known: list[str]) -> None:
        """A column that only a later file has would otherwise be lost without a word."""
        known_names = Header(list({*known, *self._idle_partitions}), self.name)
        for part, header, _ in self._members[1:]:
            for name in filter(None, header.names):
                if known_names.find(name) is None:
                    raise InputError(
                        f"{part.name} has the column {quoted(name)}, which "
                        f"{self._members[0].part.name} lacks. Pass --ignore {quoted(name)}."
                    )

    def number_columns(self, width: int, target: str | None) -> None:
        """Check that files without a header have `width` columns, or all but the target."""
        for place, (part, _, partitions) in enumerate(self._members):
            if part.has_header or len(part.columns) == width:
                continue
            if target is None or len(part.columns) != width - 1:
                raise InputError(
                    f"{part.name} has no header and {len(part.columns)} columns, where {width} are "
                    "expected. Without names, columns can only match by position."
                )
            partition_names = self._members[place].header.names[len(part.columns) :]
            part.columns = [name for name in map(str, range(width)) if name != target]
            self._members[place] = _Member(
                part, Header(part.columns + partition_names, part.name), partitions
            )

    def of_files(self, places: list[int]) -> "Table":
        """Some of its files, read as they are among all."""
        table = copy.copy(self)
        table._members = [self._members[place] for place in places]
        return table

    @property
    def spelling(self) -> Spelling:
        """Of the first file, or of the frame."""
        return self._members[0].part.spelling

    def as_part_of(self, name: str, spelling: Spelling) -> "Table":
        """A frame that is a partition of another is read as that one is."""
        part = self._members[0].part
        self.name, part.name, part.spelling = name, name, spelling
        return self

    def reader_bytes(self, names: list[str]) -> int:
        """What reading these columns holds, beyond the batches."""
        return max(each.part.reader_bytes(each.locate(names)[0]) for each in self._members)

    def pieces(self, names: list[str], job: Job) -> Generator[Piece]:
        """Their batches have the named columns, in that order."""
        for number, member in enumerate(self._members):
            own, places = member.locate(names)
            for piece in member.part.pieces(own, job):
                share = (number + piece.share_done) / len(self._members)
                yield Piece(partial(member.batch, piece, places), share, piece.size)


def _part_for(data: Dataset) -> Part:
    if is_frame(data.source):
        return (DaskFramePart if is_dask(data.source) else FramePart)(data.source)
    start_reading(data)
    return StreamPart(data.source)


def _open(file: InputFile, data: Dataset, expected: Expected) -> Part:
    found = format_of(file)
    if found is Format.TEXT:
        return DelimitedPart(file, data, expected)
    return ParquetPart(file) if found is Format.PARQUET else ArrowPart(file)


def _partitions(file: InputFile) -> dict[str, str | None]:
    """The columns that folders such as year=2024 stand for."""
    folders = (folder.partition("=") for folder in file.folder.parts if "=" in folder[1:])
    return {
        key: None if value == _NULL_PARTITION else urllib.parse.unquote(value)
        for key, _, value in folders
    }


def _member(part: Part, partitions: dict[str, str | None]) -> _Member:
    own = Header(part.columns, part.name)
    extra = {key: value for key, value in partitions.items() if own.find(key) is None}
    return _Member(part, Header([*part.columns, *extra], part.name), list(extra.values()))

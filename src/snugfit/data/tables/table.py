"""Several files, or a frame, as one table whose columns are known by name."""

import copy
import itertools
import re
import urllib.parse
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.chunks import MAX_LINE_BYTES
from snugfit.data.dataset import Dataset, files_of, is_dask, is_frame
from snugfit.data.formats import Format, format_of
from snugfit.data.inputs import InputFile, describe
from snugfit.data.names import Header, quoted
from snugfit.data.tables.arrow_runtime import plain_allocator
from snugfit.data.tables.columnar import ArrowPart, ParquetPart
from snugfit.data.tables.delimited import DelimitedPart
from snugfit.data.tables.dialect import Expected
from snugfit.data.tables.frames import DaskFramePart, FramePart
from snugfit.data.tables.part import (
    BATCH_BYTES,
    BATCH_WORK_BYTES,
    COLUMN_WORK_BYTES,
    Cells,
    Part,
    Piece,
)
from snugfit.data.tables.spelling import Spelling
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.budget import Budget
from snugfit.memory.limits import format_size
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result, in_flight, ordered_map, threads_within

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WORDS_BATCH_BYTES = BATCH_BYTES // 4
# A refusal advises for the worst that may follow: the longest row allowed, read as words, beside
# what is left of the last.
_LONGEST_ROW_WORK = BATCH_WORK_BYTES * (MAX_LINE_BYTES // _WORDS_BATCH_BYTES) * 3 // 2


@dataclass
class Batch:
    cells: dict[str, Cells]
    size: int
    place: Callable[[int], str]
    spelling: Spelling
    blank_rows: int = 0

    def only(self, keep: Array) -> "Batch":
        rows = np.flatnonzero(keep)
        cells = {name: column.take(rows) for name, column in self.cells.items()}
        return Batch(cells, rows.size, lambda row: self.place(int(rows[row])), self.spelling)


class _Member(NamedTuple):
    part: Part
    header: Header  # the part's own columns, then its partitions'
    partitions: list[str | None]

    def own(self, positions: dict[str, int]) -> list[int]:
        return sorted({at for at in positions.values() if at < len(self.part.columns)})

    def batch(self, piece: Piece, positions: dict[str, int]) -> Batch:
        raw = piece.read()
        by_position = dict(zip(self.own(positions), raw.columns, strict=True))
        for at, value in enumerate(self.partitions, len(self.part.columns)):
            by_position[at] = pa.repeat(pa.scalar(value, pa.string()), raw.size)
        cells = {name: by_position[at] for name, at in positions.items()}
        return Batch(cells, raw.size, raw.place, self.part.spelling, raw.blank_rows)


class Table:
    def __init__(self, data: Dataset, expected: Expected, trained: Spelling | None = None) -> None:
        """`trained` is how a model's own data was spelled, for files that do not show theirs."""
        trained = trained or Spelling()
        self.blank_rows = 0  # met so far by `map`
        files = files_of(data)
        with plain_allocator():
            parts = (
                [(DaskFramePart if is_dask(data.source) else FramePart)(data.source)]
                if is_frame(data.source)
                else [_open(file, data, expected) for file in files]
            )
        self.name = describe(files) if files else parts[0].name
        self._batch_bytes = BATCH_WORK_BYTES + COLUMN_WORK_BYTES * len(parts[0].columns)
        self._usual_bytes = BATCH_BYTES  # of text, for which `BATCH_WORK_BYTES` is enough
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
            part.spelling = own._replace(
                decimal=data.decimal or own.decimal,
                doubt_points=own.doubt_points or trained.decimal == ",",
                day_first=own.day_first if settled else self.day_first,
            )
        self.decimal = "," if any(part.spelling.decimal == "," for part in parts) else None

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
    def least_bytes(self) -> int:
        """The memory that reading takes on one thread: a batch, and what is left of the last."""
        return self._batch_bytes * 3 // 2 + max(
            member.part.reader_bytes for member in self._members
        )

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
            taken = {header.find(name) for name in names if header.has_exactly(name)}
            for name in names:
                position = header.find(name)
                if position is None or (position in taken and not header.has_exactly(name)):
                    raise header.absent(name, why_needed)
                taken.add(position)

    def refuse_others(self, known: list[str]) -> None:
        """A column that only a later file has would otherwise be lost without a word."""
        known_names = Header([*known, *self._idle_partitions], self.name)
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

    def expect_words(self) -> None:
        """Cut smaller batches: text grows far more than other cells when it is encoded."""
        self._usual_bytes = _WORDS_BATCH_BYTES
        for member in self._members:
            member.part.batch_bytes = min(member.part.batch_bytes, _WORDS_BATCH_BYTES)

    def read(self, names: list[str], budget: Budget) -> Iterator[Batch]:
        """The named columns on this thread alone. The caller has reserved `least_bytes`."""
        for finish, piece in self._batches(names, budget):
            self._require_room(piece, self.least_bytes, budget)
            yield finish()
            budget.confirm(f"reading {self.name}", later=BATCH_WORK_BYTES)

    def map(
        self,
        work: Callable[[Batch], Result | None],
        names: list[str],
        job: Job,
        most_threads: int = 0,
    ) -> Generator[Result]:
        """Yield `work` of each batch of the named columns, in order. None is left out."""
        most_threads = most_threads or job.threads

        def cost(threads: int) -> int:
            # A finished batch that waits its turn holds about half of what it took.
            return self.least_bytes + self._batch_bytes * (threads + in_flight(threads) - 2) // 2

        def run(item: tuple[Callable[[], Batch], Piece]) -> tuple[Result | None, int, float]:
            self._require_room(item[1], room, job.budget)
            batch = item[0]()
            return work(batch) if batch.size else None, batch.blank_rows, item[1].share_done

        def run_all(threads: int) -> Generator[tuple[Result | None, int, float]]:
            """A batch with a long row runs alone, and has the room of all the threads."""
            batches = self._batches(names, job.budget)
            for is_long, items in itertools.groupby(batches, lambda item: self._is_long(item[1])):
                yield from ordered_map(run, items, 1 if is_long else threads)

        with (
            plain_allocator(),
            job.budget.reserve(
                cost(1), f"reading {self.name}", most=cost(most_threads), later=self._batch_bytes
            ) as room,
            closing(run_all(threads_within(room, cost, most_threads))) as done,
        ):
            for result, blank_rows, share in done:
                self.blank_rows += blank_rows
                if result is not None:
                    yield result
                job.budget.confirm(f"reading {self.name}", later=BATCH_WORK_BYTES)
                job.advance(share)

    def _is_long(self, piece: Piece) -> bool:
        return piece.text_bytes > 2 * self._usual_bytes

    def _require_room(self, piece: Piece, reserved: int, budget: Budget) -> None:
        if self._is_long(piece):
            size = BATCH_WORK_BYTES * piece.text_bytes // self._usual_bytes
            purpose = f"a row of about {format_size(piece.text_bytes)} in {self.name}"
            budget.require(size - reserved, purpose, later=_LONGEST_ROW_WORK - size, wait=False)

    def _batches(
        self, names: list[str], budget: Budget
    ) -> Iterator[tuple[Callable[[], Batch], Piece]]:
        for number, member in enumerate(self._members):
            positions = {name: member.header.find(name) or 0 for name in names}
            for piece in member.part.pieces(member.own(positions), budget):
                share = (number + piece.share_done) / len(self._members)
                yield partial(member.batch, piece, positions), piece._replace(share_done=share)


def _open(file: InputFile, data: Dataset, expected: Expected) -> Part:
    found = format_of(file)
    if found is Format.TEXT:
        return DelimitedPart(file, data, expected)
    return ParquetPart(file) if found is Format.PARQUET else ArrowPart(file)


def _partitions(file: InputFile) -> dict[str, str | None]:
    """The columns that folders such as year=2024 stand for."""
    folders = (folder.partition("=") for folder in file.path.parent.parts if "=" in folder[1:])
    return {
        key: None if value == _NULL_PARTITION else urllib.parse.unquote(value)
        for key, _, value in folders
    }


def _member(part: Part, partitions: dict[str, str | None]) -> _Member:
    own = Header(part.columns, part.name)
    extra = {key: value for key, value in partitions.items() if own.find(key) is None}
    return _Member(part, Header([*part.columns, *extra], part.name), list(extra.values()))

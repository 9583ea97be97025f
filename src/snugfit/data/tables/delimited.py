"""CSV, TSV and other delimited text, cut into chunks of whole rows that any thread can split."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

from snugfit.data import chunks, skipped
from snugfit.data.dataset import Dataset
from snugfit.data.inputs import InputFile
from snugfit.data.names import folded, quoted
from snugfit.data.tables.batch import Batch, RowLocations
from snugfit.data.tables.cells import Texts
from snugfit.data.tables.dialect import find_dialect, infer_cell_format
from snugfit.data.tables.header import HeaderHints
from snugfit.data.tables.number_formats import quantity
from snugfit.data.tables.reader import BATCH_CELLS, LazyBatch, TableReader
from snugfit.data.tables.row_scanner import (
    CsvSyntax,
    RowScan,
    ScanFault,
    last_row_end,
    lines_in,
    split_rows,
)
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_HEAD_BYTES = 2**20
_LINE_BREAK = re.compile(rb"\r\n|\r|\n")
_TOTAL = re.compile(
    r"((grand|sub)[ _-]?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean)\s*:?", re.IGNORECASE
)
_OPEN_QUOTE = (
    "Close it, or pass --no-quotes if quotes in this file are ordinary characters, "
    "or --quotes if a cell really holds lines that look like rows."
)


class DelimitedReader(TableReader):
    """Reads one delimited text file, in the dialect that its first lines show."""

    takes_options = True

    def __init__(self, file: InputFile, options: Dataset, hints: HeaderHints) -> None:
        self.name, self._file, self._labelled = file.name, file, hints.labelled
        self._encoding = file.encoding or options.encoding
        self._second_encoding = hints.dialect.encoding
        head, more = self._head()
        # New data may be UTF-8 though the model's was not, so the model's encoding comes second.
        if "\n".encode(self._second_encoding) != b"\n":  # such text cannot be cut as it is
            if self._encoding == "utf-8" and b"\0" in head:
                self._encoding = self._second_encoding
                head, more = self._head()
            self._second_encoding = "utf-8"
        head = self._as_utf_8(head[: chunks.after_last_line(head) or None] if more else head)
        dialect = find_dialect(head, not more, file.name, options, hints)
        if not dialect.separator.isascii() or dialect.separator in '"\r\n':
            raise InputError(
                f"{file} has the separator {quoted(dialect.separator)}, which snugfit cannot read. "
                "Save it with another, such as a comma."
            )
        self.separator, self.has_header = dialect.separator, dialect.names is not None
        self.columns = dialect.names or list(map(str, range(dialect.width)))
        self._lines_before_data, self._title_rows = dialect.lines_before_data, dialect.title_rows
        self._syntax = CsvSyntax(
            ord(dialect.separator),
            dialect.quotes is not False,
            dialect.padded_quotes,
            dialect.aligned,
            0 if dialect.quotes or dialect.width == 1 else dialect.width,
        )
        if any("\N{REPLACEMENT CHARACTER}" in name for name in self.columns):
            raise _not_utf_8(f"{file}, line {dialect.lines_before_data}")
        self._header = b""
        # A row of data may well equal a header of one word, or of numbers.
        if dialect.names and dialect.width > 1 and not all(map(quantity, dialect.names)):
            self._header = head.splitlines()[dialect.lines_before_data - 1]
        firsts = (next(filter(str.strip, row)) for row in dialect.sample[:-1])
        self._totals_as_data = {folded(cell) for cell in firsts if _TOTAL.fullmatch(cell.strip())}
        self.cell_format = infer_cell_format(dialect.sample, dialect.separator)
        cell_bytes = -(-len(head) // (dialect.width * max(1, lines_in(head))))
        self.batch_bytes = min(self.batch_bytes, BATCH_CELLS * cell_bytes)

    def _head(self) -> tuple[bytes, bool]:
        """The first bytes, and whether there are more."""
        with closing(chunks.read_pieces(self._file, _HEAD_BYTES, self._encoding)) as pieces:
            head, *more = [piece for piece, _ in itertools.islice(pieces, 2)] or [b""]
        return head, bool(more)

    def reader_bytes(self, columns: list[int]) -> int:
        return chunks.decompression_bytes(self._file)

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        slots = np.full(len(self.columns), len(columns), np.uint32)  # the others share a spare row
        slots[columns] = range(len(columns))
        size, line, to_skip = max(1, self._file.size), 1, self._lines_before_data
        title_rows = self._title_rows
        pieces = chunks.read_pieces(self._file, self.batch_bytes, self._encoding)
        for text, position in chunks.whole_rows(pieces, self._find_cut):
            if text is None:
                raise InputError(
                    f"{self.name}, line {line}: the row is longer than the limit of "
                    f"{chunks.MAX_LINE_BYTES // 2**20}MiB. A quote may be left open. {_OPEN_QUOTE}"
                )
            if to_skip and (breaks := list(itertools.islice(_LINE_BREAK.finditer(text), to_skip))):
                text = text[breaks[-1].end() :]
                line, to_skip = line + len(breaks), to_skip - len(breaks)
            parts = self._of_few_cells(text)
            for number, (some, lines) in enumerate(parts, 1):
                is_last = position >= size and number == len(parts)
                where = range(line, line + lines)
                read = partial(self._split, some, where, slots, len(columns), title_rows, is_last)
                yield LazyBatch(read, position / size, len(some))
                line, title_rows = line + lines, 0

    def _of_few_cells(self, text: bytes) -> list[tuple[bytes, int]]:
        """The text and its number of lines, in parts if its cells have turned out to be short."""
        lines = lines_in(text)
        cells = min(len(text), lines * len(self.columns))
        if cells > 1.5 * BATCH_CELLS and (cut := self._find_cut(text[: len(text) // 2])):
            return self._of_few_cells(text[:cut]) + self._of_few_cells(text[cut:])
        return [(text, lines)]

    def _find_cut(self, text: bytes) -> int:
        if self._syntax.quotes and b'"' in text:
            end, stray_quote = last_row_end(text, self._syntax)
            if not stray_quote:  # a stray one goes on to be reported with its line
                return end
        return chunks.after_last_line(text)

    def _as_utf_8(self, text: bytes) -> bytes:
        """Recode text from the model's encoding if it is not UTF-8, and if that can read it."""
        for encoding in () if text.isascii() else ("utf-8", self._second_encoding):
            try:
                return text.decode(encoding).encode()
            except UnicodeError:
                continue
        return text

    def _split(
        self, text: bytes, lines: range, slots: Array, wanted: int, title_rows: int, is_last: bool
    ) -> Batch:
        if not text.isascii():
            if self._second_encoding != "utf-8":
                text = self._as_utf_8(text)
                text += b"\n" * (not text.endswith((b"\n", b"\r")))  # the kernel relies on it
                lines = range(lines.start, lines.start + lines_in(text))
            try:
                text.decode()
            except UnicodeDecodeError as error:
                line = lines.start + lines_in(text[: error.start])
                raise _not_utf_8(f"{self.name}, line {line}") from None
        data = np.frombuffer(text, np.uint8)
        has_quotes = self._syntax.quotes and b'"' in text
        most = min(len(lines), len(text) // slots.size + 1)
        starts, ends = np.empty((2, wanted + 1, most), np.uint32)
        out = starts, ends, np.empty(most, np.int64), data[: len(text) * has_quotes].copy()
        found = split_rows(data, self._syntax, np.frombuffer(self._header, np.uint8), slots, out)
        if found.fault:
            raise self._refusal(found, lines.start)
        place = RowLocations(f"{self.name}, line", lines.start + out[2][: found.rows])
        if is_last and found.rows and self._labelled:
            self._refuse_totals(text[found.last_start :], place(-1))
        spans = (each[:wanted, : found.rows].ravel() for each in (starts, ends))
        cells = Texts(out[3] if has_quotes else data, *spans)
        batch = Batch.of([(list(range(wanted)), cells)], place, is_typed=False)
        counts = title_rows, found.blank_rows, found.headers
        reasons = skipped.TITLE, skipped.BLANK, skipped.HEADER
        batch.skipped = +Counter(dict(zip(reasons, counts, strict=True)))
        return batch

    def _refusal(self, found: RowScan, first_line: int) -> InputError:
        place = f"{self.name}, line {first_line + found.fault_line}"
        if found.fault == ScanFault.OPEN_QUOTE:
            return InputError(f"{place}: a quote is left open. {_OPEN_QUOTE}")
        advice = f"Fix or remove the row, quote cells with {self.separator!r}, or pass --separator"
        if self._syntax.aligned:
            advice = "In columns that are aligned with spaces, write NA for an empty cell"
        return InputError(
            f"{place}: the row has {found.fault_cells} cell{'s' * (found.fault_cells != 1)}, and "
            f"the table has {len(self.columns)} columns. {advice}."
        )

    def _refuse_totals(self, last_row: bytes, place: str) -> None:
        separator = chr(self._syntax.separator)
        blank = separator + ' \t\r\n"'
        word = last_row.decode().lstrip(blank).partition(separator)[0].strip(blank)
        if _TOTAL.fullmatch(word) and folded(word) not in self._totals_as_data:
            raise InputError(
                f"{place}: the last row starts with {quoted(word)}, so it looks like a summary of "
                "the others. Remove it or, if it is data, move it to the top."
            )


def _not_utf_8(place: str) -> InputError:
    return InputError(
        f"{place}: the text is not UTF-8. Pass its encoding, such as --encoding cp1252. "
        + chunks.NOT_TEXT
    )

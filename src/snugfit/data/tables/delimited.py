"""CSV and its kin. Chunks of whole rows go to PyArrow's parser, on any thread.

PyArrow's own streaming reader reads far ahead and cannot tell a row's line, so it is not used.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.csv

from snugfit.data import chunks
from snugfit.data.dataset import Dataset
from snugfit.data.inputs import InputFile
from snugfit.data.names import quoted
from snugfit.data.tables.dialect import Expected, find_dialect, spelling_of
from snugfit.data.tables.part import BATCH_CELLS, Part, Piece, RawBatch
from snugfit.data.tables.row_scanner import Syntax, last_row_end, row_table
from snugfit.data.tables.strays import Strays
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.budget import Budget

_HEAD_BYTES = 2**20
_LINE_BREAK = re.compile(rb"\r\n|\r|\n")
_OPEN_QUOTE = (
    "Close it, or pass --no-quotes if quotes in this file are ordinary characters, "
    "or --quotes if a cell really holds lines that look like rows."
)


class DelimitedPart(Part):
    def __init__(self, file: InputFile, options: Dataset, expected: Expected) -> None:
        self.name = file.name
        self._file, self._encoding = file, options.encoding
        with closing(chunks.read_pieces(file, _HEAD_BYTES, options.encoding)) as pieces:
            head, *more = [piece for piece, _ in itertools.islice(pieces, 2)] or [b""]
        dialect = find_dialect(head, not more, file.name, options, expected)
        self._lines_before_data = dialect.lines_before_data
        self._syntax = Syntax(
            ord(dialect.separator),
            options.quotes is not False,
            dialect.padded_quotes,
            0 if options.quotes or dialect.width == 1 else dialect.width,
        )
        self._strays, self._labelled = Strays(head, dialect, self._syntax), expected.labelled
        self.has_header = dialect.names is not None
        self.columns = dialect.names or list(map(str, range(dialect.width)))
        if any("\N{REPLACEMENT CHARACTER}" in name for name in self.columns):
            raise _not_utf_8(f"{file}, line {dialect.lines_before_data}")
        cells = [cell for row in dialect.sample for cell in row]
        self.spelling = spelling_of(cells, dialect.separator)
        self.reader_bytes = chunks.decompression_bytes(file)
        cell_bytes = 1 + sum(map(len, cells)) // max(1, len(cells))
        self.batch_bytes = min(self.batch_bytes, BATCH_CELLS * cell_bytes)

    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        size = max(1, self._file.path.stat().st_size)
        line, to_skip = 1, self._lines_before_data
        pieces = chunks.read_pieces(self._file, self.batch_bytes, self._encoding)
        for text, position in chunks.whole_rows(self._file, pieces, None, self._find_cut):
            if text is None:
                raise InputError(
                    f"{self.name}, line {line}: the row is longer than the limit of "
                    f"{chunks.MAX_LINE_BYTES // 2**20}MiB. A quote may be left open. {_OPEN_QUOTE}"
                )
            if to_skip:
                breaks = list(itertools.islice(_LINE_BREAK.finditer(text), to_skip))
                text, line, to_skip = (
                    text[breaks[-1].end() :],
                    line + len(breaks),
                    to_skip - len(breaks),
                )
            if text:
                text = self._strays.without_headers(text)
                if position >= size and self._labelled:
                    self._refuse_totals(text, line)
                chunk = _Chunk(text, self.name, line, self._syntax, len(self.columns))
                yield Piece(functools.partial(chunk.parse, columns), position / size, len(text))
                line += _lines_in(text)

    def _refuse_totals(self, text: bytes, first_line: int) -> None:
        if found := self._strays.total_in(text):
            start, word = found
            raise InputError(
                f"{self.name}, line {first_line + _lines_in(text[:start])}: the last row starts "
                f"with {quoted(word)}, so it looks like a summary of the others. Remove it or, if "
                "it is data, move it to the top."
            )

    def _find_cut(self, text: bytes) -> int:
        if self._syntax.quotes and b'"' in text:
            end, stray_quote = last_row_end(text, self._syntax)
            if not stray_quote:  # a stray one goes on to be reported with its line
                return end
        return chunks.after_last_line(text)


class _Chunk:
    def __init__(self, text: bytes, name: str, first_line: int, syntax: Syntax, width: int) -> None:
        self._text, self._name, self._first_line = text, name, first_line
        self._syntax, self._width = syntax, width
        self._blank = bytes([syntax.separator]) + b' \t\r\n"'

    def parse(self, columns: list[int]) -> RawBatch:
        text, separator = self._text, bytes([self._syntax.separator])
        if self._syntax.quotes and b'"' in text:
            end, _ = last_row_end(text + b"\n", self._syntax)
            if end < len(text):
                raise InputError(f"{self._place_at(end)}: a quote is left open. {_OPEN_QUOTE}")
        if self._syntax.padded_quotes:
            text = re.sub(b"(?<=" + re.escape(separator) + b') +(?=")', b"", text)
        if not text.isascii():
            try:
                text.decode()
            except UnicodeDecodeError as error:
                raise _not_utf_8(self._place_at(error.start)) from None
        names = list(map(str, range(self._width)))
        chosen = [names[column] for column in columns] or names[:1]
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(text),
                pa.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
                pa.csv.ParseOptions(
                    delimiter=separator.decode(),
                    quote_char=self._syntax.quotes and '"',
                    newlines_in_values=True,
                    invalid_row_handler=self._skip_if_blank,
                ),
                pa.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(chosen, pa.string()),
                    include_columns=chosen,
                    null_values=["", " "],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            raise self._ragged_row() or InputError(f"{self._place_at(0)} on: {error}") from None
        return self._without_blank_rows(table, len(columns))

    def _skip_if_blank(self, row: pa.csv.InvalidRow) -> str:
        return "error" if row.text.encode().strip(self._blank) else "skip"

    def _without_blank_rows(self, table: pa.Table, wanted: int) -> RawBatch:
        """Drop rows of nothing but separators, as spreadsheets leave them."""
        kept, blank = None, []
        if all(column.null_count for column in table.columns):
            nulls = (column.is_null().to_numpy() for column in table.columns)
            suspects = np.flatnonzero(functools.reduce(np.logical_and, nulls)).tolist()
            if blank := [row for row in suspects if self._is_all_null(self._parsed_rows[row])]:
                kept = np.delete(np.arange(table.num_rows), blank)
                table = table.take(kept)

        def place(row: int) -> str:
            return self._place_at(
                self._rows[0][self._parsed_rows[row if kept is None else kept[row]]]
            )

        cells = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        return RawBatch(cells[:wanted], table.num_rows, place, len(blank))

    @functools.cached_property
    def _rows(self) -> tuple[Array, Array]:
        return row_table(self._text + b"\n", self._syntax)

    @functools.cached_property
    def _parsed_rows(self) -> Array:
        """Which of `_rows` PyArrow returns."""
        starts, widths = self._rows
        first_bytes = np.frombuffer(self._text + b"\n", np.uint8)[starts[:-1]]
        return np.flatnonzero((widths == self._width) & ~np.isin(first_bytes, list(b"\r\n")))

    def _is_blank(self, row: int) -> bool:
        return not self._text[slice(*self._rows[0][row : row + 2])].strip(self._blank)

    def _is_all_null(self, row: int) -> bool:
        """Whether PyArrow nulls every cell, so that the columns asked for make no difference."""
        line = self._text[slice(*self._rows[0][row : row + 2])].rstrip(b"\r\n")
        return set(line.split(bytes([self._syntax.separator]))) <= {b"", b" ", b'""', b'" "'}

    def _ragged_row(self) -> InputError | None:
        starts, widths = self._rows
        for row in np.flatnonzero(widths != self._width).tolist():
            if not self._is_blank(row):
                return InputError(
                    f"{self._place_at(starts[row])}: the row has {widths[row]} "
                    f"cell{'' if widths[row] == 1 else 's'}, and the "
                    f"table has {self._width} columns. Mend or remove the row, quote cells with "
                    f"{chr(self._syntax.separator)!r}, or pass --separator."
                )
        return None

    def _place_at(self, position: int) -> str:
        return f"{self._name}, line {self._first_line + _lines_in(self._text[:position])}"


def _lines_in(text: bytes) -> int:
    lines = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    return lines + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def _not_utf_8(place: str) -> InputError:
    return InputError(
        f"{place}: the text is not UTF-8. Pass its encoding, such as --encoding cp1252. "
        + chunks.NOT_TEXT
    )

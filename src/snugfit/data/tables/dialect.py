"""How a text table is written, from its first lines: separator, header, numbers and dates."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.chunks import NOT_TEXT
from snugfit.data.dataset import Dataset
from snugfit.data.names import folded
from snugfit.data.tables import header
from snugfit.data.tables.cell_format import CellFormat
from snugfit.data.tables.date_formats import order_of
from snugfit.data.tables.header import HeaderHints, Row
from snugfit.data.tables.number_formats import quantity
from snugfit.data.tables.patterns import digit_patterns
from snugfit.errors import InputError

SEPARATORS = "\t;|,"  # a tie goes to the earlier, since commas also turn up inside cells
SAMPLE_ROWS = 1000
MAX_COLUMNS = 20_000
_OTHER_FORMATS = {
    r'\s*(\[\s*)?\{\s*"[^"]*"\s*:': "JSON, which snugfit does not read. Save it as CSV or Parquet",
    r"(?i)\s*<(!doctype html|html)": "a web page. Name the data file itself",
    r"(?i)(\s*%.*\n)*\s*@relation\s": (
        "ARFF, which snugfit does not read. Save it as CSV, or pass the frame "
        "pandas.DataFrame(scipy.io.arff.loadarff(path)[0])"
    ),
}


class Dialect(NamedTuple):
    """A delimited file's separator, quoting and header, with the rows that they were found from."""

    separator: str
    quotes: bool | None
    padded_quotes: bool  # as in: 1, "a, b"
    aligned: bool  # with runs of spaces
    names: list[str] | None  # None: no header
    width: int
    lines_before_data: int
    title_rows: int
    sample: list[Row]


class _SeparatorGuess(NamedTuple):
    """The first rows that have any value, under one guess at the separator."""

    separator: str
    aligned: bool
    quotes: bool | None
    rows: list[Row]
    lines: list[range]  # of each row, from 0

    @property
    def width(self) -> int:
        counts = Counter(map(len, self.rows))
        return max(counts, key=lambda width: (counts[width] * min(width, 3), width), default=0)

    def plausibility(self, wanted: set[str]) -> tuple[int, float]:
        if (width := self.width) < 2:
            return 0, 0.0
        named = max(header.names_found([row for row in self.rows if row[1:]], wanted), default=0)
        return named, sum(len(row) == width for row in self.rows) / len(self.rows)


def find_dialect(
    head: bytes, whole: bool, name: str, options: Dataset, hints: HeaderHints
) -> Dialect:
    """Sniff a file's dialect from `head`, which is its start as UTF-8, or the `whole` of it."""
    text = head.decode(errors="replace")
    _refuse_other_formats(text, name, options)
    wanted = set(map(folded, hints.names))
    stated = re.match(r'"?sep=([^\r\n])"?\r?\n', text)  # Excel's own note
    reading = _best_reading(
        text, whole, options.separator or (stated and stated[1]), options, hints
    )
    separator, aligned, quotes, rows, lines = reading
    rows, lines = rows[bool(stated) :], lines[bool(stated) :]
    if not rows:
        raise InputError(
            f"{name} holds no rows. Check the path, and that it was written to its end."
        )
    place = header.header_place(rows, wanted)
    first, data = rows[place], rows[place + 1 :]
    if len(first) > MAX_COLUMNS:
        raise InputError(
            f"{name} has {len(first):,} columns, past the limit of {MAX_COLUMNS:,}. "
            "Write so wide a table as LIBSVM, or pass it as an array."
        )
    padded = quotes is not False and not aligned and _pads_quotes(text, separator, len(rows))
    syntax = separator, quotes, padded, aligned
    if not (header.is_header(first, data, hints) if options.header is None else options.header):
        start = header.first_of_data(rows, place)
        return Dialect(*syntax, None, len(first), lines[start].start, start, rows[start:])
    top = head.splitlines()[lines[place].start :][:2]
    is_sure = bool(options.header) or all(line.startswith(b'"') for line in top)
    names = header.names_for(first, data, reading._replace(rows=data or rows).width, is_sure, name)
    return Dialect(*syntax, names, len(names), lines[place].stop, place, data)


def _refuse_other_formats(text: str, name: str, options: Dataset) -> None:
    if "\0" in text[:200]:
        raise InputError(
            f"{name} is not UTF-8 text. If it is UTF-16, pass --encoding utf-16. {NOT_TEXT} "
            "Save a workbook as CSV."
        )
    for start, complaint in _OTHER_FORMATS.items():
        if re.match(start, text):
            raise InputError(f"{name} is {complaint}.")
    if not options.separator and re.match(r"[-+0-9.]+( +[0-9]+:[-+0-9.eE]+){2,} *[\r\n]", text):
        raise InputError(
            f"{name} is LIBSVM text, whose labels come first and which has no named columns. "
            "Drop --target, and any .csv in its name."
        )


def _best_reading(
    text: str, whole: bool, stated: str | None, options: Dataset, hints: HeaderHints
) -> _SeparatorGuess:
    wanted, saved = set(map(folded, hints.names)), hints.dialect

    def best(separators: str) -> _SeparatorGuess:
        readings = []
        for each in dict.fromkeys([each for each in separators if each in text] or separators[0]):
            is_as_saved = options.quotes is None and each == saved.separator
            quotes = saved.quotes if is_as_saved else options.quotes
            readings.append(_read(text, whole, each, False, quotes))
            if each == " ":
                readings.append(_read(text, whole, each, True, quotes))
        if len(readings) == 1:
            return readings[0]
        return max(readings, key=lambda each: each.plausibility(wanted))

    reading = best(stated or (saved.separator or "") + SEPARATORS)
    # Spaces also turn up inside cells, so they are tried only if one column cannot be right.
    if not stated and reading.width == 1 and not any(header.names_found(reading.rows, wanted)):
        spaced = best(" ")
        named, evenness = spaced.plausibility(wanted)
        if named or (evenness > 0.9 and not wanted and hints.headerless_width != 2):
            return spaced
    return reading


def _rows(
    text: str, separator: str, quotes: bool, skip_spaces: bool
) -> Iterator[tuple[Row, range]]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=skip_spaces,
    )
    line = 0
    with suppress(csv.Error):  # a cell too long for this reader ends the sample
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield cells, range(line, reader.line_num)
            line = reader.line_num


def _read(
    text: str, whole: bool, separator: str, aligned: bool, quotes: bool | None
) -> _SeparatorGuess:
    text = re.sub(r"(?<! ) +(?=[\r\n]|\Z)", "", text) if aligned else text
    every = _rows(text, separator, quotes is not False, aligned or separator != " ")
    found = list(itertools.islice(every, SAMPLE_ROWS))
    found = found if whole else found[:-1] or found  # the last may be cut off
    return _SeparatorGuess(separator, aligned, quotes, [x for x, _ in found], [x for _, x in found])


def _pads_quotes(text: str, separator: str, rows: int) -> bool:
    has_any = f'{separator} "' in text
    strict = itertools.islice(_rows(text, separator, True, False), rows * has_any)
    return any(cell.startswith(' "') for cells, _ in strict for cell in cells[1:])


def infer_cell_format(rows: list[Row], separator: str) -> CellFormat:
    """The decimal mark and the order of dates, from the cells that can be read in only one way."""
    cells = pa.array(itertools.chain.from_iterable(rows), pa.string()).unique()
    patterns, codes, _ = digit_patterns(cells)
    marks, dates = {".": 0, ",": 0}, []
    for code, (pattern, count) in enumerate(
        zip(patterns, np.bincount(codes).tolist(), strict=True)
    ):
        if (
            ("." in pattern or "," in pattern)
            and (found := quantity(pattern))
            and len(found.by_mark) == 1
        ):
            (mark,) = found.by_mark
            marks[mark] += count * (mark in pattern)  # 192.168.100.200 is no evidence of commas
        elif re.search(r"(?<!\d)\d\d?[-/.]\d\d?[-/.]\d", pattern):
            dates.append(code)
    day_first = order_of(cells.filter(np.isin(codes, dates)).to_pylist())
    if separator == "," and marks[","]:  # "1,2" may well be a list, so it speaks for itself only
        decimal = "." if marks["."] else None
    else:
        decimal = "," if marks[","] > marks["."] else "." if marks["."] else None
    return CellFormat(decimal, day_first, ambiguous_points=separator == ";" or marks[","] > 0)

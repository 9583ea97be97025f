"""How a text table is laid out, from its first lines: the separator, the title and the header."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from snugfit.data.chunks import NOT_TEXT
from snugfit.data.dataset import Dataset
from snugfit.data.names import folded
from snugfit.data.tables.dates import day_comes_first
from snugfit.data.tables.numbers import quantity
from snugfit.data.tables.spelling import Spelling
from snugfit.errors import InputError

SEPARATORS = "\t;|,"  # a tie goes to the earlier, since commas also turn up inside cells
SAMPLE_ROWS = 1000
MAX_TITLE_ROWS = 100
MAX_COLUMNS = 20_000


class Expected(NamedTuple):
    """What the caller knows of a table's header."""

    names: list[str]  # some of its columns
    target_position: int | None = None  # if the target was given so, there may be no header
    headerless: bool = False  # as the model's training data was
    labelled: bool = True  # a row that is not data would then spoil the result


class Dialect(NamedTuple):
    separator: str
    padded_quotes: bool  # as in: 1, "a, b"
    names: list[str] | None  # None: no header
    width: int
    lines_before_data: int
    sample: list[list[str]]


class _Row(NamedTuple):
    cells: list[str]
    first_line: int  # from 0
    next_line: int


def find_dialect(
    head: bytes, whole: bool, name: str, options: Dataset, expected: Expected
) -> Dialect:
    """`head` is the start of the file as UTF-8, or the `whole` of it."""
    text = head.decode(errors="replace")
    if "\0" in text[:200]:
        raise InputError(
            f"{name} is not UTF-8 text. If it is UTF-16, pass --encoding utf-16. {NOT_TEXT} "
            "Save a workbook as CSV."
        )
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', text):
        raise InputError(f"{name} is JSON, which snugfit does not read. Save it as CSV or Parquet.")
    if not options.separator and re.match(r"[-+0-9.]+( +[0-9]+:[-+0-9.eE]+){2,} *[\r\n]", text):
        raise InputError(
            f"{name} is LIBSVM text, whose labels come first and which has no named columns. "
            "Drop --target, and any .csv in its name."
        )
    stated = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's own note
    separators = options.separator or (stated[1] if stated else SEPARATORS)
    quotes = options.quotes is not False
    readings = {each: _sample(text, whole, each, quotes) for each in separators}
    wanted = {folded(each) for each in expected.names}
    separator = max(readings, key=lambda each: _merit(readings[each], wanted))
    rows = readings[separator][bool(stated) :]
    if not rows:
        raise InputError(
            f"{name} holds no rows. Check the path, and that it was written to its end."
        )
    width = _usual_width(rows)
    place = _header_place(rows, width, wanted)
    first, data = rows[place], [row.cells for row in rows[place + 1 :]]
    if len(first.cells) > MAX_COLUMNS:
        raise InputError(
            f"{name} has {len(first.cells):,} columns, past the limit of {MAX_COLUMNS:,}. "
            "Write so wide a table as LIBSVM, or pass it as an array."
        )
    padded = quotes and f'{separator} "' in text and _pads_quotes(text, separator, rows)
    has_header = (
        _is_header(first.cells, data, expected) if options.header is None else options.header
    )
    if not has_header:
        full = next(
            row for row in rows if row is first or (len(row.cells) == width and _filled(row) > 1)
        )
        return Dialect(
            separator, padded, None, len(full.cells), full.first_line, [first.cells, *data]
        )
    names = [cell.strip() for cell in first.cells]
    shorter, longer = sorted((len(names), width))
    if not any(cell.strip() for cells in (names, *data) for cell in cells[shorter:longer]):
        names = (names + [""] * width)[:width]  # a separator ends the header's line, or the others
    return Dialect(separator, padded, names, len(names), first.next_line, data)


def _rows(text: str, separator: str, quotes: bool, skip_spaces: bool) -> Iterator[_Row]:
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
                yield _Row(cells, line, reader.line_num)
            line = reader.line_num


def _sample(text: str, whole: bool, separator: str, quotes: bool) -> list[_Row]:
    rows = list(itertools.islice(_rows(text, separator, quotes, separator != " "), SAMPLE_ROWS))
    return rows if whole else rows[:-1] or rows  # the last may be cut off


def _pads_quotes(text: str, separator: str, rows: list[_Row]) -> bool:
    strict = itertools.islice(_rows(text, separator, True, False), len(rows))
    return any(cell.startswith(' "') for row in strict for cell in row.cells[1:])


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 3), width))


def _merit(rows: list[_Row], wanted: set[str]) -> tuple[int, float]:
    if not rows or (width := _usual_width(rows)) == 1:
        return 0, 0.0
    heads = [row.cells for row in rows[:MAX_TITLE_ROWS] if row.cells[1:]]
    named = max((len(wanted.intersection(map(folded, cells))) for cells in heads), default=0)
    return named, sum(len(row.cells) == width for row in rows) / len(rows)


def _filled(row: _Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _header_place(rows: list[_Row], width: int, wanted: set[str]) -> int:
    """The first row that is too full for a title, by preference one with a wanted name."""
    full = [place for place, row in enumerate(rows[:MAX_TITLE_ROWS]) if 2 * _filled(row) > width]
    named = (place for place in full if wanted.intersection(map(folded, rows[place].cells)))
    return next(named, full[0] if full else 0)


def _is_header(cells: list[str], data: list[list[str]], expected: Expected) -> bool:
    if [cell.strip() for cell in cells] == list(map(str, range(len(cells)))) and cells[2:]:
        return True  # as pandas writes columns that have no names
    if expected.headerless:
        return False
    position = expected.target_position
    if position is not None and position < len(cells):
        others = (folded(row[position]) for row in data if position < len(row))
        return not quantity(cells[position]) and folded(cells[position]) not in others
    if {folded(name) for name in expected.names}.intersection(map(folded, cells)):
        return True
    return 2 * sum(bool(quantity(cell)) for cell in cells) < sum(map(bool, cells))


def spelling_of(cells: Iterable[str], separator: str) -> Spelling:
    """What the cells that can be read in only one way say about the rest."""
    marks = {".": 0, ",": 0}
    orders = set()
    for cell in set(cells):
        if ("." in cell or "," in cell) and (found := quantity(cell)) and len(found.by_mark) == 1:
            (mark,) = found.by_mark
            marks[mark] += mark in cell  # 192.168.100.200 is no evidence of decimal commas
        elif (order := day_comes_first(cell)) is not None:
            orders.add(order)
    if separator == "," and marks[","]:  # "1,2" may well be a list, so it speaks for itself only
        decimal = "." if marks["."] else None
    else:
        decimal = "," if marks[","] > marks["."] else "." if marks["."] else None
    day_first = orders.pop() if len(orders) == 1 else None
    return Spelling(decimal, day_first, doubt_points=separator == ";" or marks[","] > 0)

"""Numbers and dates as people write them, one cell at a time."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from snugfit.data.tables.part import Spelling


class CellError(ValueError):
    """A cell cannot be read. The message finishes "... holds X, "."""


class AmbiguousCellError(CellError):
    """The message names the option that settles it."""


_QUANTITY = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?\s*(?P<prefix>[$€£¥₹])?\s*(?P<sign2>-)?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?\.?)(?P<power>[eE][-+]?[0-9]+)?"
    r"\s*(?P<suffix>%|[$€£¥₹]|°?[^\W\d_][^\W\d]{0,7}(?:/\w{1,3})?)?(?P<trailing>-)?(?(open)\))"
)
_GROUPED = r"[1-9][0-9]{{0,2}}(?:(?:,[0-9]{{2}})*[{}' ][0-9]{{3}})+"  # 1,234,567 or 12,34,567
_BY_MARK = {
    mark: re.compile(rf"(?:{_GROUPED.format(group)}|[0-9]*)(?:[{mark}][0-9]*)?")
    for mark, group in ((".", ","), (",", "."))
}


class Quantity(NamedTuple):
    by_mark: dict[str, float]  # its value for each decimal mark under which it is well formed
    unit: str


def quantity(text: str) -> Quantity | None:
    plain = (
        unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\u2019", "'")
    )
    if not (match := _QUANTITY.fullmatch(plain.strip())):
        return None
    negative = match["open"] or match["sign"] == "-" or match["sign2"] or match["trailing"]
    unit = (match["prefix"] or "") + (match["suffix"] or "")
    scale = (-1 if negative else 1) / (100 if unit == "%" else 1)
    by_mark = {
        mark: scale
        * float(
            re.sub(f"[^0-9{mark}]", "", match["digits"]).replace(",", ".") + (match["power"] or "")
        )
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(match["digits"]) and match["digits"].count(mark) <= 1
    }
    return Quantity(by_mark, "" if unit == "%" else unit) if by_mark else None


def parse_number(text: str, spelling: Spelling, unit: str = "") -> float:
    found = quantity(text)
    if not found or found.unit not in ("", unit):
        raise CellError("which is not a finite number")
    values = found.by_mark
    mark = spelling.decimal or (
        "." if "." in text and not spelling.doubt_points and "." in values else None
    )
    if mark is None and len(set(values.values())) > 1:
        raise AmbiguousCellError(
            f"which could be {values['.']:g} or {values[',']:g}. "
            'Pass --decimal "." or --decimal ","'
        )
    if mark is not None and mark not in values:
        raise CellError(f'which is not a number if the decimal mark (--decimal) is "{mark}"')
    value = values[mark] if mark else next(iter(values.values()))
    if not math.isfinite(value):
        raise CellError("which is not a finite number")
    return value


_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)
}
_DAY, _YEAR, _MONTH_NAME = (
    r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    r"(?P<year>\d{4}|\d\d)",
    r"(?P<month>[a-z]{3,9})\.?",
)
_DATES = [
    re.compile(
        rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?{date}"
        r"(?:(?:t|,? +| at |:)(?P<hour>\d\d?):[0-5]\d(?::[0-6]\d(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
        r" ?(?:z|[a-z]{3,4})? ?(?:[-+]\d\d(?::?\d\d)?)?)?"
    )
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
        rf"{_DAY}\.?[-/ ]?{_MONTH_NAME},?[-/ ]?{_YEAR}",
        rf"{_MONTH_NAME} {_DAY},? {_YEAR}",
    )
]


def date_fields(text: str) -> dict[str, str] | None:
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    for pattern in _DATES:
        if match := pattern.fullmatch(plain):
            month = match.groupdict().get("month", "1")
            if month.isdigit() or month in _MONTH_NUMBERS:
                return match.groupdict()
    return None


def parse_date(text: str, spelling: Spelling) -> datetime:
    """To the hour, by the clock as it is written. Also 20240131, Excel's days and Unix times."""
    try:
        if re.fullmatch(r"[0-9]{8}", text):
            return datetime(int(text[:4]), int(text[4:6]), int(text[6:]))
        if re.fullmatch(r"[0-9]{5}([.,][0-9]*)?", text):
            return datetime(1899, 12, 30) + timedelta(
                seconds=round(86400 * float(text.replace(",", ".")))
            )
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]*)?|[0-9]{12,13}", text):
            seconds = float(text) / (1000 if float(text) >= 1e11 else 1)
            return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        if fields := date_fields(text):
            return _assemble(fields, spelling.day_first)
    except AmbiguousCellError:
        raise
    except ValueError:
        pass
    order = {True: " with the day first", False: " with the month first", None: ""}
    raise CellError(f"which is not a date{order[spelling.day_first] if '/' in text else ''}")


def _assemble(fields: dict[str, str], day_first: bool | None) -> datetime:
    if "first" in fields:
        first, second = int(fields["first"]), int(fields["second"])
        if day_first is None and first != second and max(first, second) <= 12:
            raise AmbiguousCellError(
                "which could be either of two days. Pass --day-first or --month-first"
            )
        day, month = (
            (first, second) if (first > 12 if day_first is None else day_first) else (second, first)
        )
    else:
        day, month = int(fields["day"]), _MONTH_NUMBERS.get(fields["month"]) or int(fields["month"])
    year = int(fields["year"])
    if len(fields["year"]) == 2:
        year += 2000 if year < 69 else 1900  # as POSIX has it
    hour = int(fields["hour"] or 0)
    if fields["half"]:
        hour = hour % 12 + (12 if fields["half"] == "pm" else 0)
    return datetime(year, month, day, hour)


def spelling_of(cells: Iterable[str], separator: str) -> Spelling:
    """What the cells that can be read in only one way say about the rest."""
    marks = {".": 0, ",": 0}
    orders = set()
    for cell in set(cells):
        if ("." in cell or "," in cell) and (found := quantity(cell)) and len(found.by_mark) == 1:
            (mark,) = found.by_mark
            marks[mark] += mark in cell  # 192.168.100.200 is no evidence of decimal commas
        elif start := re.match(r"\D{0,11}(\d\d?)[-/](\d\d?)[-/]", cell):
            first, second = int(start[1]), int(start[2])
            if min(first, second) <= 12 < max(first, second) and date_fields(cell):
                orders.add(first > 12)
    # Between commas, a cell such as "1,2" is more often a list, so it takes a point's absence.
    commas = marks[","] > marks["."] if separator != "," else marks[","] and not marks["."]
    decimal = "," if commas else "." if marks["."] else None
    return Spelling(decimal, orders.pop() if len(orders) == 1 else None, separator == ";")

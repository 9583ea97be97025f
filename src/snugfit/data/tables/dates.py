"""Dates as people write them, one cell at a time."""

import re
import unicodedata
from datetime import UTC, datetime, timedelta

from snugfit.data.tables.spelling import AmbiguousCellError, CellError, Spelling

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
        rf"(?P<first>\d\d?)(?P<mark>[-/])(?P<second>\d\d?)[-/]{_YEAR}",
        r"(?P<first>\d\d?)(?P<mark>\.) ?(?P<second>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<first>\d\d)(?P<mark>\.)(?P<second>\d\d)\.(?P<year>\d\d)",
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


def _may_start_with_year(fields: dict[str, str]) -> bool:
    """As 24-01-31 may. With slashes or dots, that order is too rare to doubt every date for."""
    return fields["mark"] == "-" and len(fields["year"]) == len(fields["first"]) == 2


def day_comes_first(text: str) -> bool | None:
    """None unless `text` is a date that can be read in only one order."""
    fields = date_fields(text) if re.search(r"\d[-/.]\d\d?[-/.]\d", text) else None
    if not fields or "first" not in fields or _may_start_with_year(fields):
        return None
    first, second = int(fields["first"]), int(fields["second"])
    return first > 12 if min(first, second) <= 12 < max(first, second) else None


def _assemble(fields: dict[str, str], day_first: bool | None) -> datetime:
    if "first" in fields:
        first, second = int(fields["first"]), int(fields["second"])
        if day_first is None and _may_start_with_year(fields):
            raise AmbiguousCellError(
                "which may start with its year. If so, write the year in full; "
                "if not, pass --day-first or --month-first"
            )
        if day_first is None and fields["mark"] == ".":
            day_first = second <= 12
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

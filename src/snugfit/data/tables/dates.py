"""Dates and times of day as people write them."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.tables.shapes import Shapes, shapes_of
from snugfit.data.tables.spelling import AmbiguousCellError, CellError, Spelling
from snugfit.memory.arrays import Array

HOURS = np.dtype("M8[h]")

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)
}
_DAY, _YEAR, _MONTH_NAME = (
    r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    r"(?P<year>\d{4}|\d\d)",
    r"(?P<month>[a-z]{3,9})\.?",
)
_TIME = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::[0-6]\d(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
_TIME_OF_DAY = re.compile(_TIME, re.ASCII)
_UTC_OFFSET = re.compile(
    r":\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?"
    r"(?:z|utc|gmt|(?:utc|gmt)?(?P<sign>[-+])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?)$",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)", re.ASCII)
_COUNTS = {  # what is counted in seconds, and from when
    r"[0-9]{5}([.,][0-9]*)?": (86400.0, -25569 * 86400),  # Excel's days
    r"[0-9]{9,10}(\.[0-9]*)?": (1.0, 0),
    r"[0-9]{12,13}": (0.001, 0),
}
_DATES = [
    re.compile(
        rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?{date}"
        rf"(?:(?:t|,? +| at |:){_TIME} ?(?:z|[a-z]{{3,4}})? ?(?:[-+]\d\d(?::?\d\d)?)?)?",
        re.ASCII,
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


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def match_date(text: str) -> re.Match[str] | None:
    plain = _plain(text)
    for pattern in _DATES:
        if (match := pattern.fullmatch(plain)) and (
            (month := match.groupdict().get("month", "1")).isdigit() or month in _MONTH_NUMBERS
        ):
            return match
    return None


def match_time(text: str) -> re.Match[str] | None:
    return _TIME_OF_DAY.fullmatch(_plain(text))


def utc_offset(text: str) -> int | None:
    """In minutes, if a time is written with one."""
    if not (found := _UTC_OFFSET.search(text.strip())):
        return None
    minutes = 60 * int(found["hours"] or 0) + int(found["minutes"] or 0)
    return -minutes if found["sign"] == "-" else minutes


def day_comes_first(text: str) -> bool | None:
    """None unless `text` is a date that can be read in only one order."""
    match = match_date(text)
    if not match or "first" not in match.groupdict() or _may_start_with_year(match.groupdict()):
        return None
    first, second = int(match["first"]), int(match["second"])
    return first > 12 if min(first, second) <= 12 < max(first, second) else None


def _may_start_with_year(fields: dict[str, Any]) -> bool:
    """As 24-01-31 may. With slashes or dots, that order is too rare to doubt every date for."""
    return fields.get("mark") == "-" and len(fields["year"]) == len(fields["first"]) == 2


class _Matches(NamedTuple):
    """A match for each pattern, from which the fields of every cell can be read."""

    shapes: Shapes
    matches: list[re.Match[str] | None]

    def each(self, fact: Any) -> Array:
        """`fact` of a match's groups, for each cell."""
        facts = [fact(match.groupdict() if match else {}) for match in self.matches]
        return np.array(facts)[self.shapes.codes]

    def numbers(self, *names: str) -> list[Array]:
        """The numbers in these groups, or 0 where a cell has none."""
        patterns, codes, digits = self.shapes
        counts = np.array(list(map(_count_digits, patterns)))[codes]
        firsts, values, found = counts.cumsum() - counts, np.append(digits - ord("0"), 0), []
        for name in names:
            places, lengths = np.array([_digits_of(match, name) for match in self.matches]).T
            at, left, number = firsts + places[codes], lengths[codes], np.zeros(codes.size, int)
            for k in range(lengths.max()):
                number = np.where(k < left, 10 * number + values.take(at + k, mode="clip"), number)
            found.append(number)
        return found

    def hours(self) -> Array:
        """-1 for a time that no clock shows."""
        hour, minute = self.numbers("hour", "minute")
        half = self.each(lambda fields: {"am": 0, "pm": 12}.get(fields.get("half"), -1))
        hour = np.where(half < 0, hour, hour % 12 + half)
        return np.where((hour < 24) & (minute < 60), hour, -1)


def _count_digits(text: str) -> int:
    return len(re.findall("[0-9]", text))


def _digits_of(match: re.Match[str] | None, name: str) -> tuple[int, int]:
    """How many digits come before a group, and how many it has."""
    if not match or not match.groupdict().get(name):
        return 0, 0
    return _count_digits(match.string[: match.start(name)]), _count_digits(match[name])


def hours_of_day(strings: Any) -> Array:
    """Of some trimmed strings, with -1 for each that is no time of day."""
    shapes = shapes_of(strings)
    found = _Matches(shapes, list(map(match_time, shapes.patterns)))
    return np.where(found.each(bool), found.hours(), -1)


def parse_dates(strings: Any, spelling: Spelling) -> Array:
    """To the hour, by the clock as it is written. Also 20240131, Excel's days and Unix times."""
    shapes = shapes_of(strings)
    found = _Matches(shapes, [_COMPACT.fullmatch(x) or match_date(x) for x in shapes.patterns])
    year, (month, day), hour = (
        *found.numbers("year"),
        _months_and_days(found, spelling),
        found.hours(),
    )
    is_short = found.each(lambda fields: len(fields.get("year", "")) == 2)
    year += is_short * np.where(year < 69, 2000, 1900)  # as POSIX has it
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    times = days.astype(HOURS) + hour
    is_sound = (year > 0) & (month > 0) & (month <= 12) & (hour >= 0)
    is_sound &= days.astype("M8[M]") == months
    for pattern, (seconds, origin) in _COUNTS.items():
        counts = [bool(re.fullmatch(pattern, each)) for each in shapes.patterns]
        if (which := np.array(counts)[shapes.codes]).any():
            numbers = pc.replace_substring(strings.filter(which), ",", ".").cast(pa.float64())
            moments = np.floor(numbers.to_numpy() * seconds + 0.5 * (seconds > 1)) + origin
            times[which], is_sound[which] = (moments // 3600).astype(int).view(HOURS), True
    if not is_sound.all():
        order = {True: " with the day first", False: " with the month first", None: ""}
        hint = order[spelling.day_first] * ("/" in strings[int(is_sound.argmin())].as_py())
        raise CellError(f"which is not a date{hint}", is_sound.argmin())
    return times


def _months_and_days(found: _Matches, spelling: Spelling) -> tuple[Array, Array]:
    month, day, first, second = found.numbers("month", "day", "first", "second")
    month += found.each(lambda fields: _MONTH_NUMBERS.get(fields.get("month"), 0))
    day_first: Any = spelling.day_first
    if day_first is None:
        if (doubted := found.each(_may_start_with_year)).any():
            raise AmbiguousCellError(
                "which may start with its year. If so, write the year in full; "
                "if not, pass --day-first or --month-first",
                doubted.argmax(),
            )
        has_dots = found.each(lambda fields: fields.get("mark") == ".")
        if (doubted := ~has_dots & (first != second) & (np.maximum(first, second) <= 12)).any():
            raise AmbiguousCellError(
                "which could be either of two days. Pass --day-first or --month-first",
                doubted.argmax(),
            )
        day_first = np.where(has_dots, second <= 12, first > 12)
    return month + np.where(day_first, second, first), day + np.where(day_first, first, second)

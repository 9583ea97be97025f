"""Vectorised parsing of dates and times of day, in the formats of `date_formats.py`."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.tables.cell_format import AmbiguousCellError, CellError, CellFormat
from snugfit.data.tables.date_formats import (
    COMPACT,
    COUNTS,
    EITHER_OF_TWO_DAYS,
    MAY_START_WITH_YEAR,
    MONTH_NUMBERS,
    day_comes_first,
    full_year,
    match_date,
    match_time,
    may_start_with_year,
)
from snugfit.data.tables.patterns import DigitPatterns, digit_patterns
from snugfit.memory.arrays import Array

HOURS = np.dtype("M8[h]")


class _Matches(NamedTuple):
    """A regular expression's match for each digit pattern, from which every cell can be read."""

    texts: DigitPatterns
    matches: list[re.Match[str] | None]

    def each(self, fact: Any) -> Array:
        """`fact` of a match's groups, for each cell."""
        facts = [fact(match.groupdict() if match else {}) for match in self.matches]
        return np.array(facts)[self.texts.codes]

    def numbers(self, *names: str) -> list[Array]:
        """The numbers in these groups, or 0 where a cell has none."""
        patterns, codes, digits = self.texts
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
        """Each cell's hour, or -1 for a time that no clock shows."""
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
    """The hour of each trimmed string, or -1 for one that is no time of day."""
    texts = digit_patterns(strings)
    found = _Matches(texts, list(map(match_time, texts.patterns)))
    return np.where(found.each(bool), found.hours(), -1)


def parse_dates(strings: Any, cell_format: CellFormat) -> Array:
    """Parse dates to the hour, ignoring UTC offsets. Also 20240131, Excel's days and Unix times."""
    texts = digit_patterns(strings)
    found = _Matches(texts, [COMPACT.fullmatch(x) or match_date(x) for x in texts.patterns])
    (year,), hour = found.numbers("year"), found.hours()
    month, day = _months_and_days(found, cell_format)
    is_short = found.each(lambda fields: len(fields.get("year", "")) == 2)
    year = np.where(is_short, full_year(year), year)
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    times = days.astype(HOURS) + hour
    is_valid = (year > 0) & (month > 0) & (month <= 12) & (hour >= 0)
    is_valid &= days.astype("M8[M]") == months
    for pattern, (seconds, origin) in COUNTS.items():
        counts = [bool(re.fullmatch(pattern, each)) for each in texts.patterns]
        if (which := np.array(counts)[texts.codes]).any():
            numbers = pc.replace_substring(strings.filter(which), ",", ".").cast(pa.float64())
            moments = np.floor(numbers.to_numpy() * seconds + 0.5 * (seconds > 1)) + origin
            times[which], is_valid[which] = (moments // 3600).astype(int).view(HOURS), True
    if not is_valid.all():
        cell, day_first = int(is_valid.argmin()), cell_format.day_first
        if day_first is not None and day_comes_first(strings[cell].as_py()) is (not day_first):
            raise AmbiguousCellError(
                f"which is not a date with the {'day' if day_first else 'month'} first. Fix it, "
                "or give this data's order with --day-first or --month-first",
                cell,
            )
        raise CellError("which is not a date", cell)
    return times


def _months_and_days(found: _Matches, cell_format: CellFormat) -> tuple[Array, Array]:
    month, day, first, second = found.numbers("month", "day", "first", "second")
    month += found.each(lambda fields: MONTH_NUMBERS.get(fields.get("month"), 0))
    day_first: Any = cell_format.day_first
    if day_first is None:
        if (doubted := found.each(may_start_with_year)).any():
            raise AmbiguousCellError(MAY_START_WITH_YEAR, doubted.argmax())
        has_dots = found.each(lambda fields: fields.get("mark") == ".")
        if (doubted := ~has_dots & (first != second) & (np.maximum(first, second) <= 12)).any():
            raise AmbiguousCellError(EITHER_OF_TWO_DAYS, doubted.argmax())
        day_first = np.where(has_dots, second <= 12, first > 12)
    return month + np.where(day_first, second, first), day + np.where(day_first, first, second)

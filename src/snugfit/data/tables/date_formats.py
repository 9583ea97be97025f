"""The formats of dates and times of day that are recognised, matched one string at a time."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

MAY_START_WITH_YEAR = (
    "which may start with its year. If so, write the year in full; "
    "if not, pass --day-first or --month-first"
)
EITHER_OF_TWO_DAYS = "which could be either of two days. Pass --day-first or --month-first"

_MONTHS = "january february march april may june july august september october november december"
MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)
}
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_TIME = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::[0-6]\d(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
_TIME_OF_DAY = re.compile(_TIME, re.ASCII)
_UTC_OFFSET = re.compile(
    r":\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?"
    r"(?:z|utc|gmt|(?:utc|gmt)?(?P<sign>[-+])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?)$",
    re.IGNORECASE,
)
COMPACT = re.compile(r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)", re.ASCII)
COUNTS = {  # what is counted in seconds, and from when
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
            (month := match.groupdict().get("month", "1")).isdigit() or month in MONTH_NUMBERS
        ):
            return match
    return None


def match_time(text: str) -> re.Match[str] | None:
    return _TIME_OF_DAY.fullmatch(_plain(text))


def hour_of(groups: dict[str, Any]) -> int:
    """The hour of a matched date or time by the 24-hour clock, or 0 if it has none."""
    hour, half = int(groups.get("hour") or 0), groups.get("half")
    return hour % 12 + 12 * (half == "pm") if half else hour


def typed_times(text: str) -> list[str]:
    """How Python, Arrow and databases write this time of day, if it is one in whole seconds."""
    if not (found := match_time(text)) or re.search("[.,]", text):
        return []
    hour, seconds = hour_of(found.groupdict()), [*re.findall(r"\d+", text), "00"][2]
    whole = f"{hour:02}:{found['minute']}:{seconds}"
    return [whole, *(f"{whole}.{'0' * digits}" for digits in (3, 6, 9))]


def utc_offset(text: str) -> int | None:
    """The UTC offset in minutes that a time is written with, if any."""
    if not (found := _UTC_OFFSET.search(text.strip())):
        return None
    minutes = 60 * int(found["hours"] or 0) + int(found["minutes"] or 0)
    return -minutes if found["sign"] == "-" else minutes


def day_comes_first(text: str) -> bool | None:
    """Whether the day precedes the month, or None unless `text` can be read in only one order."""
    match = match_date(text)
    if not match or "first" not in match.groupdict() or may_start_with_year(match.groupdict()):
        return None
    first, second = int(match["first"]), int(match["second"])
    return first > 12 if min(first, second) <= 12 < max(first, second) else None


def order_of(texts: Iterable[str]) -> bool | None:
    """Whether the day comes first, if some of these dates show it and none disagrees."""
    orders = set(map(day_comes_first, texts)) - {None}
    return orders.pop() if len(orders) == 1 else None


def full_year(short: Any) -> Any:
    """The year that two digits stand for, as POSIX has it."""
    return 1969 + (short - 69) % 100


def may_start_with_year(fields: dict[str, Any]) -> bool:
    """Whether a date is like 24-01-31. With slashes or dots, the year is too rarely first."""
    return fields.get("mark") == "-" and len(fields["year"]) == len(fields["first"]) == 2

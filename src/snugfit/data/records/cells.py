"""One Python value as a text, a key, a number, a date or an hour."""

import contextlib
import math
import numbers
import re
import unicodedata
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from snugfit.data.encoding.conventions import zone_of
from snugfit.data.encoding.keys import FNV_PRIME, FNV_START, GOLDEN
from snugfit.data.encoding.schema import Encoding
from snugfit.data.tables import date_formats
from snugfit.data.tables.cell_format import CellError, CellFormat
from snugfit.data.tables.number_formats import (
    LARGEST_NUMBER,
    NO_PERCENT_SIGN,
    NOT_A_NUMBER,
    known_decimal_mark,
    normalised_number,
    numeric_markers,
)

_START, _PRIME, _GOLDEN, _BITS = int(FNV_START), int(FNV_PRIME), int(GOLDEN), 2**64 - 1
_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?inf(inity)?")
_EPOCH = datetime(1970, 1, 1)


def scrambled(number: int) -> int:
    """As `keys.scrambled`, for one number."""
    mixed = (number ^ number >> 32) * _GOLDEN & _BITS
    mixed = (mixed ^ mixed >> 32) * _GOLDEN & _BITS
    return mixed ^ mixed >> 32 | 1


def combined(keys: list[int]) -> int:
    result = 0
    for key in keys:
        result = scrambled(result * _PRIME + key & _BITS)
    return result


def key_of(text: str) -> int:
    """The key of a text that is `folded` already."""
    state = _START
    for byte in text.encode(errors="surrogatepass"):
        state = (state ^ byte) * _PRIME & _BITS
    return scrambled(state)


def lowered(text: str) -> str:
    """Lower case, letter by letter as in Arrow. Python has special rules for Σ and İ."""
    return text.lower() if text.isascii() else text.replace("Σ", "\u03c3").replace("İ", "i").lower()


def folded(text: str, *, keep_case: bool = False) -> str:
    """A trimmed text, without the differences that do not make another level."""
    if text[-1:] == "0" and (whole := _WHOLE.fullmatch(text)):
        return whole[1]
    return text if keep_case else lowered(text)


def trimmed(text: str) -> str:
    if text.isascii():
        return text.strip(" \t\n\v\f\r")
    return unicodedata.normalize("NFKC", text).strip()


def text_of(value: Any) -> str:
    """The value as trimmed text, which is empty for any library's null."""
    if isinstance(value, str):
        return trimmed(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating) and abs(float(value)) < 2**63 and value.is_integer():
        return str(int(value))
    if value is None or type(value).__name__ == "NAType":
        return ""
    if not isinstance(value, numbers.Number | np.generic) and hasattr(value, "__len__"):
        raise CellError(f"which is of the type {type(value).__name__}, and not a single value")
    return str(value) if value == value else ""


class CellReader:
    """Reads values by a model's rules. One that does not fit raises `CellError`."""

    def __init__(self, encoding: Encoding) -> None:
        self._keeps_case = encoding.rules.keep_case
        self._format = CellFormat(None, encoding.day_first, encoding.decimal == ",")
        self.missing = frozenset(folded(trimmed(each)) for each in encoding.rules.missing)
        self.missing_numbers = frozenset(numeric_markers(encoding.rules.missing, self._format))

    def key(self, value: Any) -> int:
        """The value's key. That of a missing value is even: 0, unless it is a word like "None"."""
        level = folded(text := text_of(value))
        if level in self.missing:
            return key_of(level) - 1 if level else 0
        return key_of(folded(text, keep_case=True) if self._keeps_case else level)

    def present(self, value: Any) -> str:
        """Its text, which is empty if it is missing."""
        text = text_of(value)
        return "" if folded(text) in self.missing else text

    def number(self, value: Any, unit: str) -> float:
        """The value as a number, or NaN if it is missing."""
        written = ""
        if type(value) is float:
            number = value
        elif isinstance(value, int):
            number = float(value) if abs(value) <= LARGEST_NUMBER else math.inf
        elif isinstance(value, np.floating | np.integer | np.bool_ | Decimal):
            number = float(value)
        elif not (text := self.present(value)):
            return math.nan
        elif _PLAIN_NUMBER.fullmatch(text) and (
            known_decimal_mark(self._format) or "." not in text
        ):
            number = float(text)
        else:
            text, written = normalised_number(text, self._format)
            number = float(text)
        if number in self.missing_numbers:
            return math.nan
        if written and written != unit:
            raise CellError(NOT_A_NUMBER)
        if unit == "%" and not written and abs(number) > 0:
            raise CellError(NO_PERCENT_SIGN)
        if abs(number) > LARGEST_NUMBER:
            raise CellError("which is too large")
        return number

    def hour(self, value: Any) -> int | None:
        if not (text := self.present(value)):
            return None
        if not (match := date_formats.match_time(text)) or (hour := _hour(match.groupdict())) < 0:
            raise CellError("which is not a time of day")
        return hour

    def date(self, value: Any, zone: str) -> datetime | None:
        """The value as a date, by the clock as written. One with a zone is moved to `zone`."""
        if isinstance(value, np.datetime64):
            value = value.astype("M8[s]").item()
        if isinstance(value, datetime) and value == value:
            return value.astimezone(zone_of(zone)) if zone and value.tzinfo else value
        if type(value) is date:
            return datetime(value.year, value.month, value.day)
        if not (text := self.present(value)):
            return None
        with contextlib.suppress(ValueError):
            if text[4:5] == text[7:8] == "-":
                return datetime.fromisoformat(text)
        for pattern, (seconds, origin) in date_formats.COUNTS.items():
            if re.fullmatch(pattern, text):
                count = float(text.replace(",", ".")) * seconds + 0.5 * (seconds > 1)
                return _EPOCH + timedelta(seconds=math.floor(count) + origin)
        if match := date_formats.COMPACT.fullmatch(text) or date_formats.match_date(text):
            parts = match.groupdict()
            (month, day), year = self._month_and_day(parts), int(parts["year"])
            with contextlib.suppress(ValueError):
                year = date_formats.full_year(year) if len(parts["year"]) == 2 else year
                return datetime(year, month, day, _hour(parts))
        raise CellError("which is not a date")

    def _month_and_day(self, parts: dict[str, Any]) -> tuple[int, int]:
        if "first" not in parts:
            month = date_formats.MONTH_NUMBERS.get(parts["month"]) or int(parts["month"])
            return month, int(parts["day"])
        first = int(parts["first"])
        second = int(parts["second"])
        day_first = self._format.day_first
        if day_first is None:
            if date_formats.may_start_with_year(parts):
                raise CellError(date_formats.MAY_START_WITH_YEAR)
            if parts["mark"] != "." and first != second and max(first, second) <= 12:
                raise CellError(date_formats.EITHER_OF_TWO_DAYS)
            day_first = second <= 12 if parts["mark"] == "." else first > 12
        return (second, first) if day_first else (first, second)


def _hour(parts: dict[str, Any]) -> int:
    """The hour of a matched time, or -1 for one that no clock shows."""
    hour = date_formats.hour_of(parts)
    return hour if hour < 24 and int(parts.get("minute") or 0) < 60 else -1

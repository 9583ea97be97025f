"""Expressions that read raw columns: as numbers, dates, hours and the keys of categories."""

import functools
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from snugfit.data.encoding.encoders import Binned, bin_edges
from snugfit.data.names import quoted
from snugfit.data.records.cells import lowered
from snugfit.exporting.expressions import ABSENT, Node, among, apply, like, where

_DAYS_BEFORE_1970 = 719_469  # from the year 0, which is taken to begin in March


class DateParts(NamedTuple):
    """A missing one has the parts of 1970-01-01."""

    is_missing: Node
    year: Node
    month: Node
    day: Node
    hour: Node
    days: Node  # since 1970


class InputColumns:
    """Each is read once, however many fields use it."""

    def __init__(self, missing: frozenset[str], missing_numbers: frozenset[float]) -> None:
        self.missing_words = sorted(
            {x for word in missing for x in spellings(word, keep_case=False)}
        )
        self._missing_numbers = missing_numbers
        self.checks: list[tuple[Node, str]] = []
        self._texts, self.number = functools.cache(self._read_text), functools.cache(self._number)
        self.date, self.hour = functools.cache(self._date), functools.cache(self._hour)

    def require(self, condition: Node, column: str, wanted: str) -> None:
        self.checks.append(
            (condition, f"Column {quoted(column)} holds a value that is not {wanted}")
        )

    def key(self, column: str, keep_case: bool) -> Node:
        """What `spellings` gives for its level. A word for a missing value is in lower case."""
        text, lower, is_missing = self._texts(column)
        return where(is_missing, lower, text) if keep_case else lower

    def bin(self, column: str) -> Node:
        number = self.number(column)
        below = 0 - apply("floor", 0 - apply("position", apply("abs", number), data=bin_edges()))
        signed = where(number < 0, 0 - below, below) + Binned.MOST
        return where(is_absent(number), Binned.MISSING_BIN, signed)

    def _read_text(self, column: str) -> tuple[Node, Node, Node]:
        lower = apply("lower", text := apply("text", data=column))
        return text, lower, among(lower, self.missing_words)

    def _number(self, column: str) -> Node:
        number = apply("number", data=(column, self.missing_words))
        if markers := self._missing_numbers - {np.inf, -np.inf}:
            number = where(among(number, markers), ABSENT, number)
        self.require(apply("abs", number) < 2 * ABSENT, column, "a finite number")
        return number

    def _date(self, column: str) -> DateParts:
        _, text, is_missing = self._texts(column)
        is_iso = like(text, "____-__-__", "____-__-_____:__%") & ~like(text, "%am%", "%pm%")
        safe = where(is_iso, text, "1970-01-01")
        year, month, day, hour = (apply(part, safe) for part in ("year", "month", "day", "hour"))
        is_sound = (month > 0) & (month < 13) & (day > 0) & (day < 32) & (hour < 24)
        self.require(is_missing | (is_iso & is_sound), column, "a date in ISO 8601")
        is_early = month < 3
        since, months = where(is_early, year - 1, year), where(is_early, month + 9, month - 3)
        days = since * 365 + since // 4 - since // 100 + since // 400 + (months * 153 + 2) // 5
        return DateParts(is_missing, year, month, day, hour, days + day - _DAYS_BEFORE_1970)

    def _hour(self, column: str) -> Node:
        """ABSENT if it is missing."""
        _, text, is_missing = self._texts(column)
        is_time = like(text, "_:__%", "__:__%")
        hour = apply("clock", where(is_time, text, "0:00"))
        self.require(is_missing | (is_time & (hour < 24)), column, "a time of day")
        hour = where(like(text, "%pm"), hour % 12 + 12, where(like(text, "%am"), hour % 12, hour))
        return where(is_missing, ABSENT, hour)


def is_absent(number: Node) -> Node:
    return among(number, [ABSENT])


def spellings(level: str, *, keep_case: bool) -> set[str]:
    """What a level may be once an engine has read it. Some lower only ASCII, and none normalise."""
    if whole := re.fullmatch(r"(-?[0-9]+)(\.0+)?", level):
        return {level, whole[1], f"{whole[1]}.0", f"{whole[1]}.00"}
    if level.isascii():
        return {level if keep_case else level.lower()}
    forms = {level, *(unicodedata.normalize(form, level) for form in ("NFC", "NFD", "NFKC"))}
    if keep_case:
        return forms
    cased = {y for x in forms for y in (x, x.lower(), x.upper(), x.title(), x.capitalize())}
    return {y for x in cased for y in (lowered(x), x.encode().lower().decode())}

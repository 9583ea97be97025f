"""How each kind of column becomes features. Features are numbered from 0 within the column."""

import calendar
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from snugfit.data.encoding.keys import MISSING, KeyIndex, Tokens
from snugfit.memory.arrays import Array

NOTHING = -1


class Entries(NamedTuple):
    features: Array  # NOTHING for an entry that is left out
    values: Array | None = None  # None: all are 1
    rows: Array | None = None  # None: one entry a row


class Encoder(Protocol):
    @property
    def width(self) -> int: ...

    def encode(self, read: Any) -> list[Entries]: ...

    def feature_name(self, column: str, feature: int) -> str: ...


@dataclass
class Standardised:
    """Feature 0 is the number in standard deviations from its mean; feature 1 marks a hole."""

    mean: float
    scale: float
    width = 2

    def encode(self, numbers: Array) -> list[Entries]:
        holes = np.isnan(numbers)
        return [
            Entries(holes.astype(np.int32), np.where(holes, 1, (numbers - self.mean) / self.scale))
        ]

    def feature_name(self, column: str, feature: int) -> str:
        return f"{column} is missing" if feature else column


@dataclass
class Binned:
    """One feature for 0, and two for each doubling of 1 + |x|, on either side. The last: a hole."""

    MOST = 128
    width = 2 * MOST + 2

    @classmethod
    def bins(cls, numbers: Array) -> Array:
        # By comparison, since a logarithm may round either way at the edge of a bin.
        steps = np.minimum(np.searchsorted(_bin_edges(), np.abs(numbers)), cls.MOST)
        signed = cls.MOST + np.where(numbers < 0, -steps, steps)
        return np.where(np.isnan(numbers), cls.width - 1, signed).astype(np.int32)

    @classmethod
    def label(cls, feature: int) -> str:
        steps = abs(feature - cls.MOST)
        if feature == cls.width - 1 or steps == 0:
            return "missing" if steps else "0"
        low, high = _bin_edges()[steps - 1 : steps + 1]
        return f"{low:.4g} to {high:.4g}" if feature > cls.MOST else f"-{high:.4g} to -{low:.4g}"

    def encode(self, numbers: Array) -> list[Entries]:
        return [Entries(self.bins(numbers))]

    def feature_name(self, column: str, feature: int) -> str:
        return f"{column} is {self.label(feature)}"


@functools.cache
def _bin_edges() -> Array:
    return np.array([math.ldexp(math.sqrt(1 + k % 2), k // 2) - 1 for k in range(Binned.MOST + 1)])


@dataclass
class Calendar:
    """A hole, or one feature each for the month, day, weekday, hour and year."""

    first_year: int
    years: int
    has_hours: bool
    _MONTH, _DAY, _WEEKDAY, _HOUR, _YEAR = 1, 13, 44, 51, 75

    @property
    def width(self) -> int:
        return self._YEAR + self.years

    def encode(self, times: Array) -> list[Entries]:
        holes = np.isnat(times)
        hours, days, months = (times.astype(f"M8[{unit}]") for unit in "hDM")
        year = months.astype(np.int64) // 12 + 1970 - self.first_year
        fields = [
            self._DAY + (days - months).astype(np.int64),
            self._WEEKDAY + (days.astype(np.int64) + 3) % 7,  # 1970 began on a Thursday
            np.where((year >= 0) & (year < self.years), self._YEAR + year, NOTHING),
            *([self._HOUR + hours.astype(np.int64) % 24] if self.has_hours else []),
        ]
        month = np.where(holes, 0, self._MONTH + months.astype(np.int64) % 12)
        features = [month, *(np.where(holes, NOTHING, field) for field in fields)]
        return [Entries(each.astype(np.int32)) for each in features]

    def feature_name(self, column: str, feature: int) -> str:
        if feature >= self._YEAR:
            return f"{column} in {self.first_year + feature - self._YEAR}"
        if feature >= self._HOUR:
            return f"{column} at hour {feature - self._HOUR}"
        if feature >= self._WEEKDAY:
            return f"{column} on {calendar.day_name[feature - self._WEEKDAY]}"
        if feature >= self._DAY:
            return f"{column} on day {1 + feature - self._DAY}"
        return f"{column} in {calendar.month_name[feature]}" if feature else f"{column} is missing"


@dataclass
class OneHot:
    """One feature for each level, then one for a hole. Any other level has none."""

    keys: list[int]
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.keys) + 1

    @functools.cached_property
    def index(self) -> KeyIndex:
        return KeyIndex(np.array(self.keys, np.uint64))

    def encode(self, tokens: Tokens) -> list[Entries]:
        features = self.index.places(tokens.keys)
        features[tokens.keys == MISSING] = len(self.keys)
        return [Entries(features)]

    def feature_name(self, column: str, feature: int) -> str:
        return (
            f"{column}={self.levels[feature]}"
            if feature < len(self.keys)
            else f"{column} is missing"
        )


@dataclass
class Hashed:
    """Levels or words share `buckets` features; one more marks a hole. Some lend their names."""

    buckets: int
    keys: list[int]
    levels: list[str]
    words: bool

    @property
    def width(self) -> int:
        return self.buckets + 1

    def _buckets(self, keys: Array) -> Array:
        buckets = ((keys >> 32) * self.buckets >> 32).astype(np.int32)
        buckets[keys == MISSING] = self.buckets
        return buckets

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        buckets = self._buckets(np.array(self.keys, np.uint64)).tolist()
        return dict(zip(reversed(buckets), reversed(self.levels), strict=True))

    def encode(self, tokens: Tokens) -> list[Entries]:
        if tokens.rows is None:
            return [Entries(self._buckets(tokens.keys))]
        pairs = np.sort(tokens.rows.astype(np.int64) << 32 | self._buckets(tokens.keys))
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]  # a word counts once in its row
        return [Entries(pairs.astype(np.int32), rows=(pairs >> 32).astype(np.int32))]

    def feature_name(self, column: str, feature: int) -> str:
        if feature == self.buckets:
            return f"{column} is missing"
        if feature not in self._names:
            return f"{column} in bucket {feature}"
        return f"{column}{' has ' if self.words else '='}{self._names[feature]}"


ENCODERS: dict[str, type[Any]] = {
    "standardised": Standardised,
    "binned": Binned,
    "calendar": Calendar,
    "one_hot": OneHot,
    "hashed": Hashed,
}

"""The features that each kind of column has, numbered from 0 within the column."""

import calendar
import dataclasses
import functools
import math
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit.data.encoding.keys import OF_CHARACTERS, scrambled
from snugfit.memory.arrays import Array

NOTHING = -1  # in place of a feature, for a value that has none
TRUTHS = [("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")]


class Encoder(ABC):
    """The features that one field becomes. Models save each subclass's dataclass fields."""

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    def missing_feature(self) -> int:
        """The feature that marks a missing value."""
        return self.width - 1

    @abstractmethod
    def feature_name(self, column: str, feature: int) -> str: ...


def normalised(level: str) -> str:
    return unicodedata.normalize("NFKC", level).strip() if not level.isascii() else level


def _nearest(seen: list[int], values: Array) -> Array:
    """The place in `seen`, which ascends, of the one that is nearest to each value."""
    return np.searchsorted(np.add(seen[1:], seen[:-1]) / 2, values)


def number_keys(count: int) -> list[int]:
    """The keys under which bins and hours are read as categories."""
    return scrambled(np.arange(count, dtype=np.uint64)).tolist()


@dataclass
class Standardised(Encoder):
    """A number's encoder: feature 0 is its z-score, and feature 1 marks a missing value."""

    mean: float
    scale: float
    width = 2

    def feature_name(self, column: str, feature: int) -> str:
        return f"{column} is missing" if feature else column

    def shown(self, value: float) -> str:
        """Feature 0's value, as the column has it."""
        return f"{round(value + self.mean / self.scale, 12) * self.scale:.6g}"


@dataclass
class Binned(Encoder):
    """A number's encoder that is one-hot by its order of magnitude.

    There is a bin for 0, and two for each doubling of 1 + |x| on either side.

    Each that was `seen` in training is a feature, and stands for the others nearest to it. The last
    feature marks a missing value. Before version 3, a model had a feature for every bin.
    """

    MOST = 128
    MISSING_BIN = 2 * MOST + 1
    seen: list[int] = dataclasses.field(default_factory=lambda: list(range(Binned.MISSING_BIN)))

    @property
    def width(self) -> int:
        return len(self.seen) + 1

    @classmethod
    def bins(cls, numbers: Array) -> Array:
        # By comparison, since a logarithm may round either way at the edge of a bin.
        steps = np.minimum(np.searchsorted(bin_edges(), np.abs(numbers)), cls.MOST)
        signed = cls.MOST + np.where(numbers < 0, -steps, steps)
        return np.where(np.isnan(numbers), cls.MISSING_BIN, signed)

    @classmethod
    def label(cls, number: int) -> str:
        steps = abs(number - cls.MOST)
        if number == cls.MISSING_BIN or steps == 0:
            return "missing" if steps else "0"
        low, high = bin_edges()[steps - 1 : steps + 1]
        return f"{low:.4g} to {high:.4g}" if number > cls.MOST else f"-{high:.4g} to -{low:.4g}"

    def lookup(self) -> tuple[list[int], Any]:
        count = self.MISSING_BIN * bool(self.seen)
        return number_keys(count), _nearest(self.seen, np.arange(count)).tolist()

    def feature_name(self, column: str, feature: int) -> str:
        return f"{column} is {self.label([*self.seen, self.MISSING_BIN][feature])}"


@functools.cache
def bin_edges() -> Array:
    return np.array([math.ldexp(math.sqrt(1 + k % 2), k // 2) - 1 for k in range(Binned.MOST + 1)])


@dataclass
class Clock(Encoder):
    """A time of day's encoder: one feature for each hour, then one for a missing value."""

    width = 25

    def lookup(self) -> tuple[list[int], Any]:
        return number_keys(24), range(24)

    def feature_name(self, column: str, feature: int) -> str:
        return f"{column} at hour {feature}" if feature < 24 else f"{column} is missing"


@dataclass
class Calendar(Encoder):
    """A date's encoder: one-hot by month, day, weekday, hour and year, or else as missing.

    A year counts as the nearest of the `seen_years`. Before version 3, a model had none, and a year
    outside its range had no feature. With a `trend`, a last feature is the time, scaled.
    """

    first_year: int
    years: int
    has_hours: bool
    seen_years: list[int] = dataclasses.field(default_factory=list)
    trend: list[int] = dataclasses.field(default_factory=list)  # its first hour and its last
    MONTH, DAY, WEEKDAY, HOUR, YEAR = 1, 13, 44, 51, 75
    missing_feature = 0

    @property
    def width(self) -> int:
        return self.YEAR + self.years + bool(self.trend)

    @property
    def parts(self) -> list[tuple[str, int, int]]:
        """Each one's name, its first feature, and the one after its last."""
        bounds = self.MONTH, self.DAY, self.WEEKDAY, self.HOUR, self.YEAR, self.YEAR + self.years
        names = "month", "day", "weekday", "hour", "year"
        return list(zip(names, bounds, bounds[1:], strict=False))

    def trend_of(self, hours: Any) -> Any:
        first, last = self.trend
        return (2 * hours - first - last) / max(1, last - first)

    def shown(self, value: float) -> str:
        """The trend's value, as a date."""
        first, last = self.trend
        hour = np.datetime64(round((first + last + value * (last - first)) / 2), "h")
        return str(hour.astype("M8[D]"))

    def year_features(self) -> Array:
        """For the year before the first, and each up to the one after the last."""
        years = np.arange(self.first_year - 1, self.first_year + self.years + 1)
        if self.seen_years:
            return np.take(self.seen_years, _nearest(self.seen_years, years)) - years[1] + self.YEAR
        return np.array([NOTHING, *range(self.YEAR, self.YEAR + self.years), NOTHING])

    def feature_name(self, column: str, feature: int) -> str:
        if feature == self.YEAR + self.years:
            return f"{column}'s trend"
        if feature >= self.YEAR:
            return f"{column} in {self.first_year + feature - self.YEAR}"
        if feature >= self.HOUR:
            return f"{column} at hour {feature - self.HOUR}"
        if feature >= self.WEEKDAY:
            return f"{column} on {calendar.day_name[feature - self.WEEKDAY]}"
        if feature >= self.DAY:
            return f"{column} on day {1 + feature - self.DAY}"
        return f"{column} in {calendar.month_name[feature]}" if feature else f"{column} is missing"


@dataclass
class OneHot(Encoder):
    """A category's encoder: a feature for each level, then one for a missing value.

    A level that training did not have gets no feature.
    """

    keys: list[int]
    levels: list[str]  # as they were first written. Before version 6 they were normalised
    synonyms: list[list[int]] = dataclasses.field(default_factory=list)  # a key and its feature

    @property
    def width(self) -> int:
        return len(self.keys) + 1

    def lookup(self) -> tuple[list[int], Any]:
        """Keys, and the feature of each."""
        keys, features = zip(*self.synonyms, strict=True) if self.synonyms else ((), ())
        if not all(0 <= feature < len(self.keys) for feature in features):
            raise ValueError("A synonym stands for no level.")
        return [*self.keys, *keys], [*range(len(self.keys)), *features]

    def feature_name(self, column: str, feature: int) -> str:
        if feature == len(self.keys):
            return f"{column} is missing"
        return f"{column}={normalised(self.levels[feature])}"


@dataclass
class Hashed(Encoder):
    """The hashing trick: levels or words share `buckets` features. One more is for missing values.

    With `characters`, the second half of the buckets is for runs of those.
    """

    buckets: int
    keys: list[int]
    levels: list[str]
    words: bool
    characters: bool = False

    @property
    def width(self) -> int:
        return self.buckets + 1

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        buckets = self.buckets_of(np.array(self.keys, np.uint64)).tolist()
        return dict(zip(reversed(buckets), reversed(self.levels), strict=True))

    def buckets_of(self, keys: Array) -> Array:
        count = self.buckets // 2 if self.characters else self.buckets
        buckets = ((keys >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)).view(np.int64)
        return buckets + count * (keys & OF_CHARACTERS > 0) if self.characters else buckets

    def named(self) -> list[int]:
        """The features that have names."""
        return [*self._names, self.buckets]

    def feature_name(self, column: str, feature: int) -> str:
        if feature == self.buckets:
            return f"{column} is missing"
        if feature not in self._names:
            return f"{column} in bucket {feature}"
        is_run = self.characters and feature >= self.buckets // 2
        verb = " contains " if is_run else " has " if self.words else "="
        return f"{column}{verb}{normalised(self._names[feature])}"


ENCODERS: dict[str, type[Any]] = {
    "standardised": Standardised,
    "binned": Binned,
    "clock": Clock,
    "calendar": Calendar,
    "one_hot": OneHot,
    "hashed": Hashed,
}

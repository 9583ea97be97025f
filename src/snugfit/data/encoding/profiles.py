"""What one pass over a column learns: its encoder, and signs that it should not be used."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from snugfit.data.encoding.encoders import Binned, Calendar, Encoder, Hashed, OneHot, Standardised
from snugfit.data.encoding.keys import MISSING, DistinctCount, KeyIndex, Tokens, scrambled
from snugfit.data.encoding.schema import Field
from snugfit.memory.arrays import Array

ONE_HOT_LEVELS = 10_000  # a column with more is hashed
NAMED_LEVELS = 2000  # of a hashed column, the first seen, which are mostly the frequent ones
ID_SHARE = 0.9  # of distinct values, allowing for the error of the count
LEAST_ROWS_TO_FLAG = 50


class Profile(ABC):
    def __init__(self) -> None:
        self.rows = self.holes = 0

    @abstractmethod
    def add(self, read: Any, classes: Array | None) -> None:
        """`classes` is 0 for the rows that have the first label seen, and 1 for the rest."""

    def merge(self, later: Self, *, swapped: bool) -> None:
        """As if its rows had been added here. `swapped`: it saw another label first."""
        self.rows += later.rows
        self.holes += later.holes

    @abstractmethod
    def encoder(self, buckets_per_level: float) -> Encoder: ...

    @abstractmethod
    def summary(self) -> str: ...

    @property
    def entries(self) -> int:
        return self.rows

    @property
    def hashed_levels(self) -> int:
        return 0

    @property
    def looks_like_id(self) -> bool:
        return False

    @property
    def gives_away_target(self) -> bool:
        return False


def profile_for(field: Field) -> Profile:
    if field.kind in ("numeric", "bin"):
        return NumberProfile(binned=field.kind == "bin")
    return TimeProfile() if field.kind == "date" else LevelProfile(words=field.kind == "text")


class NumberProfile(Profile):
    def __init__(self, *, binned: bool) -> None:
        super().__init__()
        self._binned = binned
        self._mean = self._squares = 0.0  # squared deviations, merged as Chan et al. do
        self._lows, self._highs = [math.inf] * 2, [-math.inf] * 2  # by class
        self._whole_numbers: DistinctCount | None = DistinctCount()

    def add(self, numbers: Array, classes: Array | None) -> None:
        before, present = self.rows - self.holes, ~np.isnan(numbers)
        self.rows += numbers.size
        self.holes += numbers.size - int(present.sum())
        for kind in (0, 1):
            among = numbers[present if classes is None else present & (classes == kind)]
            self._lows[kind] = min(self._lows[kind], float(among.min(initial=math.inf)))
            self._highs[kind] = max(self._highs[kind], float(among.max(initial=-math.inf)))
        if not (numbers := numbers[present]).size:
            return
        mean = float(numbers.mean())
        self._pool(before, numbers.size, mean, float(((numbers - mean) ** 2).sum()))
        if self._whole_numbers:
            self._whole_numbers.add(scrambled(numbers.view(np.uint64)))
            if (numbers % 1).any() or self._whole_numbers.estimate < self.rows / 2:
                self._whole_numbers = None

    def merge(self, later: Self, *, swapped: bool) -> None:
        if count := later.rows - later.holes:
            self._pool(self.rows - self.holes, count, later._mean, later._squares)
        super().merge(later, swapped=swapped)
        order = -1 if swapped else 1
        self._lows = list(map(min, self._lows, later._lows[::order]))
        self._highs = list(map(max, self._highs, later._highs[::order]))
        if self._whole_numbers and later._whole_numbers:
            self._whole_numbers.merge(later._whole_numbers)
        else:
            self._whole_numbers = None

    def _pool(self, before: int, count: int, mean: float, squares: float) -> None:
        share = count / (before + count)
        self._squares += squares + (mean - self._mean) ** 2 * before * share
        self._mean += (mean - self._mean) * share

    def encoder(self, buckets_per_level: float) -> Encoder:
        if self._binned:
            return Binned()
        low, high = min(self._lows), max(self._highs)
        if not low < high:
            return Standardised(low if low == high else 0.0, 1.0)
        return Standardised(self._mean, math.sqrt(self._squares / (self.rows - self.holes)) or 1.0)

    def summary(self) -> str:
        if self.rows == self.holes:
            return "empty"
        return f"{min(self._lows):.6g} to {max(self._highs):.6g}, mean {self._mean:.6g}"

    @property
    def looks_like_id(self) -> bool:
        distinct = self._whole_numbers.estimate if self._whole_numbers else 0
        # Among few rows, prices and times are all distinct too, but they are not packed closely.
        packed = max(self._highs) - min(self._lows) < 10 * self.rows or self.rows > 100_000
        return distinct >= ID_SHARE * self.rows and packed

    @property
    def gives_away_target(self) -> bool:
        both_classes = all(map(math.isfinite, self._lows)) and self.holes < self.rows / 2
        return both_classes and max(self._lows) > min(self._highs)


class TimeProfile(Profile):
    def __init__(self) -> None:
        super().__init__()
        self._range: list[np.datetime64] = []
        self._has_hours = False

    def add(self, times: Array, classes: Array | None) -> None:
        present = times[~np.isnat(times)]
        self.rows += times.size
        self.holes += times.size - present.size
        if present.size:
            ends = [*self._range, present.min(), present.max()]
            self._range = [min(ends), max(ends)]
            self._has_hours |= bool((present.astype(np.int64) % 24).any())

    def merge(self, later: Self, *, swapped: bool) -> None:
        super().merge(later, swapped=swapped)
        if ends := self._range + later._range:
            self._range = [min(ends), max(ends)]
        self._has_hours |= later._has_hours

    def encoder(self, buckets_per_level: float) -> Encoder:
        first, last = [int(end.astype("M8[Y]").astype(int)) + 1970 for end in self._range] or (
            0,
            -1,
        )
        return Calendar(first, last - first + 1, self._has_hours)

    def summary(self) -> str:
        return " to ".join(str(end.astype("M8[D]")) for end in self._range) or "empty"

    @property
    def entries(self) -> int:
        return self.holes + (self.rows - self.holes) * (4 + self._has_hours)


class LevelProfile(Profile):
    def __init__(self, *, words: bool = False, most_levels: int = ONE_HOT_LEVELS) -> None:
        super().__init__()
        self._words, self._most_levels = words, most_levels
        self._entries = 0
        self.keys = np.empty(0, np.uint64)
        self.levels: list[str] = []
        self._index = KeyIndex(self.keys)
        self._classes_seen = np.zeros((most_levels + 1, 2), bool)  # the last is for holes
        self.overflow: DistinctCount | None = None  # once there are too many levels to list

    def add(self, tokens: Tokens, classes: Array | None) -> None:
        keys = tokens.keys
        self.rows += keys.size if tokens.rows is None else int(tokens.rows.max(initial=-1)) + 1
        self.holes += keys.size - int(np.count_nonzero(keys))
        self._entries += keys.size
        places = self._placed(tokens)
        if places is not None and classes is not None and not self._words:
            self._classes_seen[places, classes] = True

    def merge(self, later: Self, *, swapped: bool) -> None:
        super().merge(later, swapped=swapped)
        self._entries += later._entries
        places = self._placed(Tokens(later.keys, later.levels.__getitem__))
        if later.overflow:
            if not self.overflow:
                self._overflow(Tokens(later.keys, str), np.empty(0, np.int64))
            assert self.overflow is not None
            self.overflow.merge(later.overflow)
        elif places is not None:
            seen = later._classes_seen[[*range(places.size), -1], :: -1 if swapped else 1]
            self._classes_seen[[*places.tolist(), -1]] |= seen

    def _placed(self, tokens: Tokens) -> Array | None:
        """Their places among the levels, which grow to hold them. None once there are too many."""
        keys = tokens.keys
        if self.overflow:
            self.overflow.add(keys)
            return None
        places = self._index.places(keys)
        if (unknown := np.flatnonzero((places < 0) & (keys != MISSING))).size:
            firsts = np.sort(unknown[np.unique(keys[unknown], return_index=True)[1]])
            if self.keys.size + firsts.size > self._most_levels:
                self._overflow(tokens, firsts)
                return None
            self._list(tokens, firsts)
            self._index = KeyIndex(self.keys)
            places = self._index.places(keys)
        return places

    def _list(self, tokens: Tokens, firsts: Array) -> None:
        self.keys = np.append(self.keys, tokens.keys[firsts])
        self.levels += [tokens.name(first)[:200] for first in firsts.tolist()]

    def _overflow(self, tokens: Tokens, firsts: Array) -> None:
        self.overflow = DistinctCount()
        self.overflow.add(np.append(self.keys, tokens.keys))
        self._list(tokens, firsts[: max(0, NAMED_LEVELS - self.keys.size)])
        self.keys, self.levels = self.keys[:NAMED_LEVELS].copy(), self.levels[:NAMED_LEVELS]
        self._index = KeyIndex(self.keys[:0])

    def sorted_levels(self) -> tuple[list[int], list[str]]:
        """In an order that does not depend on the order of the rows."""
        order = sorted(
            range(len(self.levels)), key=lambda k: (self.levels[k].lower(), self.levels[k])
        )
        return self.keys[order].tolist(), [self.levels[k] for k in order]

    def encoder(self, buckets_per_level: float) -> Encoder:
        if not self.hashed_levels:
            return OneHot(*self.sorted_levels())
        buckets = math.ceil(buckets_per_level * self.hashed_levels)
        return Hashed(buckets, self.keys.tolist(), self.levels, self._words)

    def summary(self) -> str:
        count = f"{'about ' * bool(self.overflow)}{self._distinct:,}"
        what = "words" if self._words else "levels"
        return f"{count} {what}, {'hashed' if self.hashed_levels else 'one-hot'}"

    @property
    def _distinct(self) -> int:
        return self.overflow.estimate if self.overflow else self.keys.size

    @property
    def entries(self) -> int:
        return self._entries

    @property
    def hashed_levels(self) -> int:
        # A small vocabulary gets as many buckets as a larger one, so that its words rarely meet.
        return max(self._distinct, ONE_HOT_LEVELS) if self.overflow or self._words else 0

    @property
    def looks_like_id(self) -> bool:
        return not self._words and self._distinct >= ID_SHARE * self.rows

    @property
    def gives_away_target(self) -> bool:
        seen = self._classes_seen
        pure = seen.any(axis=0).all() and not seen.all(axis=1).any()
        return bool(pure and not self.overflow and self.keys.size <= self.rows / 10)

"""What one pass learns of a table's fields: their encoders, and signs of an id or a leak."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding import texts
from snugfit.data.encoding.encoders import (
    TRUTHS,
    Binned,
    Calendar,
    Clock,
    Encoder,
    Hashed,
    OneHot,
    Standardised,
    normalised,
    number_keys,
)
from snugfit.data.encoding.keys import MISSING, Names, Tokens, is_missing
from snugfit.data.encoding.levels import Levels
from snugfit.data.encoding.moments import RunningMoments
from snugfit.data.encoding.rows import ParsedRows
from snugfit.data.encoding.schema import OFFSETS, Field
from snugfit.data.encoding.sketches import SmallestKeys
from snugfit.data.encoding.values import ParsedFields
from snugfit.data.tables.date_formats import typed_times
from snugfit.memory.arrays import Array

ONE_HOT_LEVELS = 10_000  # by default, a column with more is hashed
NAMED_LEVELS = 2000  # of a hashed column, the first seen, which are mostly the frequent ones
NAMED_NGRAMS = 30_000  # the same, of a text with n-grams or TF-IDF
ID_SHARE = 0.9  # of distinct values, allowing for the error of the count
_NAMED_LEVEL_BYTES, _LEVEL_BYTES = 130, 60
# From about 1950 or 1990 to 2070: Excel's days, 20240131, and Unix's seconds and milliseconds.
_DATES_AS_NUMBERS = (18e3, 62e3), (195e5, 207e5), (6e8, 3.2e9), (6e11, 3.2e12)
_LATEST = np.iinfo(np.int64).max


class FieldProfile(NamedTuple):
    """One field's statistics, its encoder, and whether it looks like an id or a leak."""

    encoder: Callable[[float], Encoder]  # given the buckets for each level, if it is hashed
    summary: str
    missing: int
    entries: int
    hashed_levels: int = 0
    looks_like_id: bool = False
    leaks_target: bool = False
    may_be_timestamps: bool = False  # whether its numbers all lie where dates as numbers do
    single_levels: int = 0  # that only one row has, or a bound on that
    range: tuple[float, float] | None = None


class Vocabulary:
    """The levels of some fields, and for those with too many to list, about how many."""

    def __init__(self, fields: int, most: int = ONE_HOT_LEVELS, named: int = NAMED_LEVELS) -> None:
        """A field with over `most` levels keeps the names of the first `named`."""
        self.levels, self.smallest, self.named = Levels(fields, most), SmallestKeys(fields), named

    def add(self, tokens: Tokens, names: Names, classes: Array | None = None) -> Array:
        codes = self.levels.add(tokens, names, classes)
        self._follow_the_overflowed()
        self.smallest.add(tokens)
        return codes

    def merge(self, later: "Vocabulary", *, swapped: bool) -> None:
        self.levels.merge(later.levels, swapped=swapped)
        self._follow_the_overflowed()
        self.smallest.add(later.levels.by_field()[0])
        self.smallest.merge(later.smallest)

    @property
    def listing_bytes(self) -> int:
        named = int(np.where(self.levels.overflowed, self.named, self.levels.counts).sum())
        return _NAMED_LEVEL_BYTES * named + _LEVEL_BYTES * self.levels.size

    def _follow_the_overflowed(self) -> None:
        fields = np.flatnonzero(self.levels.overflowed)
        if (fields := fields[~self.smallest.follows(fields)]).size:
            self.smallest.follow(fields)
            self.smallest.add(self.levels.keys_of(fields))


class FeatureProfiler:
    """Gathers the statistics of all of a table's features, batch by batch."""

    def __init__(self, fields: int, has_ngrams: bool, max_levels: int | None) -> None:
        self.rows, words = 0, NAMED_NGRAMS if has_ngrams else ONE_HOT_LEVELS
        self.categories = Vocabulary(fields, max_levels or ONE_HOT_LEVELS)
        self._words = Vocabulary(fields, words, words)
        self._numbers = RunningMoments(fields)
        self._present = np.zeros(fields, int)  # words, or dates
        self._missing_texts = np.zeros(fields, int)
        self._earliest, self._latest = np.full(fields, _LATEST), np.full(fields, -_LATEST)
        self._has_hours = np.zeros(fields, bool)
        self._years: set[tuple[int, int]] = set()  # each with its field

    def add(self, rows: ParsedRows, classes: Array) -> Array:
        """Count a batch, and return its keys' codes. `classes` is 0 for the first label, or 1."""
        kinds, keys, numbers, dates, words = rows.values
        self.rows += rows.batch.size
        self._numbers.add(numbers, kinds.numbers, classes)
        if dates.size:
            self._add_dates(dates, kinds.dates)
        for tokens, names in zip(words, rows.word_names, strict=True):
            self._words.add(tokens, names)
            missing = np.diff(np.flatnonzero(tokens.keys == MISSING).searchsorted(tokens.bounds))
            self._missing_texts[tokens.fields] += missing - rows.batch.size  # see `_of_words`
            self._present[tokens.fields] += np.diff(tokens.bounds) - missing
        codes = self.categories.add(Tokens.of_matrix(keys, kinds.keys), rows.names, classes)
        return codes.reshape(keys.shape)

    def growth_bytes(self, values: ParsedFields) -> int:
        """What adding these may allocate at once."""
        words = sum(each.keys.size for each in values.words)
        of_categories = self.categories.levels.growth_bytes(values.keys.size)
        return of_categories + self._words.levels.growth_bytes(words)

    @property
    def listing_bytes(self) -> int:
        """What `columns` takes, with its encoders."""
        return self.categories.listing_bytes + self._words.listing_bytes

    def _add_dates(self, dates: Array, fields: Array) -> None:
        present, hours = ~np.isnat(dates), dates.view(np.int64)
        self._present[fields] += present.sum(axis=1)
        np.minimum.at(self._earliest, fields, hours.min(1, where=present, initial=_LATEST))
        np.maximum.at(self._latest, fields, hours.max(1, where=present, initial=-_LATEST))
        self._has_hours[fields] |= (hours % 24).any(axis=1, where=present)
        pairs = (dates.astype("M8[Y]").view(np.int64) * fields.size)[present] + present.nonzero()[0]
        years, places = np.divmod(np.unique(pairs), fields.size)
        self._years.update(zip(fields[places].tolist(), (years + 1970).tolist(), strict=True))

    def merge(self, later: "FeatureProfiler", *, swapped: bool) -> None:
        """Add the statistics of later rows. `swapped`: those began with another label."""
        self.rows += later.rows
        self.categories.merge(later.categories, swapped=swapped)
        self._words.merge(later._words, swapped=swapped)
        self._numbers.merge(later._numbers, swapped=swapped)
        self._present += later._present
        self._missing_texts += later._missing_texts
        self._earliest = np.minimum(self._earliest, later._earliest)
        self._latest = np.maximum(self._latest, later._latest)
        self._has_hours |= later._has_hours
        self._years |= later._years

    def columns(self, fields: list[Field]) -> Iterator[FieldProfile]:
        categories, words = _levels_by_field(self.categories), _levels_by_field(self._words)
        years: dict[int, list[int]] = {}
        for number, year in sorted(self._years):
            years.setdefault(number, []).append(year)
        for number, field in enumerate(fields):
            if field.kind == "numeric":
                yield self._of_numbers(number)
            elif field.kind in OFFSETS:
                yield FieldProfile(lambda _: Standardised(0.0, 1.0), "", 0, self.rows)
            elif field.kind == "date":
                yield self._of_dates(number, years.get(number, []), field.trend)
            elif field.kind == "text":
                yield self._of_words(number, words(number), bool(field.char_ngrams))
            else:
                yield self._of_categories(number, categories(number), field.kind)

    def _of_numbers(self, field: int) -> FieldProfile:
        own, rows = self._numbers.of(field), self.rows
        summary = f"{own.low:.6g} to {own.high:.6g}, mean {own.mean:.6g}" if own.count else "empty"
        span, least = own.high - own.low + 1, ID_SHARE * rows
        # Among few rows, prices and times are all distinct too, but they are not packed closely.
        is_packed = least <= span and (span < 10 * rows or rows > 100_000)
        is_id, distinct = own.is_whole and own.count >= least, self._numbers.whole_numbers.estimate
        is_id = is_id and (own.rises or (is_packed and distinct(field) >= least))
        leaks = own.separates_classes and own.count > rows / 2
        is_time = any(low <= own.low <= own.high <= high for low, high in _DATES_AS_NUMBERS)
        signs = is_id, leaks, is_time
        column = FieldProfile(lambda _: own.encoder(), summary, rows - own.count, rows, 0, *signs)
        return column._replace(range=(own.low, own.high) if own.count else None)

    def _of_dates(self, field: int, years: list[int], has_trend: bool) -> FieldProfile:
        present, has_hours = int(self._present[field]), bool(self._has_hours[field])
        ends = np.array(
            [int(self._earliest[field]), int(self._latest[field])] if years else [], "M8[h]"
        )
        first, last = (years[0], years[-1]) if years else (0, -1)
        trend = ends.view(np.int64).tolist() if has_trend else []
        return FieldProfile(
            lambda _: Calendar(first, last - first + 1, has_hours, years, trend),
            " to ".join(map(str, ends.astype("M8[D]"))) or "empty",
            self.rows - present,
            self.rows + present * (3 + has_hours + has_trend),
        )

    def _of_words(self, field: int, own: "_FieldLevels", characters: bool) -> FieldProfile:
        missing = self.rows + int(self._missing_texts[field])
        # A small vocabulary gets as many buckets as a larger one, so that its words rarely meet.
        levels, entries = max(own.distinct, ONE_HOT_LEVELS), missing + int(self._present[field])
        summary = f"{own.count} words, hashed"
        hashed = partial(own.hashed, levels, True, characters)
        return FieldProfile(hashed, summary, missing, entries, levels)

    def _of_categories(self, field: int, own: "_FieldLevels", kind: str) -> FieldProfile:
        rows, is_id = self.rows, kind == "categorical" and own.distinct >= ID_SHARE * self.rows
        # Beside true nulls, a word such as "None" is a level. Without them, it stands for one.
        has_nulls = not (own.overflowed or own.keys.all())
        is_null = own.keys == MISSING if has_nulls else is_missing(own.keys)
        missing = int(own.rows[is_null].sum() + self.categories.levels.late_missing[field])
        if own.overflowed:
            levels, summary = max(own.distinct, ONE_HOT_LEVELS), f"{own.count} levels, hashed"
            hashed = partial(own.hashed, levels, False, False)
            return FieldProfile(
                hashed, summary, missing, rows, levels, is_id, single_levels=own.distinct
            )
        first, other = own.rows.T
        leaks = own.distinct <= rows / 10 and not np.minimum(first, other).any()
        leaks = leaks and first.any() and other.any()
        keys = own.keys[~is_null]
        encoder: Encoder = Clock()
        summary = f"{keys.size} hours"
        if kind == "bin":
            every_bin = np.array(number_keys(Binned.MISSING_BIN), np.uint64)
            encoder = Binned(np.flatnonzero(np.isin(every_bin, keys)).tolist())
            summary = f"{keys.size} bins"
        elif kind != "time":
            names = list(itertools.compress(own.names.to_pylist(), ~is_null))
            encoder = one_hot(keys.tolist(), names)
            encoder.synonyms = _synonyms(encoder.levels) if kind == "categorical" else []
            summary = f"{keys.size:,} levels, one-hot"
        column = FieldProfile(lambda _: encoder, summary, missing, rows, 0, is_id, bool(leaks))
        return column._replace(single_levels=int((first + other == 1).sum()))


class _FieldLevels(NamedTuple):
    """One field's levels, in the order that they were seen."""

    keys: Array
    names: Any
    rows: Array  # of each class
    distinct: int
    overflowed: bool
    named: int  # how many keep their names, if it has overflowed

    @property
    def count(self) -> str:  # type: ignore[override]
        return f"{'about ' * self.overflowed}{self.distinct:,}"

    def hashed(self, levels: int, words: bool, characters: bool, per_level: float) -> Hashed:
        named = np.flatnonzero(~is_missing(self.keys))[: self.named if self.overflowed else None]
        keys, names = self.keys[named].tolist(), self.names.take(named).to_pylist()
        return Hashed(math.ceil(per_level * levels), keys, names, words, characters)


def _levels_by_field(vocabulary: Vocabulary) -> Callable[[int], _FieldLevels]:
    levels = vocabulary.levels
    (keys, _, bounds, _), codes, names = levels.by_field()
    rows, overflowed = levels.rows[codes], levels.overflowed.tolist()

    def of(field: int) -> _FieldLevels:
        own, is_over = slice(*bounds[field : field + 2].tolist()), overflowed[field]
        distinct = vocabulary.smallest.estimate(field) if is_over else int(levels.counts[field])
        return _FieldLevels(keys[own], names[own], rows[own], distinct, is_over, vocabulary.named)

    return of


def one_hot(keys: list[int], levels: list[str]) -> OneHot:
    """In an order that does not depend on the order of the rows."""
    names = list(map(normalised, levels))
    order = sorted(range(len(levels)), key=lambda k: (names[k].lower(), names[k]))
    return OneHot([keys[k] for k in order], [levels[k] for k in order])


def _synonyms(levels: list[str]) -> list[list[int]]:
    """Other keys for the same levels: typed times of day, and 1 or yes for true."""
    if levels and all(map(typed_times, levels)):
        places = {word: k for k, level in enumerate(levels) for word in typed_times(level)}
        words = sorted(places.keys() - set(levels))
        keys = texts.keys_of(words, keep_case=True).tolist()
        return [[key, places[word]] for key, word in zip(keys, words, strict=True)]
    sides = [next((x for x in TRUTHS if level.lower() in x), None) for level in levels[:3]]
    if not all(sides) or len(set(sides)) < len(levels):
        return []
    return [[key, place] for place, side in enumerate(sides) for key in _spellings(side)]


@functools.cache
def _spellings(words: tuple[str, ...]) -> list[int]:
    cased = {spelled for word in words for spelled in (word, word.title(), word.upper())}
    return texts.keys_of(sorted(cased), keep_case=True).tolist()

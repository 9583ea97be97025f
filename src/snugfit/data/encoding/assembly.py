"""From a batch's values to rows of features, by an encoding."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding.encoders import NOTHING, Calendar, Hashed
from snugfit.data.encoding.hashing import high_bits, salted, slot_of, table_for
from snugfit.data.encoding.keys import GOLDEN, MISSING, Tokens
from snugfit.data.encoding.schema import Encoding
from snugfit.data.encoding.values import FieldsByKind, ParsedFields
from snugfit.data.rows import Rows
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact_kernel, inlined

_ONE, _HALF = np.uint64(1), np.uint64(32)


class _Lookup(NamedTuple):
    """The arrays in which kernels look up the feature of a category's key."""

    starts: Array  # each field's first feature, and then the number of features
    buckets: Array  # of each field, or 0 unless it is hashed
    table: Array
    keys: Array  # of the other fields' levels, salted
    features: Array  # of those


class RowEncoder:
    """Applies an encoding to batches, turning `ParsedFields` into sparse rows of features."""

    def __init__(self, encoding: Encoding) -> None:
        self.kinds, encoders = FieldsByKind.of(encoding.fields), encoding.encoders
        starts = np.array(encoding.starts)
        buckets = np.array([x.buckets if isinstance(x, Hashed) else 0 for x in encoders], np.uint64)
        keys, features, counts = [], [], np.zeros(len(encoders), int)
        for field in sorted(self.kinds.keys[buckets[self.kinds.keys] == 0].tolist()):
            own_keys, own_features = encoders[field].lookup()
            keys += own_keys
            features += own_features
            counts[field] = len(own_keys)
        owners = np.arange(counts.size).repeat(counts)
        listed = np.array(keys, np.uint64) + owners.astype(np.uint64) * GOLDEN
        numbered = (starts[owners] + features).astype(np.int32)
        self._lookup = _Lookup(starts, buckets, table_for(listed, listed.size), listed, numbered)
        numeric: list[Any] = [encoders[field] for field in self.kinds.numbers]
        self._means, self._scales = np.reshape(
            [(x.mean, x.scale) for x in numeric], (-1, 2, 1)
        ).swapaxes(0, 1)
        calendars: list[Any] = [encoders[field] for field in self.kinds.dates]
        self._calendars = np.reshape(
            [(x.first_year, x.years, x.has_hours) for x in calendars], (-1, 3, 1)
        ).swapaxes(0, 1)
        self._trends = [(k, x) for k, x in enumerate(calendars) if x.trend]
        self._fields, self._encoders = encoding.fields, encoders
        self._years = np.concatenate([[], *(x.year_features() for x in calendars)]).astype(int)

    def features_of(self, tokens: Tokens) -> Array:
        """The feature of each key, or NOTHING."""
        _find(*tokens[:3], self._lookup, features := np.empty(tokens.keys.size, np.int32))
        return features

    def features_of_codes(self, codes: Array, is_hashed: Array, of_code: Array) -> Array:
        """The features of the codes that `Levels.add` returned for each of `kinds.keys`."""
        features = np.empty(codes.shape, np.int32)
        _decode(codes, self.kinds.keys, is_hashed, of_code, self._lookup, features)
        return features

    def rows(self, values: ParsedFields, keyed: Array) -> Rows:
        """The sparse rows, each beginning with its numbers. `keyed` has the keys' features."""
        starts, size = self._lookup.starts, keyed.shape[1]
        missing = np.isnan(values.numbers)
        numbers = np.where(missing, 1, (values.numbers - self._means) / self._scales)
        groups = [(starts[self.kinds.numbers, np.newaxis] + missing).astype(np.int32), keyed]
        for place, calendar in self._trends:
            field, times = self.kinds.dates[place], values.dates[place : place + 1]
            groups.insert(-1, np.full(times.shape, starts[field + 1] - 1))
            groups[-2][np.isnat(times)] = starts[field]
            trend = np.where(np.isnat(times), 1, calendar.trend_of(times.astype(float)))
            numbers = np.vstack([numbers, trend])
        groups += self._of_dates(values.dates) if values.dates.size else []
        features = (
            keyed if sum(map(len, groups)) == len(keyed) else np.vstack(groups, dtype=np.int32)
        )
        words, frequencies = self._of_words(values.words)
        has_values = bool(numbers.size or frequencies.size)
        count = np.count_nonzero(features != NOTHING) + words.size
        out = Rows(
            np.zeros(size + 1, int),
            np.empty(count + 1, np.uint32),
            np.ones(count * has_values),
        )
        _interleave(features, np.ascontiguousarray(numbers), words, frequencies, out)
        return Rows(out.offsets, out.indices[:count], out.values if has_values else None)  # type: ignore[index]

    def _of_dates(self, times: Array) -> list[Array]:
        starts, (first_years, years, has_hours) = self._lookup.starts, self._calendars
        starts, missing = starts[self.kinds.dates, np.newaxis], np.isnat(times)
        days = times.astype("M8[D]")
        months = days.astype("M8[M]")
        year, month = np.divmod(months.view(np.int64), 12)
        firsts = (years + 2).cumsum(axis=0) - years - 2
        others = (
            Calendar.DAY + (days - months).view(np.int64),
            Calendar.WEEKDAY + (days.view(np.int64) + 3) % 7,  # 1970 began on a Thursday
            self._years[firsts + (year + 1971 - first_years).clip(0, years + 1)],
            np.where(has_hours, Calendar.HOUR + times.view(np.int64) % 24, NOTHING),
        )
        months = starts + np.where(missing, 0, Calendar.MONTH + month)
        for place, _ in self._trends:  # whose own entry marks a missing value
            months[place, missing[place]] = NOTHING
        return [
            months,
            *(np.where(missing | (each == NOTHING), NOTHING, starts + each) for each in others),
        ]

    def _of_words(self, words: list[Tokens]) -> tuple[Array, Array]:
        """Rows' numbers with a feature in the low half, once each. For TF-IDF, also values."""
        pairs = [x.rows.astype(np.int64) << 32 | self._of_tokens(x) for x in words]  # type: ignore[union-attr]
        (ordered := np.concatenate([np.empty(0, np.int64), *pairs])).sort()
        is_first = np.append(True, ordered[1:] != ordered[:-1])[: ordered.size]
        distinct = ordered[is_first]
        if not any(self._fields[field].tfidf for field in self.kinds.words):
            return distinct, np.empty(0)
        counts = np.diff(np.flatnonzero(is_first), append=ordered.size)
        return distinct, 1 + np.log(counts, dtype=np.float32).astype(float)

    def _of_tokens(self, tokens: Tokens) -> Array:
        features = self.features_of(tokens)
        for field, start, end in zip(tokens.fields, tokens.bounds, tokens.bounds[1:], strict=False):
            if isinstance(encoder := self._encoders[field], Hashed) and encoder.characters:
                keys = tokens.keys[start:end]
                buckets = self._lookup.starts[field] + encoder.buckets_of(keys)
                np.copyto(features[start:end], buckets, "unsafe", keys != MISSING)
        return features


def realigned(values: ParsedFields, kinds: FieldsByKind) -> ParsedFields:
    """The values regrouped by the final `kinds`.

    A batch may have been read while some fields were still empty, and so taken for categories.
    """
    was, size = values.kinds, values.keys.shape[1]
    if was.keys.size == kinds.keys.size and (was.keys == kinds.keys).all():
        return values
    late = np.setdiff1d(kinds.words, was.words)
    missing = Tokens.of_matrix(np.full((late.size, size), MISSING, np.uint64), late)
    return ParsedFields(
        kinds,
        values.keys[places_in(was.keys, kinds.keys)],
        _widened(values.numbers, was.numbers, kinds.numbers, np.nan),
        _widened(values.dates, was.dates, kinds.dates, "NaT"),
        [*values.words, missing._replace(rows=np.tile(np.arange(size), late.size))],
    )


def places_in(fields: Array, some: Array) -> Array:
    return (order := fields.argsort())[fields.searchsorted(some, sorter=order)]


def _widened(matrix: Array, fields: Array, all_fields: Array, if_missing: Any) -> Array:
    wide = np.full((all_fields.size, matrix.shape[1]), if_missing, matrix.dtype)
    wide[all_fields.searchsorted(fields)] = matrix
    return wide


@inlined
def _bucket(bits: Any, field: Any, lookup: Any) -> Any:
    buckets = lookup.buckets[field]
    return lookup.starts[field] + np.int64(bits * buckets >> _HALF if bits else buckets)


@exact_kernel
def _find(keys: Array, fields: Array, bounds: Array, lookup: Any, out: Array) -> None:
    for place in range(fields.size):
        field, own = fields[place], keys[bounds[place] : bounds[place + 1]]
        features, if_missing = out[bounds[place] :], lookup.starts[field + 1] - 1
        if lookup.buckets[field]:
            for at in range(own.size):
                features[at] = _bucket(np.uint64(high_bits(own[at])), field, lookup)
            continue
        for at in range(own.size):
            level = lookup.table[slot_of(lookup.table, lookup.keys, salted(own[at], field))]
            unknown = NOTHING if own[at] & _ONE else if_missing
            features[at] = lookup.features[level] if level >= 0 else unknown


@exact_kernel
def _decode(
    codes: Array, fields: Array, is_hashed: Array, of_code: Array, lookup: Any, out: Array
) -> None:
    for place in range(fields.size):
        if is_hashed[place]:
            for row in range(codes.shape[1]):
                out[place, row] = _bucket(np.uint64(codes[place, row]), fields[place], lookup)
        else:
            for row in range(codes.shape[1]):
                out[place, row] = of_code[codes[place, row]]


@exact_kernel
def _interleave(
    features: Array, numbers: Array, words: Array, frequencies: Array, out: Rows
) -> None:
    """The first rows of `features` have the values `numbers`. The indices need one to spare."""
    offsets, indices, values = out
    at = word = np.uint64(0)
    for row in range(offsets.size - 1):
        for place in range(len(numbers)):
            values[at + np.uint64(place)] = numbers[place, row]  # type: ignore[index]
        for place in range(len(features)):
            indices[at] = features[place, row]  # type: ignore[index]
            at += np.uint64(features[place, row] != NOTHING)
        while word < words.size and words[word] >> 32 == row:
            indices[at] = words[word]  # type: ignore[index]
            if frequencies.size:
                values[at] = frequencies[word]  # type: ignore[index]
            at, word = at + _ONE, word + _ONE
        offsets[row + 1] = at

"""For each kind of field, how one row's values become its features."""

import bisect
import math
import struct
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np

from snugfit.data.encoding import conventions
from snugfit.data.encoding.encoders import NOTHING, Binned, Calendar, Hashed, bin_edges
from snugfit.data.encoding.schema import Field
from snugfit.data.records.cells import CellReader, combined, scrambled
from snugfit.data.records.words import bucket_counts
from snugfit.data.tables.cell_format import CellError
from snugfit.runtime.messages import warn

Record = Mapping[Any, Any]
Entries = dict[int, float]  # a row's value for each of its features

_EPOCH = datetime(1970, 1, 1).toordinal()


def part_key(part: Field, value: Any, cells: CellReader) -> int:
    """The key of one column of a cross."""
    number: int | None
    if part.kind == "categorical":
        return key if (key := cells.key(value)) & 1 else 0
    if part.kind == "bin":
        number = _bin_of(cells.number(value, part.unit))
    elif part.kind == "time":
        number = cells.hour(value)
    elif part.kind == "date":
        number = time.toordinal() - _EPOCH if (time := cells.date(value, part.unit)) else None
    else:
        amount = cells.number(value, part.unit) + 0.0
        number = None if math.isnan(amount) else int.from_bytes(struct.pack(">d", amount))
    return 0 if number is None else scrambled(number % 2**64)


def _bin_of(number: float) -> int:
    if math.isnan(number):
        return Binned.MISSING_BIN
    steps = min(bisect.bisect_left(bin_edges(), abs(number)), Binned.MOST)
    return Binned.MOST + (steps if number > 0 else -steps)


class FieldEncoder:
    """Adds one field's features to a row. There is a subclass for each kind of field."""

    def __init__(self, field: Field, encoder: Any, start: int, cells: CellReader) -> None:
        self.field, self._encoder, self._start, self._cells = field, encoder, start, cells
        self._missing_feature = start + encoder.missing_feature

    def add(self, record: Record, entries: Entries) -> None:
        raise NotImplementedError


class _Number(FieldEncoder):
    """Encodes a number as its z-score."""

    def add(self, record: Record, entries: Entries) -> None:
        number = self._cells.number(record[self.field.name], self.field.unit)
        if number == number:
            entries[self._start] = (number - self._encoder.mean) / self._encoder.scale
        else:
            entries[self._missing_feature] = 1.0


class _OffsetField(FieldEncoder):
    """Encodes an offset as it is, or an exposure as its logarithm."""

    def add(self, record: Record, entries: Entries) -> None:
        number = self._cells.number(record[self.field.name], self.field.unit)
        is_exposure = self.field.kind == "exposure"
        if not number > (0 if is_exposure else -math.inf):
            raise CellError(f"which is no {self.field.kind}" + " above 0" * is_exposure)
        entries[self._start] = math.log(number) if is_exposure else number


class _DateField(FieldEncoder):
    """Encodes a date by its month, day, weekday, hour, year and trend."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._years = self._encoder.year_features().tolist()

    def add(self, record: Record, entries: Entries) -> None:
        field, calendar, start = self.field, self._encoder, self._start
        if not (time := self._cells.date(value := record[field.name], field.unit)):
            entries[self._missing_feature] = 1.0
            return
        is_moved = field.unit and not isinstance(value, str)
        if not is_moved and (warning := conventions.time_zone_warning(field, str(value))):
            warn(warning)
        entries[start + Calendar.MONTH + time.month - 1] = 1.0
        entries[start + Calendar.DAY + time.day - 1] = 1.0
        entries[start + Calendar.WEEKDAY + time.weekday()] = 1.0
        if calendar.has_hours:
            entries[start + Calendar.HOUR + time.hour] = 1.0
        year = self._years[min(max(time.year + 1 - calendar.first_year, 0), calendar.years + 1)]
        if year != NOTHING:
            entries[start + year] = 1.0
        if calendar.trend:
            hours = 24 * (time.toordinal() - _EPOCH) + time.hour
            entries[start + calendar.width - 1] = calendar.trend_of(hours)


class _Text(FieldEncoder):
    """Encodes a text by which hashed words and n-grams it has."""

    counts_words = False

    def add(self, record: Record, entries: Entries) -> None:
        if not (text := self._cells.present(record[self.field.name])):
            entries[self._missing_feature] = 1.0
        for bucket, count in bucket_counts(text, self.field, self._encoder).items():
            is_repeated = self.counts_words and count > 1
            # In float32, as a table's are.
            entries[self._start + bucket] = 1.0 + (is_repeated and float(np.log(np.float32(count))))


class _CountedText(_Text):
    """Encodes a text by the logarithms of its counts, for TF-IDF."""

    counts_words = True


class _Keyed(FieldEncoder):
    """Encodes a field by a key, which is one-hot or hashed. A subclass finds the key."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        encoder = self._encoder
        self._buckets = encoder.buckets if isinstance(encoder, Hashed) else 0
        self._features = {} if self._buckets else dict(zip(*encoder.lookup(), strict=True))

    def add(self, record: Record, entries: Entries) -> None:
        key = self._key(record)
        if (feature := self._features.get(key)) is not None:
            entries[self._start + feature] = 1.0
        elif not key & 1:
            entries[self._missing_feature] = 1.0
        elif self._buckets:
            entries[self._start + ((key >> 32) * self._buckets >> 32)] = 1.0

    def _key(self, record: Record) -> int:
        raise NotImplementedError


class _CategoryField(_Keyed):
    """Encodes a category."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        codes = conventions.codes_of(self._encoder)
        self._lost = {x: conventions.lost_code(codes, x) for x in ("int64", "double")}

    def _key(self, record: Record) -> int:
        key = self._cells.key(value := record[self.field.name])
        if type(value) is not str and key and isinstance(value, int | float | np.number):
            is_float = isinstance(value, float | np.floating)
            if code := self._lost["double" if is_float else "int64"]:
                raise CellError(f"a number, but the model's codes, such as {code}, need text")
        return key


class _Bin(_Keyed):
    """Encodes a number by its bin."""

    def _key(self, record: Record) -> int:
        number = _bin_of(self._cells.number(record[self.field.name], self.field.unit))
        return 0 if number == Binned.MISSING_BIN else scrambled(number)


class _Hour(_Keyed):
    """Encodes a time of day by its hour."""

    def _key(self, record: Record) -> int:
        return part_key(self.field, record[self.field.name], self._cells)


class _Cross(_Keyed):
    """Encodes the combination of several columns as one category."""

    def _key(self, record: Record) -> int:
        keys = []
        for place, part in enumerate(self.field.parts):
            try:
                keys.append(part_key(part, record[part.name], self._cells))
            except CellError as error:
                raise CellError(str(error), place) from None
        return combined(keys)


def encoder_type(field: Field, has_tfidf: bool) -> type[FieldEncoder]:
    """The class that encodes this field. `has_tfidf`: whether any of the table's texts has that."""
    kinds = {
        "numeric": _Number,
        "date": _DateField,
        "text": _CountedText if has_tfidf else _Text,
        "categorical": _CategoryField,
        "bin": _Bin,
        "time": _Hour,
        "cross": _Cross,
    }
    return kinds.get(field.kind, _OffsetField)

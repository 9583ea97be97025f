"""Which feature a row has, for each field that is one-hot."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding.encoders import NOTHING, TRUTHS, Binned, OneHot, bin_edges
from snugfit.data.encoding.schema import Field
from snugfit.data.names import quoted
from snugfit.data.records.cells import CellReader, combined
from snugfit.data.records.fields import part_key
from snugfit.data.tables.date_formats import typed_times
from snugfit.errors import InputError
from snugfit.exporting.columns import InputColumns, spellings
from snugfit.exporting.expressions import ABSENT, Node, apply, lookup, table_of, where
from snugfit.memory.arrays import Array

_BINS = {Binned.label(number): number for number in range(Binned.MISSING_BIN)}
_MOST_CUTS = 10_000  # of a cross's level into its parts


class KeyedFeatures(NamedTuple):
    """A row has the feature of its key, which is numbered within its field, or none."""

    key: Node
    features: dict[Any, int]

    def of(self, rows: Array, default: Array) -> Node:
        """`rows` has one for each feature."""
        found = np.array(list(self.features.values()), int)
        own = np.where(found[:, np.newaxis] == NOTHING, default, rows[found])
        return lookup(self.key, table_of(list(self.features), own, default))


class Categories:
    def __init__(self, columns: InputColumns, cells: CellReader, keep_case: bool) -> None:
        self._columns, self._cells, self._keeps_case = columns, cells, keep_case

    def choice(self, field: Field, encoder: Any) -> KeyedFeatures:
        if field.kind == "cross":
            return self._of_cross(field, encoder)
        if field.kind == "categorical":
            return self._of_levels(field, encoder)
        absent = Binned.MISSING_BIN if field.kind == "bin" else ABSENT
        return KeyedFeatures(
            self._key(field),
            dict(enumerate(encoder.lookup()[1])) | {absent: encoder.missing_feature},
        )

    def _of_levels(self, field: Field, encoder: OneHot) -> KeyedFeatures:
        by_key = dict(zip(*encoder.lookup(), strict=True))
        for key, level in zip(encoder.keys, encoder.levels, strict=True):
            if self._cells.key(level) != key:
                raise _too_long(field, level)
        truths = (x for side in TRUTHS for word in side for x in (word, word.title(), word.upper()))
        words = [x for level in (*encoder.levels, *truths) for x in self._spellings(field, level)]
        words += [x for level in encoder.levels if encoder.synonyms for x in typed_times(level)]
        features = {}
        for word in sorted({*words, *self._columns.missing_words}):
            key = self._cells.key(word)
            features[word] = by_key.get(key, NOTHING if key & 1 else encoder.missing_feature)
        return KeyedFeatures(self._key(field), features)

    def _of_cross(self, field: Field, encoder: OneHot) -> KeyedFeatures:
        """Each part's values are numbered from 1, and those numbers are the digits of one key."""
        levels = [
            self._parts_of(field, *each) for each in zip(encoder.keys, encoder.levels, strict=True)
        ]
        digits, numbers, stride = [], np.zeros(len(levels)), 1
        for place, part in enumerate(field.parts):
            keys = [part_key(part, values[place], self._cells) for values in levels]
            codes = {key: code for code, key in enumerate(dict.fromkeys(keys), 1)}
            found = {
                spelled: codes[key]
                for key, values in zip(keys, levels, strict=True)
                for spelled in self._spellings(part, values[place])
            }
            if part.kind == "categorical":
                found = _with_synonyms(found)
            rows = stride * np.arange(len(codes) + 1.0)[:, np.newaxis]
            digits.append(KeyedFeatures(self._key(part), found).of(rows, rows[0]))
            numbers += [stride * codes[key] for key in keys]
            if (stride := stride * len(rows)) > 2**53:
                raise InputError(
                    f"The cross {quoted(field.name)} has too many combinations to export. "
                    "Train with a cross of fewer columns."
                )
        return KeyedFeatures(apply("sum", *digits), {x: k for k, x in enumerate(numbers.tolist())})

    def _parts_of(self, field: Field, key: int, level: str) -> tuple[Any, ...]:
        """A value of each column. The level joins them by colons, which they may hold too."""
        pieces = level.split(":")
        cuts = itertools.combinations(range(1, len(pieces)), len(field.parts) - 1)
        for cut in itertools.islice(cuts, _MOST_CUTS):
            names = (":".join(pieces[a:b]) for a, b in itertools.pairwise([0, *cut, len(pieces)]))
            for values in itertools.product(*map(_values_named, field.parts, names)):
                keys = map(part_key, field.parts, values, itertools.repeat(self._cells))
                if combined(list(keys)) == key:
                    return values
        raise _too_long(field, level)

    def _key(self, field: Field) -> Node:
        columns, name = self._columns, field.name
        if field.kind == "categorical":
            return columns.key(name, self._keeps_case)
        if field.kind == "date":
            return where(columns.date(name).is_missing, ABSENT, columns.date(name).days)
        if field.kind == "bin":
            return columns.bin(name)
        return columns.hour(name) if field.kind == "time" else columns.number(name)

    def _spellings(self, field: Field, value: Any) -> list[Any]:
        """What `_key` may give for a value."""
        if field.kind == "categorical":
            if value is None:
                return self._columns.missing_words
            if "\0" in value:
                raise InputError(
                    f"Column {quoted(field.name)} has the level {quoted(value)}, whose NUL no "
                    "database takes. Remove such characters, and train again."
                )
            return sorted(spellings(value, keep_case=self._keeps_case))
        if value is None:
            return [Binned.MISSING_BIN if field.kind == "bin" else ABSENT]
        if field.kind == "date":
            return [(value - date(1970, 1, 1)).days]
        if field.kind == "bin":
            return [int(Binned.bins(np.array(value)))]
        return [self._cells.hour(value) if field.kind == "time" else value]


def _with_synonyms(codes: dict[str, int]) -> dict[str, int]:
    """For a part that is true or false, which SQLite holds as 1 and 0."""
    if not {"true", "false"} & codes.keys():
        return codes
    sides = (side for side in TRUTHS if side[0] in codes)
    return {side[-1]: codes[side[0]] for side in sides} | codes


def _values_named(part: Field, name: str) -> Iterator[Any]:
    """What a part of a cross's level may stand for."""
    if name == "missing":
        yield None
    with suppress(KeyError, ValueError):
        if part.kind == "bin":
            steps = _BINS[name] - Binned.MOST
            yield math.copysign(bin_edges()[abs(steps)], steps)
        elif part.kind == "time":
            yield f"{int(name)}:00"
        else:
            yield {"date": date.fromisoformat, "numeric": float}.get(part.kind, str)(name)


def _too_long(field: Field, level: str) -> InputError:
    return InputError(
        f"Column {quoted(field.name)} has the level {quoted(level)}, which is too long for the "
        "model to have kept whole. Train with levels of up to 200 characters, or --ignore it."
    )

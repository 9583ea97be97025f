"""Signs that new data is written otherwise than the model's data was."""

import functools
import threading
from datetime import datetime, timedelta, timezone

import numpy as np
import pyarrow as pa

from snugfit.data.encoding.encoders import NOTHING
from snugfit.data.encoding.quantities import CODE
from snugfit.data.encoding.schema import Encoding, Field
from snugfit.data.encoding.values import Values
from snugfit.data.names import listed, quoted
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cells import is_date_type, is_number_type
from snugfit.data.tables.dates import utc_offset
from snugfit.errors import InputError
from snugfit.memory.arrays import Array

LEAST_ROWS_TO_WARN = 20


class Mismatches:
    def __init__(self, encoding: Encoding, columns: list[str]) -> None:
        self._encoding = encoding
        places = {name: place for place, name in enumerate(columns)}
        self._codes: list[tuple[str, list[str]]] = []  # of each column that has some
        for field, encoder in zip(encoding.fields, encoding.encoders, strict=True):
            codes = sorted(filter(CODE.fullmatch, getattr(encoder, "levels", ())))
            if field.kind == "categorical" and codes:
                self._codes.append((field.name, codes))
        self._coded = np.array([places[name] for name, _ in self._codes], int)
        self._lost_code = functools.cache(functools.partial(_lost_code, self._codes))
        self._zoned = [
            (x, places[x.name])
            for x in encoding.fields
            if x.kind == "date" and (x.unit or x.utc_offsets)
        ]
        self._rows, self._unseen = 0, np.zeros(len(encoding.fields), int)
        self._has_values = np.zeros(len(encoding.fields), bool)
        self._shifted: dict[str, int] = {}  # columns on another clock, each with its offset
        self._counting = threading.Lock()

    def check(self, batch: Batch, values: Values, features: Array) -> None:
        """`features` are those of the batch's keys."""
        has_numbers = np.array([is_number_type(cells.type) for cells in batch.groups])
        for place in np.flatnonzero(has_numbers[batch.slots[self._coded, 0]]).tolist():
            name, cells = self._codes[place][0], batch.column(self._coded[place])
            code = self._lost_code(place, cells.type)
            if code and cells.is_null(nan_is_null=True).false_count:
                raise InputError(
                    f"{batch.place(0)}: column {quoted(name)} is of the type {cells.type}, which "
                    f"cannot hold the model's codes, such as {code}. Read it as text."
                )
        kinds, unseen = values.kinds, (features == NOTHING).sum(axis=1, dtype=np.uint32)
        has_values = np.zeros_like(self._has_values)
        has_values[kinds.keys] = values.keys.max(axis=1, initial=0) > 0
        has_values[kinds.numbers] = ~np.isnan(values.numbers).all(axis=1)
        has_values[kinds.dates] = ~np.isnat(values.dates).all(axis=1)
        for words in values.words:
            has_values[words.fields] = np.diff(
                np.flatnonzero(words.keys).searchsorted(words.bounds)
            )
        offsets = {field.name: _other_offset(field, batch, place) for field, place in self._zoned}
        with self._counting:
            self._rows += batch.size
            self._unseen[kinds.keys] += unseen
            self._has_values |= has_values
            self._shifted |= {
                name: offset for name, offset in offsets.items() if offset is not None
            }

    def warnings(self) -> list[str]:
        found = [
            f"Column {quoted(name)} has times at {timezone(timedelta(minutes=offset))}, which "
            "training had not. Hours count as they are written, so convert them to the training "
            "data's zone."
            for name, offset in self._shifted.items()
        ]
        if self._rows < LEAST_ROWS_TO_WARN:
            return found
        fields = self._encoding.fields
        found += [
            f"In {count / self._rows:.0%} of the rows, column {quoted(field.name)} has a value "
            "that the model has not seen, which adds nothing. Check that it is written as in "
            "training."
            for field, count in zip(fields, self._unseen.tolist(), strict=True)
            if count > self._rows / 2
        ]
        was_filled = zip(fields, self._encoding.is_filled, self._has_values, strict=False)
        if empty := [field.name for field, was, has in was_filled if was and not has]:
            found.append(f"No row has a value in {listed(empty)}, which most rows had in training.")
        return found


def _lost_code(codes: list[tuple[str, list[str]]], place: int, kind: pa.DataType) -> str | None:
    """The first of a column's codes that this type cannot hold."""
    return next((code for code in codes[place][1] if not _holds(kind, code)), None)


def _holds(kind: pa.DataType, code: str) -> bool:
    """Whether a number of this type can be the code, and no other."""
    if not pa.types.is_floating(kind):
        return code[0] != "0"
    return code[0] not in "0+" and kind == pa.float64() and float(code) < 2**53


def _other_offset(field: Field, batch: Batch, column: int) -> int | None:
    """The UTC offset of the column's first time, if the training data's clock cannot have it."""
    cells = batch.column(column)
    if field.unit and is_date_type(cells.type):  # these are moved to the model's zone
        return None
    first = next(
        filter(None, (batch.text_at(column, row) for row in range(min(batch.size, 8)))), ""
    )
    if (offset := utc_offset(first)) is None:
        return None
    if field.unit:
        seasons = pa.array(
            [datetime(2025, 1, 1), datetime(2025, 7, 1)], pa.timestamp("s", field.unit)
        )
        return None if offset in map(utc_offset, seasons.cast(pa.string()).to_pylist()) else offset
    # The first rows of the training data may all have been of one season.
    leeway = 60 * (len(field.utc_offsets) == 1 and field.utc_offsets != (0,) and offset != 0)
    return None if any(abs(offset - each) <= leeway for each in field.utc_offsets) else offset

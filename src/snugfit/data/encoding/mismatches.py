"""Signs that new data writes its categories otherwise than the model's data did."""

import threading

import numpy as np
import pyarrow as pa

from snugfit.data.encoding.encoders import NOTHING
from snugfit.data.encoding.quantities import CODE
from snugfit.data.encoding.schema import Encoding
from snugfit.data.encoding.values import Kinds
from snugfit.data.names import quoted
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cells import is_number_type
from snugfit.errors import InputError
from snugfit.memory.arrays import Array

LEAST_ROWS_TO_WARN = 20


class Mismatches:
    def __init__(self, encoding: Encoding, columns: list[str]) -> None:
        self._names = [encoding.fields[field].name for field in Kinds.of(encoding.fields).keys]
        places = {name: place for place, name in enumerate(columns)}
        self._codes: list[tuple[str, str]] = []  # each column that has some, with an example
        for field, encoder in zip(encoding.fields, encoding.encoders, strict=True):
            codes = filter(CODE.fullmatch, getattr(encoder, "levels", ()))
            if field.kind == "categorical" and (code := min(codes, default=None)):
                self._codes.append((field.name, code))
        self._coded = np.array([places[name] for name, _ in self._codes], int)
        self._rows, self._unseen = 0, np.zeros(len(self._names), int)
        self._counting = threading.Lock()

    def check(self, batch: Batch, features: Array) -> None:
        """`features` are those of the batch's keys."""
        has_numbers = np.array([is_number_type(cells.type) for cells in batch.groups])
        for place in np.flatnonzero(has_numbers[batch.slots[self._coded, 0]]).tolist():
            (name, code), cells = self._codes[place], batch.column(self._coded[place])
            lossy = code[0] == "0" or pa.types.is_floating(cells.type)
            if lossy and cells.is_null(nan_is_null=True).false_count:
                raise InputError(
                    f"{batch.place(0)}: column {quoted(name)} is of the type {cells.type}, which "
                    f"cannot hold the model's codes, such as {code}. Read it as text."
                )
        unseen = (features == NOTHING).sum(axis=1, dtype=np.uint32)
        with self._counting:
            self._rows, self._unseen = self._rows + batch.size, self._unseen + unseen

    def warnings(self) -> list[str]:
        return [
            f"In {count / self._rows:.0%} of the rows, column {quoted(name)} has a value that the "
            "model has not seen, which adds nothing. Check that it is written as in training."
            for name, count in zip(self._names, self._unseen.tolist(), strict=True)
            if self._rows >= LEAST_ROWS_TO_WARN and count > self._rows / 2
        ]

"""Signs that new data writes its categories otherwise than the model's data did."""

import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute

from snugfit.data.encoding.encoders import NOTHING, Entries, OneHot
from snugfit.data.encoding.schema import Encoding
from snugfit.data.encoding.values import CODE, is_number_type
from snugfit.data.names import quoted
from snugfit.data.tables.table import Batch
from snugfit.errors import InputError

LEAST_ROWS_TO_WARN = 20


class Mismatches:
    def __init__(self, encoding: Encoding) -> None:
        self._one_hot: dict[int, str] = {}  # by first feature
        self._codes: dict[str, str] = {}  # an example for each column that has some
        for field, encoder, start in zip(
            encoding.fields, encoding.encoders, encoding.starts, strict=False
        ):
            if isinstance(encoder, OneHot):
                self._one_hot[start] = field.name
            codes = filter(CODE.fullmatch, getattr(encoder, "levels", ()))
            if field.kind == "categorical" and (code := min(codes, default=None)):
                self._codes[field.name] = code
        self._unseen: Counter[str] = Counter()
        self._counting = threading.Lock()

    def check(self, batch: Batch, entries: list[tuple[int, Entries]]) -> None:
        for name, code in self._codes.items():
            cells = batch.cells[name]
            lossy = (
                is_number_type(cells.type) if code[0] == "0" else pa.types.is_floating(cells.type)
            )
            if lossy and not pa.compute.all(cells.is_null(nan_is_null=True)).as_py():
                raise InputError(
                    f"{batch.place(0)}: column {quoted(name)} is of the type {cells.type}, which "
                    f"cannot hold the model's codes, such as {code}. Read it as text."
                )
        with self._counting:
            for start, each in entries:
                if start in self._one_hot:
                    self._unseen[self._one_hot[start]] += int(
                        np.count_nonzero(each.features == NOTHING)
                    )

    def warnings(self, rows: int) -> list[str]:
        return [
            f"In {count / rows:.0%} of the rows, column {quoted(name)} has a value that the model "
            "has not seen, which adds nothing. Check that it is written as in training."
            for name, count in self._unseen.items()
            if rows >= LEAST_ROWS_TO_WARN and count > rows / 2
        ]

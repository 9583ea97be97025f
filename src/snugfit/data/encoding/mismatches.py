"""Signs that a new table is written otherwise than the model's data was."""

import functools

import numpy as np

from snugfit.data.encoding.conventions import codes_of, lost_code, time_zone_warning
from snugfit.data.encoding.schema import Encoding
from snugfit.data.names import quoted
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cells import is_date_type, is_number_type
from snugfit.errors import InputError

_FIRST_ROWS = 8  # of a batch, in which a time is looked for


class MismatchChecker:
    """Checks new batches for codes that were read as numbers, and for another time zone."""

    def __init__(self, encoding: Encoding, columns: list[str]) -> None:
        places = {name: place for place, name in enumerate(columns)}
        codes = {
            places[field.name]: own
            for field, encoder in zip(encoding.fields, encoding.encoders, strict=True)
            if field.kind == "categorical" and (own := codes_of(encoder))
        }
        self._columns, self._coded = columns, np.array(list(codes), int)
        self._lost_code = functools.cache(lambda column, kind: lost_code(codes[column], kind))
        self._zoned = [
            (x, places[x.name])
            for x in encoding.fields
            if x.kind == "date" and (x.unit or x.utc_offsets)
        ]
        self.warnings: dict[str, str] = {}  # by column

    def check(self, batch: Batch) -> None:
        has_numbers = np.array([is_number_type(cells.type) for cells in batch.groups])
        for column in self._coded[has_numbers[batch.slots[self._coded, 0]]].tolist():
            name, cells = self._columns[column], batch.column(column)
            code = self._lost_code(column, str(cells.type))
            if code and cells.is_null(nan_is_null=True).false_count:
                raise InputError(
                    f"{batch.place(0)}: column {quoted(name)} is of the type {cells.type}, which "
                    f"cannot hold the model's codes, such as {code}. Read it as text."
                )
        for field, column in self._zoned:
            if field.unit and is_date_type(batch.column(column).type):
                continue  # these are moved to the model's zone
            times = (batch.text_at(column, row) for row in range(min(batch.size, _FIRST_ROWS)))
            if warning := time_zone_warning(field, next(filter(None, times), "")):
                self.warnings[field.name] = warning

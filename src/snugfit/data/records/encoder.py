"""From records, which map columns' names to values, to rows of features."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from snugfit.data.encoding.schema import Encoding
from snugfit.data.expansion.terms import Expansion
from snugfit.data.matrices import SparseRows
from snugfit.data.names import Header, quoted
from snugfit.data.records.cells import CellReader
from snugfit.data.records.expanding import RowExpander
from snugfit.data.records.fields import Entries, Record, encoder_type
from snugfit.data.tables.cell_format import CellError
from snugfit.errors import InputError

_WHY_NEEDED = "which the model needs (None stands for a missing value)"


class RecordEncoder:
    """Applies an encoding to one dict at a time. It never changes, so threads may share it."""

    def __init__(self, encoding: Encoding, expansion: Expansion | None) -> None:
        cells, has_tfidf = CellReader(encoding), any(field.tfidf for field in encoding.fields)
        self._fields = [
            encoder_type(field, has_tfidf)(field, encoder, start, cells)
            for field, encoder, start in zip(
                encoding.fields, encoding.encoders, encoding.starts, strict=False
            )
        ]
        self._columns = dict.fromkeys(encoding.columns)
        self.expander = RowExpander(expansion) if expansion else None
        parts = (part for field in encoding.fields for part in field.parts or [field])
        self.spelled = {x.name for x in parts if x.kind in ("categorical", "text")}  # read as text

    def by_its_names(self, record: Record, row: int) -> Record:
        has_all = record.keys() >= self._columns.keys()
        return record if has_all else renamed(record, list(self._columns), row)

    def stored(self, record: Record, row: int) -> Entries:
        """The features that a store would hold. `row` is for messages."""
        record = self.by_its_names(record, row)
        entries: Entries = {}
        for each in self._fields:
            try:
                each.add(record, entries)
            except CellError as error:
                name = each.field.columns[error.cell]
                complaint = str(error).split(". Pass --")[0].split("; if not, pass --")[0]
                raise InputError(
                    f"Row {row}: column {quoted(name)} holds {quoted(str(record[name]))}, "
                    f"{complaint}. Fix it, or give None for a missing value."
                ) from None
        return entries


def renamed(record: Record, columns: list[str], row: int) -> dict[str, Any]:
    """Its values of these columns, whose names may differ as a file's header may."""
    header, values = Header(list(map(str, record)), f"Row {row}"), list(record.values())
    places = header.require(columns, _WHY_NEEDED)
    return {name: values[place] for name, place in zip(columns, places, strict=True)}


def as_rows(rows: Sequence[Entries]) -> SparseRows:
    return SparseRows(
        np.array([0, *accumulate(map(len, rows))]),
        np.fromiter(chain.from_iterable(rows), np.int64),
        np.fromiter(chain.from_iterable(map(dict.values, rows)), float),
    )

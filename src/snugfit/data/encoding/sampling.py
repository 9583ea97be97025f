"""Each column's first values, from the row in which it first has one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.encoding import texts
from snugfit.data.encoding.keys import MISSING, Tokens
from snugfit.data.encoding.levels import Levels
from snugfit.data.encoding.schema import CellRules, Field
from snugfit.data.encoding.sketches import HyperLogLog
from snugfit.data.encoding.values import FieldGroup, ReadingOptions
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cells import Cells, is_date_type
from snugfit.memory.arrays import Array

SAMPLE_ROWS = 10_000
SAMPLE_VALUES = 500  # distinct ones, for each column
SAMPLE_CELLS = 200_000  # over all columns, which shrinks both of the above for a wide table
_NOT_YET = 2**62


class ColumnSample(NamedTuple):
    """A column's type and its first distinct values, from which its kind is inferred."""

    type: Any
    values: list[str]  # the first few distinct ones, unless the type tells enough
    is_full: bool  # whether there were more
    distinct_share: Callable[[], float]  # a function, as few columns need it


class ColumnSampler:
    """Samples each column from its first value on, however the rows are cut into batches."""

    def __init__(self, names: list[str], rules: CellRules) -> None:
        self._most = max(20, min(SAMPLE_VALUES, SAMPLE_CELLS // len(names)))
        self._rows = SAMPLE_ROWS * self._most // SAMPLE_VALUES
        rules = CellRules(rules.missing, keep_case=True)
        self._reading = ReadingOptions(names, rules, learning=True)
        self._wait_for(names)

    def _wait_for(self, names: list[str]) -> None:
        self._empty = FieldGroup([Field(name, "categorical") for name in names], self._reading)

    @property
    def is_done(self) -> bool:
        return not self._empty.fields

    def has_first_value(self, batch: Batch) -> bool:
        """Whether the batch has a value in a column that has been empty so far."""
        return bool(self._empty.read(batch, np.uint64, self._keys).any())

    def sample(self, batches: Iterator[Batch]) -> dict[str, ColumnSample]:
        """Sample the columns whose first value is in the first batch, or in those read for it."""
        columns, count, seen = self._empty, len(self._empty.fields), 0
        levels, distinct, fields = Levels(count, self._most), HyperLogLog(count), np.arange(count)
        firsts = np.full(count, _NOT_YET)
        present = np.zeros(count, int)
        types = np.empty(count, object)
        for batch in batches:
            keys, rows = columns.read(batch, np.uint64, self._keys), seen + np.arange(batch.size)
            is_new = (firsts == _NOT_YET) & keys.any(axis=1)
            firsts[is_new] = seen + (keys[is_new] != MISSING).argmax(axis=1)
            kinds = np.fromiter((cells.type for cells in batch.groups), object)
            types[is_new] = kinds[batch.slots[columns.places[is_new], 0]]
            keys = np.where(rows < firsts[:, np.newaxis] + self._rows, keys, np.uint64(MISSING))
            present += np.count_nonzero(keys, axis=1)
            levels.add(tokens := Tokens.of_matrix(keys, fields), partial(columns.names, batch))
            distinct.add(tokens)
            seen += batch.size
            if seen >= firsts.max(where=firsts < _NOT_YET, initial=-self._rows) + self._rows:
                break
        (keys, _, bounds, _), _, names = levels.by_field()
        values = names.filter(keys != MISSING).to_pylist()
        bounds = np.append(0, (keys != MISSING).cumsum())[bounds]
        self._wait_for([columns.fields[k].name for k in np.flatnonzero(firsts == _NOT_YET)])
        is_full = levels.overflowed.tolist()

        def share(field: int) -> float:
            found = distinct.estimate(field) if is_full[field] else levels.counts[field]
            return found / present[field]

        return {
            columns.fields[k].name: ColumnSample(
                types[k], values[bounds[k] : bounds[k + 1]], is_full[k], partial(share, k)
            )
            for k in np.flatnonzero(firsts < _NOT_YET).tolist()
        }

    def _keys(self, cells: Cells, _which: Array) -> Array:
        if pa.types.is_floating(cells.type) or is_date_type(cells.type):  # slow to spell
            return (~cells.is_null(nan_is_null=True).to_numpy(False)).astype(np.uint64)
        return texts.categories(cells, self._reading.rules)

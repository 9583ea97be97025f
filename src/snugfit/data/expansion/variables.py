"""A table's variables, and their values in stored rows."""

from collections.abc import Iterator

import numpy as np

from snugfit.data.encoding.encoders import Calendar, Standardised
from snugfit.data.encoding.schema import OFFSETS, Encoding
from snugfit.data.expansion.terms import Variable
from snugfit.data.store.reader import Store
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

MOST_LEVELS = 255  # of a category in a pair: its most frequent. The others count as one
_VALUES_AT_ONCE = 2**20
_VALUE_BYTES = 8
_FEATURE_BYTES, _ENTRY_BYTES = 4, 48  # an int32 count or slot; the temporaries of a block's entry


def feature_counts(sample: Store, job: Job) -> Array:
    """How many rows have each stored feature."""
    with job.budget.reserve(_scan_bytes(sample), "counting features"):
        counts = np.zeros(sample.columns, np.int32)
        for number in range(sample.block_rows.size):
            np.add.at(counts, sample.read(number).rows.indices, np.int32(1))  # type: ignore[arg-type]
    return counts


def variables_of(encoding: Encoding, counts: Array) -> list[Variable]:
    """The variables of all fields. A date has several, its trend first, and text has none."""
    found = []
    for number, (field, encoder) in enumerate(zip(encoding.fields, encoding.encoders, strict=True)):
        first, end = encoding.starts[number : number + 2]
        parts = {field.name: (first, end)}
        if field.kind in ("text", *OFFSETS):
            continue
        if isinstance(encoder, Standardised):
            found.append(Variable(field.name, number, (first,), True))
            continue
        if isinstance(encoder, Calendar):
            found += [Variable(field.name, number, (end - 1,), True)] * bool(encoder.trend)
            parts = {f"{field.name}'s {x}": (first + a, first + b) for x, a, b in encoder.parts}
        for name, (low, high) in parts.items():
            present = low + np.flatnonzero(counts[low:high])
            levels = np.sort(present[np.argsort(-counts[present], kind="stable")[:MOST_LEVELS]])
            found += [Variable(name, number, tuple(levels.tolist()), False)] * (levels.size > 1)
    return found


def is_year(variable: Variable, encoding: Encoding) -> bool:
    is_date = isinstance(encoding.encoders[variable.field], Calendar) and not variable.is_number
    return is_date and variable.features[0] >= encoding.starts[variable.field] + Calendar.YEAR


def values_of(sample: Store, variables: list[Variable], job: Job) -> Iterator[Array]:
    """Yield each variable's values in the sample: its number, the place of its level, or NaN."""
    step = max(1, _VALUES_AT_ONCE // sample.rows)
    size = _VALUE_BYTES * step * sample.rows + _scan_bytes(sample)
    for start in range(0, len(variables), step):
        with job.budget.reserve(size, "a sample's columns"):
            values = _read(sample, variables[start : start + step])
        yield from values
        del values


def _read(sample: Store, variables: list[Variable]) -> Array:
    sizes = [len(each.features) for each in variables]
    slots = np.full(sample.columns, -1, np.int32)
    slots[[feature for each in variables for feature in each.features]] = np.arange(sum(sizes))
    owners, levels = np.arange(len(sizes)).repeat(sizes), np.concatenate([*map(np.arange, sizes)])
    is_number = np.array([each.is_number for each in variables])[owners]
    found = np.full((len(variables), sample.rows), np.nan)
    for number, first in enumerate(sample.first_rows.tolist()):
        offsets, indices, values = sample.read(number).rows
        entries = np.flatnonzero((own := slots[indices]) >= 0)
        own, rows = own[entries], first + offsets[1:].searchsorted(entries, "right")
        numbers = 1 if values is None else values[entries]
        found[owners[own], rows] = np.where(is_number[own], numbers, levels[own])
    return found


def _scan_bytes(sample: Store) -> int:
    block = _ENTRY_BYTES * sample.read_bytes // 2  # an entry is stored in two bytes or more
    return _FEATURE_BYTES * sample.columns + block

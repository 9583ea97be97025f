"""Gathering the entries of all fields into rows."""

import numpy as np

from snugfit.data.encoding.encoders import NOTHING, Entries
from snugfit.data.rows import Rows
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel


@kernel
def _count(rows: Array, features: Array, counts: Array) -> None:
    for k in range(rows.size):
        counts[rows[k]] += features[k] != NOTHING


@kernel
def _place(rows: Array, features: Array, start: int, values: Array, ends: Array, out: Rows) -> None:
    """Append entries to their rows, which so far end at `ends`. Empty `values` stand for ones."""
    _, indices, out_values = out
    for k in range(rows.size):
        if features[k] != NOTHING:
            at = ends[rows[k]]
            indices[at] = start + features[k]  # type: ignore[index]
            if values.size:
                out_values[at] = values[k]  # type: ignore[index]
            ends[rows[k]] += 1


def assemble(size: int, entries: list[tuple[int, Entries]]) -> Rows:
    """`size` rows, from entries that each come with the number of their field's first feature."""
    every_row, nothing = np.arange(size, dtype=np.int32), np.empty(0)
    offsets = np.zeros(size + 1, np.int64)
    for _, each in entries:
        _count(every_row if each.rows is None else each.rows, each.features, offsets[1:])
    offsets = offsets.cumsum()
    has_values = any(each.values is not None for _, each in entries)
    out = Rows(offsets, np.empty(offsets[-1], np.uint32), np.ones(offsets[-1] * has_values))
    ends = offsets[:-1].copy()
    for start, (features, values, rows) in entries:
        values = nothing if values is None else values
        _place(every_row if rows is None else rows, features, start, values, ends, out)
    return out if has_values else out._replace(values=None)

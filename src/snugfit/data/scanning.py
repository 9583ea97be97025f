"""A source's rows block by block, as NumPy arrays, for work that needs no windows."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from snugfit.data.encoding.drift import COUNTED_ENTRIES, COUNTING_BYTES, DriftCounts
from snugfit.data.expansion.expander import load_expansion_kernels
from snugfit.data.matrices import SparseRows
from snugfit.data.rows import Rows
from snugfit.data.source import Source
from snugfit.data.store.writer import MOST_BLOCK_ROWS
from snugfit.runtime.job import Job

_ENTRY_BYTES = 16  # the int64 index and the float64 value that `as_sparse` makes
_BLOCKS_COUNTED = 200  # enough that sorted data is not taken for drift


def as_sparse(rows: Rows, first_index: int | None = None) -> SparseRows:
    """A block's rows as `SparseRows`. An index below `first_index` becomes -1."""
    offsets = rows.offsets.astype(np.int64)
    if rows.indices is None:
        assert rows.values is not None
        return SparseRows.of_matrix(rows.values.astype(float).reshape(offsets.size - 1, -1))
    indices = rows.indices[: offsets[-1]].astype(np.int64) - (first_index or 0)
    values = np.ones(indices.size) if rows.values is None else rows.values[: indices.size]
    return SparseRows(offsets, indices, values.astype(float, copy=False))


def block_entries(source: Source) -> int:
    """The most entries that a block has, with its curves and pairs."""
    most = MOST_BLOCK_ROWS * (1 + source.entries // source.rows)  # a cluster's blocks are parts
    return min(int(source.block_entries.max()), most)


def sparse_blocks(source: Source, features: int, job: Job) -> Generator[SparseRows]:
    """The rows that are in use, in order and expanded, with only the first `features`."""
    row_bytes = _ENTRY_BYTES * (1 + source.entries // source.rows)
    with closing(source.stream(partial(_blocks, features), job, row_bytes)) as blocks:
        for rows in blocks:
            if rows.size:
                yield rows


def _blocks(features: int, source: Source, job: Job) -> Iterator[SparseRows]:
    if source.expander:
        with job.loading_kernels():
            load_expansion_kernels()
    for number, first in enumerate(source.first_rows.tolist()):
        block = source.read(number)
        rows = source.expander.expanded(block.rows) if source.expander else block.rows
        found = as_sparse(rows, source.first_index)
        keys = first + np.arange(block.size) if block.split_keys is None else block.split_keys
        yield found.only(source.is_used(keys), (found.indices >= 0) & (found.indices < features))
        job.advance((number + 1) / source.block_rows.size)


def count_drift(source: Source, empty: DriftCounts, job: Job) -> DriftCounts:
    """Add a sample of blocks from all over the source to the `empty` counts."""
    return source.reduce(partial(_count_drift, empty, source.entries + 1), DriftCounts.plus, job)


def _count_drift(counts: DriftCounts, all_entries: int, source: Source, job: Job) -> DriftCounts:
    blocks = source.block_rows.size
    count = min(blocks, math.ceil(_BLOCKS_COUNTED * (source.entries + 1) / all_entries))
    share = min(1, COUNTED_ENTRIES / all_entries * blocks / count)
    with job.budget.reserve(source.read_bytes + COUNTING_BYTES, "finding drift"):
        for number in np.linspace(0, blocks - 1, count).round().astype(int).tolist():
            counts.add(source.read(number).rows, share)
    return counts

"""Contributions and features of data of any size, within a job's limit."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from snugfit.data.matrices import SparseRows
from snugfit.data.scanning import block_entries, sparse_blocks
from snugfit.data.source import BLOCK_ROWS, Source
from snugfit.linear.contributions import Contributions, Explainer, feature_matrix
from snugfit.linear.model import LinearModel
from snugfit.runtime.job import Job

_WORK_BYTES = 128  # for each entry of a block
_ENTRY_BYTES, _NAME_BYTES = 16, 72
_BLOCK_ENTRIES = 2**20  # of a matrix that `feature_blocks` yields
CELLS_AT_ONCE = 2**16


@contextmanager
def reading_rows(
    model: LinearModel, source: Source, job: Job, result_bytes: int, purpose: str
) -> Iterator[Iterator[SparseRows]]:
    """Yields the rows block by block, with room for them and for a result."""
    entries = block_entries(source) + BLOCK_ROWS * model.units.features.size + CELLS_AT_ONCE
    with (
        job.budget.reserve(result_bytes + source.read_bytes + _WORK_BYTES * entries, purpose),
        closing(sparse_blocks(source, model.coef.shape[1], job)) as blocks,
    ):
        yield blocks


def in_steps(rows: SparseRows, cells: int) -> Iterator[SparseRows]:
    """Few enough rows at a time that so many `cells` for each take little memory."""
    step = 1 + CELLS_AT_ONCE // cells
    return (rows.part(start, start + step) for start in range(0, rows.size, step))


def explain(model: LinearModel, source: Source, job: Job) -> Contributions:
    scores, purpose = len(model.coef), f"the contributions of {source.used_rows:,} rows"
    job.budget.require(_NAME_BYTES * model.coef.shape[1] * (not model.encoding), purpose)
    explainer = Explainer(model)
    if not (model.encoding or source.layout.dense):
        matrix = features(model, source, job)
        size = _ENTRY_BYTES * (matrix.nnz + 2 * source.used_rows) * (scores + 3)
        with job.budget.reserve(size + model.coef[0].nbytes, purpose):
            return explainer.of_sparse(matrix, model.coef, model.intercept)
    cells, done = len(explainer.columns) * scores, 0
    with reading_rows(model, source, job, 8 * source.used_rows * cells, purpose) as blocks:
        values = np.empty((source.used_rows, len(explainer.columns), scores))
        for rows in (each for block in blocks for each in in_steps(block, cells)):
            values[done : done + rows.size] = explainer.dense(rows, model.coef, model.intercept)
            done += rows.size
    return explainer.result(values)


def features(model: LinearModel, source: Source, job: Job) -> Any:
    import scipy.sparse

    most = source.entries + source.rows * model.units.features.size
    purpose = f"the features of {source.used_rows:,} rows, which transform_blocks gives in parts"
    size = _ENTRY_BYTES * (most + source.used_rows)
    with reading_rows(model, source, job, size, purpose) as blocks:
        kind = np.int32 if most < 2**31 else np.int64
        indices, values, lengths, done = np.empty(most, kind), np.empty(most), [[0]], 0
        for rows in blocks:
            part = feature_matrix(rows, model)
            own = slice(done, done := done + part.nnz)
            indices[own], values[own] = part.indices, part.data
            lengths.append(np.diff(part.indptr))
        offsets = np.concatenate(lengths).cumsum().astype(kind)
        indices.resize(done, refcheck=False)  # or SciPy might copy them
        values.resize(done, refcheck=False)
        shape = offsets.size - 1, model.coef.shape[1]
        return scipy.sparse.csr_array((values, indices, offsets), shape)


def feature_blocks(model: LinearModel, source: Source, job: Job) -> Generator[Any]:
    import scipy.sparse

    size = 3 * _ENTRY_BYTES * min(source.entries + source.rows, _BLOCK_ENTRIES)
    with reading_rows(model, source, job, size, "a block of features") as blocks:
        matrices = (feature_matrix(rows, model) for rows in blocks)
        for first in matrices:
            parts, entries = [first], first.nnz + first.shape[0]
            while entries < _BLOCK_ENTRIES and (part := next(matrices, None)) is not None:
                parts.append(part)
                entries += part.nnz + part.shape[0]
            with job.budget.awaiting_others():  # the caller may start a job of its own
                yield scipy.sparse.vstack(parts, "csr")

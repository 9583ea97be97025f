"""Predictions as CSV or Parquet, one row for each row of the data, in its order."""

from collections.abc import Generator
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data import cache
from snugfit.data.converting import load_table_reader
from snugfit.data.dataset import Dataset, client_of, files_of, kept_stores, share_of
from snugfit.data.encoding import drift
from snugfit.data.expansion.expander import Expander, load_expansion_kernels
from snugfit.data.formats import is_store
from snugfit.data.names import quoted
from snugfit.data.opening import note_unpredicted, open_source
from snugfit.data.products import load_products, times
from snugfit.data.rows import Layout
from snugfit.data.scanning import as_sparse
from snugfit.data.source import Block, slice_block
from snugfit.data.tables.arrow_runtime import plain_allocator
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.cells import Cells, Texts, as_strings
from snugfit.data.tables.writing import WRITER_BYTES, write_csv, write_parquet
from snugfit.errors import InputError
from snugfit.linear.explaining import in_steps, reading_rows
from snugfit.linear.model import LinearModel
from snugfit.report.result_columns import ResultColumns
from snugfit.runtime.job import Job

_SCORES_AT_ONCE, _ENTRIES_AT_ONCE = 2**16, 2**19


class ExtraColumns(NamedTuple):
    """The columns that are to be written beside the predictions."""

    keep: list[str]  # columns of the data, to copy in front of them
    explains: bool = False


def write_rows(
    model: LinearModel, data: Dataset, wanted: ExtraColumns, out: BinaryIO, parquet: bool, job: Job
) -> None:
    keep = wanted.keep
    is_table = model.encoding and not is_store(files_of(data))
    if keep and not is_table:
        raise InputError("--keep copies columns from a table, and this data is not one. Drop it.")
    if keep and share_of(data):
        raise InputError("keep needs every row, so the Dataset cannot be one side of a split.")
    needs_store = share_of(data) or client_of(data) or data.float16 or kept_stores(data)
    is_direct = keep or (is_table and not needs_store)
    batches = (_of_table if is_direct else _of_source)(model, data, wanted, job)
    with plain_allocator(), closing(batches):
        (write_parquet if parquet else write_csv)(batches, out)


def _of_source(model: LinearModel, data: Dataset, wanted: ExtraColumns, job: Job) -> Generator[Any]:
    from snugfit.linear.prediction import drift_of, score_windows  # which import SciPy

    spare = WRITER_BYTES, WRITER_BYTES
    with open_source(data, None, job, labelled=False, trained=model.trained) as source:
        drift_of(model, source, job)
        columns = ResultColumns(model, wanted.explains, source.layout.dense)
        if wanted.explains:
            with reading_rows(model, source, job, WRITER_BYTES, "contributions") as blocks:
                for rows in (each for block in blocks for each in in_steps(block, columns.cells)):
                    yield pa.table(columns.explained(rows), columns.names)
            return
        with score_windows([model], source, job, spare=spare) as (windows, _):
            for window in windows:
                yield pa.table(columns.of_scores(window.scores), columns.names)


def _of_table(model: LinearModel, data: Dataset, wanted: ExtraColumns, job: Job) -> Generator[Any]:
    """Yield results as each batch is read, so that the table is read once and needs no store."""
    assert model.encoding is not None
    stamp = cache.settled_stamp(files := files_of(data))
    load_table_reader(data, job, learning=False)
    from snugfit.data.encoding.applying import conversion_for_model

    table, conversion = conversion_for_model(data, model.encoding, labelled=False)
    results = ResultColumns(model, wanted.explains, is_dense=False)
    kept = list(
        dict.fromkeys(name for given in wanted.keep for name in table.resolve(given, "--keep"))
    )
    table.require(kept, "which --keep names")
    if clash := set(kept) & set(results.names):
        raise InputError(
            f"--keep names {quoted(clash.pop())}, which the output has too. Rename it."
        )
    columns = list(dict.fromkeys([*conversion.reading.columns, *kept]))
    conversion.reading = conversion.reading._replace(columns=columns)
    places = list(map(columns.index, kept))
    expander = model.expansion and Expander(model.expansion)
    layout = Layout(False, np.dtype(float) if expander or model.encoding.scales() else None)
    with job.loading_kernels():
        if expander:
            load_expansion_kernels()
        load_products(layout, {min(2, len(model.coef))})
    with job.budget.reserve(model.coef.nbytes, "the weights", later=job.later_bytes):
        weights = np.ascontiguousarray(model.coef.T)
    counts = drift.DriftCounts(model.encoding, None if model.is_sparse else model.coef[0])
    step = -(-_SCORES_AT_ONCE // results.cells)
    if model.expansion:
        step = min(step, -(-_ENTRIES_AT_ONCE // max(1, model.expansion.row_entries)))

    def finish(batch: Batch, block: Block) -> tuple[list[Cells], Block]:
        return [_plain(batch.column(place)) for place in places], block

    with (
        job.budget.reserve(WRITER_BYTES, "writing predictions", later=job.later_bytes),
        closing(conversion.map(finish, table, job)) as found,
    ):
        for cells, block in found:
            for start in range(0, block.size, step):
                some = slice_block(block, start, min(block.size, start + step))
                rows = some.rows._replace(offsets=some.rows.offsets.view(np.uint64))
                counts.add(some.rows)
                rows = expander.expanded(rows) if expander else rows
                if wanted.explains:
                    own = results.explained(as_sparse(rows))
                else:
                    own = results.of_scores(times(rows, some.size, weights) + model.intercept)
                yield pa.table([*(x.slice(start, step) for x in cells), *own], kept + results.names)
    cache.require_unchanged(files, stamp)
    note_unpredicted(conversion.skipped, job)
    moved = drift.warnings_of(counts.findings(model.encoding), model.encoding)
    for warning in conversion.warnings + moved:
        job.progress.warn(warning)


def _plain(cells: Cells) -> Any:
    """The cells as an Arrow array without a dictionary. A text file's empty cell is a null."""
    if isinstance(cells, Texts):
        strings = as_strings(cells)
        return pc.if_else(pc.is_in(strings, pa.array(["", " "])), None, strings)
    return as_strings(cells) if pa.types.is_dictionary(cells.type) else cells

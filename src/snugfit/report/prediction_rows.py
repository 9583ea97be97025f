"""Predictions as CSV or Parquet, one row for each row of the data, in its order."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from snugfit.data.dataset import Dataset, files_of, share_of
from snugfit.data.encoding.convert import table_for_model
from snugfit.data.encoding.texts import as_strings
from snugfit.data.formats import is_store
from snugfit.data.labels import show_label
from snugfit.data.names import quoted
from snugfit.data.opening import open_source
from snugfit.data.tables.arrow_runtime import plain_allocator
from snugfit.data.tables.table import Table
from snugfit.data.tables.writing import write_csv, write_parquet
from snugfit.errors import InputError
from snugfit.linear.model import LinearModel
from snugfit.linear.prediction import score_windows
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.job import Job

_WRITING_BYTES = 16 * MB


def write_rows(
    model: LinearModel, data: Dataset, keep: list[str], out: BinaryIO, parquet: bool, job: Job
) -> None:
    """`keep` names columns of `data` to copy in front of the predictions."""
    names = _result_names(model)
    table, kept = _kept_columns(model, data, keep, names)
    spare = _WRITING_BYTES + (table.least_bytes if table else 0) * (1 + len(names) // 8)
    with ExitStack() as stack:
        source = stack.enter_context(
            open_source(data, None, job, labelled=False, trained=model.trained)
        )
        stack.enter_context(plain_allocator())
        windows, _ = stack.enter_context(score_windows([model], source, job, spare=(spare, spare)))
        rows = (
            _beside(table, kept, (w.scores for w in windows), job)
            if table
            else (([], w.scores) for w in windows)
        )
        batches = (
            _batch(model, columns, scores, [*kept, *names])
            for columns, scores in stack.enter_context(closing(rows))
        )
        (write_parquet if parquet else write_csv)(batches, out)


def _kept_columns(
    model: LinearModel, data: Dataset, keep: list[str], taken: list[str]
) -> tuple[Table | None, list[str]]:
    if not keep:
        return None, []
    if not model.encoding or is_store(files_of(data)):
        raise InputError("--keep copies columns from a table, and this data is not one. Drop it.")
    if share_of(data) or data.skip_unlabelled:
        raise InputError("keep needs every row, so the Dataset can be neither split nor thinned.")
    table = table_for_model(data, model.encoding, labelled=False)
    kept = list(dict.fromkeys(name for given in keep for name in table.resolve(given, "--keep")))
    table.require(kept, "which --keep names")
    if clash := set(kept) & set(taken):
        raise InputError(
            f"--keep names {quoted(clash.pop())}, which the output has too. Rename it."
        )
    return table, kept


def _beside(
    table: Table, kept: list[str], windows: Iterator[Array], job: Job
) -> Generator[tuple[list[Any], Array]]:
    """Read the table again, and give each of its batches the scores of its rows."""
    waiting: list[Array] = []
    for batch in table.read(kept, job.budget):
        while sum(map(len, waiting)) < batch.size and (more := next(windows, None)) is not None:
            waiting.append(more)
        if not waiting or sum(map(len, waiting)) < batch.size:
            break
        scores, *waiting = np.split(np.concatenate(waiting), [batch.size])
        yield [batch.cells[name] for name in kept], scores
    else:
        if not any(map(len, waiting)) and next(windows, None) is None:
            return
    raise InputError(f"{table.name} changed while it was read. Try again when it is complete.")


def _result_names(model: LinearModel) -> list[str]:
    if not model.classes:
        several = len(model.coef) > 1
        return [f"prediction_{k}" for k in range(len(model.coef))] if several else ["prediction"]
    name = "probability" if model.has_probabilities else "score"
    by_class = [f"{name}_{show_label(label)}" for label in model.classes]
    return ["prediction", *(by_class if len(by_class) > 2 else [name])]


def _batch(model: LinearModel, kept: list[Any], scores: Array, names: list[str]) -> Any:
    kept = [as_strings(each) if pa.types.is_dictionary(each.type) else each for each in kept]
    if not model.classes:
        return pa.table([*kept, *model.predictor.predictions(scores).T], names)
    whole = all(
        isinstance(label, float) and label.is_integer() and abs(label) < 2**53
        for label in model.classes
    )
    classes = pa.array(list(map(int, model.classes)) if whole else model.classes)
    numbers = (
        model.predictor.probabilities(scores)[:, -len(model.coef) :]
        if model.has_probabilities
        else scores
    )
    return pa.table([*kept, classes.take(model.predictor.class_places(scores)), *numbers.T], names)

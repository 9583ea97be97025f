"""`write_predictions`: from a model and data of any size to a file."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from snugfit.data.dataset import (
    Columns,
    Dataset,
    as_list,
    files_of,
    forget_urls,
    is_frame,
    is_stream,
)
from snugfit.data.formats import CODECS, arrow_import_bytes, reader_bytes
from snugfit.errors import InputError
from snugfit.linear.model import LinearModel, model_of
from snugfit.runtime.files import PathLike, check_writable, write_atomically
from snugfit.runtime.job import Job, start_job

_NOT_WRITTEN = (*CODECS, ".zip", ".xlsx", ".tsv", ".arrow", ".feather", ".json", ".jsonl")


def write_predictions(
    model: Any, data: Any, *, out: PathLike, keep: Columns = None, explain: bool = False
) -> None:
    """Write a prediction for each row to a file, as `snugfit predict` does.

    Nothing is held for each row, so the data may be of any size. The work is done under the
    model's own `memory_limit`.

    Parameters
    ----------
    model : estimator
        A fitted estimator of snugfit's.
    data : Dataset, frame or stream
        The rows, which need no labels.
    out : str or path
        The file to write: Parquet if its name ends in ".parquet" or ".pq", and otherwise CSV. It
        has the column `prediction` and, for a classifier, the probabilities or the scores.
    keep : str or list of str, default=None
        Columns of a table to copy in front of the predictions, such as an id.
    explain : bool, default=False
        Whether to add each row's score, and what the intercept and each column add to it.

    Raises
    ------
    InputError
        If the data is an array or does not suit the model, or if the name of `out` suggests
        another format, such as ".json" or ".gz".
    MemoryLimitError
        If the model's `memory_limit` is too small.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import pandas, snugfit
    >>> frame = pandas.DataFrame({"city": ["Oslo", "Rome"] * 20})
    >>> model = snugfit.Ridge().fit(frame, [5, 15] * 20)
    >>> snugfit.write_predictions(model, frame.head(2), out="degrees.csv", keep="city")
    >>> pandas.read_csv("degrees.csv").round(1)
       city  prediction
    0  Oslo         5.2
    1  Rome        14.8
    """
    fitted, data = model_of(model), Dataset(data) if is_frame(data) or is_stream(data) else data
    if not isinstance(data, Dataset):
        raise InputError("This takes a Dataset or a frame. For arrays, call the model's predict.")
    with start_job(model.memory_limit, model.n_jobs, reader_bytes=reader_bytes(data)) as job:
        try:
            predict_into(Path(out), fitted, data, as_list(keep), explain, job)
        finally:
            forget_urls(data)


def predict_into(
    out: Path | None, model: LinearModel, data: Dataset, keep: list[str], explain: bool, job: Job
) -> None:
    """Parquet if the name of `out` says so, and otherwise CSV. None is standard output."""
    suffix = out.suffix.lower() if out else ""
    if suffix in _NOT_WRITTEN:
        raise InputError(
            f"Predictions are plain CSV or Parquet, not {suffix}. Choose another name."
        )
    if out:
        check_writable(out, inputs=[file.path for file in files_of(data)])
    job.budget.require(arrow_import_bytes(), "PyArrow", later=job.later_bytes)
    from snugfit.report.prediction_rows import ExtraColumns, write_rows

    with write_atomically(out) if out else nullcontext(sys.stdout.buffer) as file:
        is_parquet = suffix in (".parquet", ".pq")
        write_rows(model, data, ExtraColumns(keep, explain), file, is_parquet, job)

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
from snugfit.data.formats import arrow_import_bytes, reader_bytes
from snugfit.errors import InputError
from snugfit.linear.model import LinearModel, model_of
from snugfit.runtime.files import PathLike, check_writable, write_atomically
from snugfit.runtime.job import Job, start_job

_NOT_WRITTEN = (
    ".gz",
    ".bz2",
    ".zst",
    ".zip",
    ".xlsx",
    ".tsv",
    ".arrow",
    ".feather",
    ".json",
    ".jsonl",
)


def write_predictions(
    model: Any, data: Any, *, out: PathLike, keep: Columns = None, explain: bool = False
) -> None:
    """Write what `snugfit predict` does, for a fitted estimator and a `Dataset` or a frame."""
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
        write_rows(
            model, data, ExtraColumns(keep, explain), file, suffix in (".parquet", ".pq"), job
        )

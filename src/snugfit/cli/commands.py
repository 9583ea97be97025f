"""The commands. Each imports its work only after the limit is known to have room for it."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from snugfit.cli.options import Data, Json, MemoryLimit, ModelFile, Threads, ZeroBased
from snugfit.data.dataset import Dataset, files_of
from snugfit.errors import InputError
from snugfit.memory.limits import format_size
from snugfit.runtime.files import check_writable, write_atomically

if TYPE_CHECKING:
    from snugfit.runtime.job import Job


class Model(StrEnum):
    logistic = "logistic"
    svm = "svm"


class SvmLoss(StrEnum):
    hinge = "hinge"
    squared_hinge = "squared_hinge"


def train(
    data: Data,
    out: Annotated[Path, Option(metavar="MODEL", help="Where to write the model.")],
    model: Annotated[Model, Option(help="What to fit.")] = Model.logistic,
    loss: Annotated[SvmLoss | None, Option(help="The SVM's loss.", show_default="hinge")] = None,
    C: Annotated[float, Option("-C", metavar="X", help="Inverse strength of the penalty.")] = 1.0,
    no_intercept: Annotated[bool, Option("--no-intercept", help="Fit no intercept.")] = False,
    tol: Annotated[float, Option(metavar="X", help="Stop at this relative duality gap.")] = 1e-4,
    max_passes: Annotated[int, Option(metavar="N", min=1, help="Stop after this many.")] = 1000,
    seed: Annotated[int, Option(metavar="N", min=0, help="Seeds the order of the rows.")] = 0,
    memory_limit: MemoryLimit = "auto",
    device: Annotated[str, Option(metavar="auto|cpu", help="Where to fit.")] = "auto",
    threads: Threads = None,
    zero_based: ZeroBased = None,
    as_json: Json = False,
) -> None:
    """Fit a classifier, certify it and save it."""
    if loss and model != Model.svm:
        raise InputError("--loss is for the SVM. Add --model svm, or drop it.")
    loss_name = "logistic" if model == Model.logistic else (loss or SvmLoss.hinge).value
    dataset = Dataset(data, zero_based=zero_based)
    check_writable(out, inputs=files_of(dataset))
    with _job(memory_limit, threads) as job:
        from snugfit.linear import fitting
        from snugfit.linear.model import Settings
        from snugfit.linear.model_file import save_model
        from snugfit.report.summaries import fit_summary

        fitting.check_device(device)
        settings = Settings(loss_name, C, not no_intercept, tol, max_passes)
        fitted = fitting.fit(dataset, None, settings, seed, job)
        save_model(fitted, out)
    if not fitted.report.converged:
        print(f"warning: {fitted.shortfall('--max-passes')}", file=sys.stderr)
    print(json.dumps(dataclasses.asdict(fitted.report)) if as_json else fit_summary(fitted.report))


def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write the CSV.", show_default="stdout")
    ] = None,
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    zero_based: ZeroBased = None,
) -> None:
    """Write each row's predicted class, with its probability or score."""
    dataset = Dataset(data, zero_based=zero_based)
    if out:
        check_writable(out, inputs=[model, *files_of(dataset)])
    with _job(memory_limit, threads, live=bool(out) or not sys.stdout.isatty()) as job:
        from snugfit.linear.model_file import load_model
        from snugfit.report.predictions import write_predictions

        with write_atomically(out) if out else nullcontext(sys.stdout.buffer) as file:
            write_predictions(load_model(model, job.budget), dataset, file, job)


def evaluate(
    model: ModelFile,
    data: Data,
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    zero_based: ZeroBased = None,
    as_json: Json = False,
) -> None:
    """Measure log loss, AUC and accuracy on labelled data."""
    with _job(memory_limit, threads) as job:
        from snugfit.linear import evaluation
        from snugfit.linear.model_file import load_model
        from snugfit.memory import meter
        from snugfit.report.summaries import metrics_summary

        dataset = Dataset(data, zero_based=zero_based)
        metrics = evaluation.evaluate(load_model(model, job.budget), dataset, None, job)
    print(
        json.dumps(metrics | {"peak_memory": meter.peak()}) if as_json else metrics_summary(metrics)
    )


def convert(
    data: Data,
    out: Annotated[Path, Option(metavar="STORE", help="Where to write the store.")],
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
) -> None:
    """Parse text once into a store, which the other commands read in its place."""
    with _job(memory_limit, threads) as job:
        from snugfit.data.opening import write_store

        write_store(Dataset(data), None, out, job)
    print(f"Wrote {out} ({format_size(out.stat().st_size)}).", file=sys.stderr)


def cache(clear: Annotated[bool, Option("--clear", help="Delete it.")] = False) -> None:
    """Show or clear the cache of parsed files."""
    from snugfit.data.cache import cache_limit, cache_size, clear_cache
    from snugfit.memory.spill import cache_folder

    if clear:
        print(f"Freed {format_size(clear_cache())}.")
    else:
        print(
            f"{cache_folder()} holds {format_size(cache_size())} of {format_size(cache_limit())}."
        )


@contextmanager
def _job(memory_limit: str, threads: int | None, *, live: bool = True) -> Iterator["Job"]:
    from snugfit.report.display import progress_display
    from snugfit.runtime.job import start_job

    with progress_display(live=live) as progress, start_job(memory_limit, threads, progress) as job:
        yield job

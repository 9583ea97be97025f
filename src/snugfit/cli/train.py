"""`snugfit train`."""

import dataclasses
import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from snugfit.cli.options import (
    ENCODING,
    LABELS,
    READING,
    Data,
    Json,
    MemoryLimit,
    Threads,
    with_options,
)
from snugfit.cli.running import running
from snugfit.data.dataset import Dataset, files_of
from snugfit.data.formats import is_store
from snugfit.errors import InputError
from snugfit.runtime.files import check_writable


class Model(StrEnum):
    logistic = "logistic"
    svm = "svm"


class SvmLoss(StrEnum):
    hinge = "hinge"
    squared_hinge = "squared_hinge"


@with_options(LABELS, ENCODING, READING)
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
    validation: Annotated[
        str | None,
        Option(metavar="DATA|SHARE", help="Evaluate on a file, or hold out a share: 0.1."),
    ] = None,
    report: Annotated[Path | None, Option(metavar="HTML", help="Write a page on the fit.")] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Save each pass here, and go on from there.")
    ] = None,
    memory_limit: MemoryLimit = "auto",
    device: Annotated[str, Option(metavar="auto|cpu", help="Where to fit.")] = "auto",
    threads: Threads = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a classifier, certify it and save it."""
    if loss and model != Model.svm:
        raise InputError("--loss is for the SVM. Add --model svm, or drop it.")
    if report and report.resolve() == out.resolve():
        raise InputError(f"--out and --report are both {out}. Give each its own file.")
    loss_name = "logistic" if model == Model.logistic else (loss or SvmLoss.hinge).value
    training, held_out = _split(Dataset(data, **options), validation)
    inputs = [file.path for each in (training, held_out) if each for file in files_of(each)]
    for path in filter(None, (out, report)):
        check_writable(path, inputs)
    with running(training, memory_limit, threads) as job:
        from snugfit.data.converting import check_validation
        from snugfit.linear import fitting
        from snugfit.linear.curves import Curves
        from snugfit.linear.evaluation import evaluate
        from snugfit.linear.model import Settings
        from snugfit.linear.model_file import save_model
        from snugfit.report.html import Quality, write_page
        from snugfit.report.summaries import aligned, fit_lines, metrics_lines

        fitting.check_device(device)
        if held_out and held_out.source != training.source:
            check_validation(training, held_out, job)
        settings = Settings(loss_name, C, not no_intercept, tol, max_passes)
        fitted = fitting.fit(
            fitting.Training(training, seed=seed, checkpoint=checkpoint), settings, job
        )
        save_model(fitted, out)
        result, lines = dataclasses.asdict(fitted.report), fit_lines(fitted.report)
        if held_out or report:
            curves = Curves()
            try:
                metrics = evaluate(fitted, held_out or training, None, job, curves)
            except InputError as error:
                raise InputError(f"{error} (The model is saved in {out}.)") from None
            if held_out:
                result["validation"] = metrics
                lines |= metrics_lines(metrics, "held-out ")
            if report:
                write_page(
                    fitted, Quality("held-out" if held_out else "training", metrics, curves), report
                )
    if not fitted.report.converged:
        print(f"warning: {fitted.shortfall('--max-passes')}", file=sys.stderr)
    print(json.dumps(result) if as_json else aligned(list(lines.items())))


def _split(data: Dataset, validation: str | None) -> tuple[Dataset, Dataset | None]:
    if validation is None:
        return data, None
    try:
        share = float(validation.removesuffix("%")) / (100 if validation.endswith("%") else 1)
    except ValueError:
        other = Dataset(validation, zero_based=data.zero_based)
        return data, other if is_store(files_of(other)) else dataclasses.replace(
            data, source=validation
        )
    return data.split(share)

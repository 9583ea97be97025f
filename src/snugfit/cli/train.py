"""`snugfit train`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from snugfit.cli.model_options import MODEL, check_model_options, search_of, settings_of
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
from snugfit.data.formats import TABLE_SUFFIXES, is_store
from snugfit.errors import InputError
from snugfit.runtime.files import check_writable


@with_options(MODEL, LABELS, ENCODING, READING)
def train(
    data: Data,
    out: Annotated[Path, Option(metavar="MODEL", help="Where to write the model.")],
    tol: Annotated[
        float,
        Option(
            metavar="X",
            help="Stop once the objective is proven to be within this share of its minimum.",
        ),
    ] = 1e-4,
    max_passes: Annotated[
        int,
        Option(
            metavar="N",
            min=1,
            help="Stop after this many passes over the data, even if the fit has not converged.",
        ),
    ] = 1000,
    seed: Annotated[
        int,
        Option(metavar="N", min=0, help="The random seed for the order in which rows are visited."),
    ] = 0,
    validation: Annotated[
        str | None,
        Option(
            metavar="DATA|SHARE",
            help="Evaluate the model on this file, or on this share of the rows, such as 0.1, "
            "which is then left out of the fit.",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        Option(metavar="HTML", help="Write a report on the fit, with charts, to this HTML file."),
    ] = None,
    summary: Annotated[
        bool, Option("--summary", help="Print the coefficients, with standard errors.")
    ] = False,
    checkpoint: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Save the fit in this folder after each pass. If it is interrupted, the same "
            "command goes on from there.",
        ),
    ] = None,
    refreshable: Annotated[
        bool,
        Option(
            "--refreshable",
            help="Also save the state from which `refresh` can quickly fit the model to new files.",
        ),
    ] = False,
    memory_limit: MemoryLimit = "auto",
    device: Annotated[
        str,
        Option(
            metavar="auto|cpu|cuda",
            help="Whether to fit on the CPU or a GPU. auto takes a GPU if the fit would gain.",
        ),
    ] = "auto",
    device_memory_limit: Annotated[
        str, Option(metavar="SIZE", help="The most GPU memory that the fit may hold, such as 8GB.")
    ] = "auto",
    threads: Threads = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Fit on the workers of this Dask scheduler.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a linear model, prove how near it is to the best possible fit, and save it."""
    chosen = {name: options.pop(name) for name in MODEL}
    check_model_options(chosen)
    if summary and any([chosen["auto_features"], *map(options.get, ("curve", "pair", "tfidf"))]):
        raise InputError("Curves, pairs and TF-IDF have no standard errors. Use --report instead.")
    check_model_name(out)
    if report and report.resolve() == out.resolve():
        raise InputError(f"--out and --report are both {out}. Give each its own file.")
    training, held_out = _split(Dataset(data, client=scheduler, **options), validation)
    if refreshable:
        from snugfit.linear.refreshing.window import check_refreshable

        check_refreshable(training, " Or drop --refreshable, and let the first refresh read it.")
    inputs = [file.path for each in (training, held_out) if each for file in files_of(each)]
    for path in filter(None, (out, report)):
        check_writable(path, inputs)
    with running(training, memory_limit, threads, fits=True) as job:
        from snugfit.data.converting import check_validation
        from snugfit.linear import fitting
        from snugfit.linear.cross_validation import cross_validate
        from snugfit.linear.evaluation import evaluate
        from snugfit.linear.model_file import save_model
        from snugfit.linear.solvers.placement import DeviceRequest
        from snugfit.report import summaries
        from snugfit.report.features import terms_of

        if held_out and held_out.source != training.source:
            check_validation(training, held_out, job)
        settings = settings_of(chosen, tol, max_passes)
        rows = fitting.TrainingData(
            training,
            seed=seed,
            checkpoint=checkpoint,
            device=DeviceRequest(device, device_memory_limit),
        )
        if chosen["auto_features"]:
            from snugfit.linear.search.choosing import fit_with_search

            fitted = fit_with_search(rows, settings, job)
        elif chosen["cv"]:
            fitted = cross_validate(rows, settings, search_of(chosen, settings), job)
        else:
            fitted = fitting.fit(rows, settings, job)
        save_model(fitted, out)
        result = summaries.fit_json(fitted) | terms_of(fitted)
        lines = {"model": fitted.settings.describe(), "predicts": summaries.subject(fitted.classes)}
        lines |= summaries.term_lines(terms_of(fitted)) | summaries.fit_lines(fitted.report)
        try:
            if refreshable:
                from snugfit.linear.refreshing import refresh

                job.progress.note("The model is fitted. Storing its rows and duals for a refresh.")
                refresh.refresh(fitted, refresh.RefreshRequest(training, out, out), job)
            if report:
                from snugfit.report.html import quality_of, write_page

                rows_are = "held-out" if held_out else "training"
                quality = quality_of(fitted, held_out or training, None, rows_are, job)
                write_page(fitted, quality, report)
            if held_out:
                metrics = quality.metrics if report else evaluate(fitted, held_out, None, job)
                result["validation"] = metrics
                lines |= summaries.metrics_lines(metrics, "held-out ")
            if summary:
                from snugfit.linear.coefficients import summarise

                coefficients = summarise(fitted, training, None, None, job)
                result["summary"] = coefficients.to_json()
        except InputError as error:
            raise InputError(f"{error} (The model is saved in {out}.)") from None
    warnings = [*fitted.shortfalls("--max-passes"), *fitted.penalty_warnings("--strengths")]
    for warning in warnings + fitted.summary_warnings("--alpha 0 or -C inf") * summary:
        print(f"warning: {warning}", file=sys.stderr)
    if fitted.settings.model == "svr" and not any(map(chosen.get, ("C", "cv", "auto_features"))):
        lines["hint"] = "the best C for svr grows with the target's size, and --cv 5 chooses it"
    elif fitted.encoding and not (fitted.expansion or chosen["auto_features"]):
        lines["hint"] = "--auto-features tries curves, pairs and n-grams, and chooses the penalty"
    texts = [summaries.aligned(list(lines.items())), *([repr(coefficients)] if summary else [])]
    if fitted.report.cross_validation:
        texts.insert(0, summaries.search_text(fitted.report.cross_validation, fitted.settings))
    if fitted.report.feature_search:
        texts.insert(0, summaries.steps_text(fitted.report.feature_search))
    print(json.dumps(result) if as_json else "\n\n".join(texts))


def check_model_name(out: Path) -> None:
    if out.suffix.lower() in (*TABLE_SUFFIXES, ".parquet"):
        raise InputError(f"--out is for the model, and {out} is a table's name. Choose another.")


def _split(data: Dataset, validation: str | None) -> tuple[Dataset, Dataset | None]:
    if validation is None:
        return data, None
    try:
        share = float(validation.removesuffix("%")) / (100 if validation.endswith("%") else 1)
    except ValueError:
        other = Dataset(validation, zero_based=data.zero_based, client=data.client)
        return data, other if is_store(files_of(other)) else dataclasses.replace(
            data, source=validation, time=None, group=None
        )
    return data.split(share)

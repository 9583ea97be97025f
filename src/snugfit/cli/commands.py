"""The commands other than `train`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snugfit.cli.options import (
    ENCODING,
    LABELS,
    READING,
    Data,
    Json,
    MemoryLimit,
    ModelFile,
    Threads,
    with_options,
)
from snugfit.cli.running import running
from snugfit.data.dataset import Dataset, files_of, for_search
from snugfit.errors import InputError
from snugfit.memory import meter
from snugfit.memory.limits import format_size
from snugfit.runtime.files import check_writable


@with_options(READING)
def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Where to write the predictions, as CSV, or as Parquet if it ends in .parquet.",
            show_default="stdout",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMNS",
            help="Copy these columns, such as an id, from the data to the output.",
        ),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Also write how much each column adds to each row's score.")
    ] = False,
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    **options: Any,
) -> None:
    """Write each row's prediction, and a classifier's probabilities or scores."""
    dataset = Dataset(data, **options)
    if out:
        check_writable(out, inputs=[model])
    with running(dataset, memory_limit, threads, live=bool(out) or not sys.stdout.isatty()) as job:
        from snugfit.linear.model_file import load_model
        from snugfit.report.predictions import predict_into

        predict_into(out, load_model(model, job), dataset, keep or [], explain, job)


@with_options(LABELS, READING)
def evaluate(
    model: ModelFile,
    data: Data,
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Measure log loss, AUC and accuracy, or RMSE, MAE and R², on labelled data."""
    dataset = Dataset(data, **options)
    with running(dataset, memory_limit, threads) as job:
        from snugfit.linear import evaluation
        from snugfit.linear.model_file import load_model
        from snugfit.report.summaries import aligned, metrics_lines

        metrics = evaluation.evaluate(load_model(model, job), dataset, None, job)
    text = aligned(list(metrics_lines(metrics).items()))
    print(json.dumps(metrics | {"peak_memory": meter.peak()}) if as_json else text)


@with_options(LABELS, ENCODING, READING)
def convert(
    data: Data,
    out: Annotated[
        Path,
        Option(
            metavar="STORE",
            help="Where to write the store, which is a binary file of the parsed rows.",
        ),
    ],
    auto_features: Annotated[
        bool,
        Option(
            "--auto-features",
            help="Also store the features that `train --auto-features` chooses from.",
        ),
    ] = False,
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    **options: Any,
) -> None:
    """Parse data once into a store, a binary file that the other commands read in its place."""
    dataset = Dataset(data, **options)
    if dataset.zero_based is not None:
        raise InputError("A store keeps indices as they are written. Give that option to `train`.")
    with running(dataset, memory_limit, threads) as job:
        from snugfit.data.converting import write_store

        write_store(for_search(dataset) if auto_features else dataset, None, out, job)
    print(f"Wrote {out} ({format_size(out.stat().st_size)}).", file=sys.stderr)


@with_options(LABELS, ENCODING, READING)
def inspect(
    subject: Annotated[
        list[str],
        Argument(
            metavar="MODEL|DATA...", help="A model's file, or data in any form that `train` reads."
        ),
    ],
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show how data will be read and what its fit needs, or a model's strongest features."""
    dataset = Dataset(subject, **options)
    first = files_of(dataset)[0]
    with running(dataset, memory_limit, threads) as job:
        from snugfit.linear.model_file import is_model, load_model
        from snugfit.report import inspection, summaries

        if is_model(first.head(9)):
            facts = inspection.model_facts(load_model(first.path, job))
            as_text = summaries.model_text
        else:
            facts, as_text = inspection.data_facts(dataset, job), summaries.data_text
    print(json.dumps(facts) if as_json else as_text(facts))


def export(
    model: ModelFile,
    out: Annotated[
        Path,
        Option(
            metavar="FILE", help="The file to write. Its ending, .onnx or .sql, chooses the format."
        ),
    ],
    table: Annotated[
        str, Option(metavar="NAME", help="The database table that the SQL query reads.")
    ] = "data",
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="A column, such as an id, that the SQL query copies to its result.",
        ),
    ] = None,
) -> None:
    """Write a model, with its encoding, as ONNX or as one SQL query."""
    from snugfit.exporting.files import export_model
    from snugfit.linear.model_file import load_model

    for warning in export_model(load_model(model), out, table, keep or [], [model]):
        print(f"warning: {warning}", file=sys.stderr)
    print(f"Wrote {out} ({format_size(out.stat().st_size)}).", file=sys.stderr)


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the parsed files in the cache.")] = False,
) -> None:
    """Show or clear the cache of parsed files."""
    from snugfit.data.cache import cache_limit, cache_size, clear_cache
    from snugfit.memory.spill import cache_folder

    if clear:
        print(f"Freed {format_size(clear_cache())}.")
    else:
        print(
            f"{cache_folder()} holds {format_size(cache_size())} of {format_size(cache_limit())}."
        )

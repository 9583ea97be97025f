"""`snugfit refresh`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from snugfit.cli.options import (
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
from snugfit.cli.train import check_model_name
from snugfit.data.dataset import Dataset


@with_options(LABELS, READING)
def refresh(
    model: ModelFile,
    data: Data,
    out: Annotated[
        Path,
        Option(
            metavar="MODEL", help="Where to write the new model. It may be the old model's file."
        ),
    ],
    keep_old: Annotated[
        bool | None,
        Option(
            "--keep-old/--drop-old",
            help="Whether to keep or drop the rows of files that the model was fitted to, and "
            "that DATA does not name.",
            show_default="drop them, but refuse to drop over half of the files",
        ),
    ] = None,
    max_passes: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Stop after this many passes over the data, even if the fit has not converged.",
            show_default="the model's own setting",
        ),
    ] = None,
    memory_limit: MemoryLimit = "auto",
    threads: Threads = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a saved model again to all of DATA, starting from its last fit and parsing new files."""
    check_model_name(out)
    dataset = Dataset(data, **options)
    with running(dataset, memory_limit, threads, fits=True) as job:
        from snugfit.linear.model_file import load_model
        from snugfit.linear.refreshing import refresh as refreshing
        from snugfit.report import summaries

        refreshing.refuse_model_as_data(data[-1])
        old = load_model(model, job)
        settings = dataclasses.replace(old.settings, max_iter=max_passes or old.settings.max_iter)
        request = refreshing.RefreshRequest(dataset, model, out, keep_old)
        fitted = refreshing.refresh(dataclasses.replace(old, settings=settings), request, job)
    for warning in fitted.shortfalls("--max-passes"):
        print(f"warning: {warning}", file=sys.stderr)
    lines = {"model": settings.describe()} | summaries.fit_lines(fitted.report)
    result = summaries.fit_json(fitted)
    print(json.dumps(result) if as_json else summaries.aligned(list(lines.items())))

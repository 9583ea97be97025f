"""Predictions as CSV, one line for each row of the data."""

import csv
import io
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from snugfit.data.labels import Label, show_label
from snugfit.data.opening import open_source
from snugfit.linear.model import LinearModel
from snugfit.linear.objective.logistic import probabilities
from snugfit.linear.prediction import score_windows
from snugfit.runtime.job import Job

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_predictions(model: LinearModel, data: Any, out: BinaryIO, job: Job) -> None:
    cells = np.array([_as_cell(label) for label in model.classes], object)
    with (
        open_source(data, None, job, labelled=False) as source,
        score_windows(model, source, job) as (windows, _),
    ):
        out.write(_csv([("prediction", "probability" if model.has_probabilities else "score")]))
        for scores, _ in windows:
            numbers = probabilities(scores) if model.has_probabilities else scores
            out.write(_csv(zip(cells[(scores > 0).view(np.uint8)], numbers.tolist(), strict=True)))


def _as_cell(label: Label) -> str:
    """A spreadsheet would run text such as =1+1, and shows it as it is after an apostrophe."""
    is_formula = isinstance(label, str) and label.startswith(_FORMULA_STARTS)
    return f"'{label}" if is_formula else show_label(label)


def _csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()

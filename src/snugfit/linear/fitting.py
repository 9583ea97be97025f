"""From data and settings to a fitted model."""

import math
import numbers
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.labels import MAX_DISTINCT, Label, show_label
from snugfit.data.opening import open_source
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.linear.model import FitReport, LinearModel, Settings, signs
from snugfit.linear.objective.problem import LOSSES, Problem
from snugfit.linear.solvers.checkpoint import Checkpoint, checkpoint_file
from snugfit.linear.solvers.driver import Stopping, drive
from snugfit.linear.solvers.dual_ascent import DualAscent, load_kernels
from snugfit.linear.solvers.plan import reserve_plan
from snugfit.memory import meter
from snugfit.runtime.files import PathLike
from snugfit.runtime.job import Job

_CLASSES_SHOWN = 4


class Training(NamedTuple):
    """What to learn from: a `Dataset`, or arrays."""

    X: Any
    y: Any = None
    weights: Any = None
    seed: int = 0
    checkpoint: PathLike | None = None


def fit(training: Training, settings: Settings, job: Job) -> LinearModel:
    """A fit that stops short says so in its report only."""
    settings = _checked(settings)
    problem = Problem(LOSSES[settings.loss], settings.C, settings.fit_intercept)
    saved = None if training.checkpoint is None else checkpoint_file(training.checkpoint)
    with open_source(training.X, training.y, job, weights=training.weights) as source:
        classes, rows = _two_classes(source), source.used_rows
        if source.features == 0:
            raise InputError(f"{source.name} has labels but no features. Check its format.")
        with job.loading_kernels():
            load_kernels(problem, source)
        encode, stopping = (
            partial(signs, classes=classes),
            Stopping(settings.tol, settings.max_iter),
        )
        with (
            reserve_plan(source, job) as plan,
            closing(DualAscent(problem, source, encode, plan, job, training.seed)) as solver,
        ):
            checkpoint = Checkpoint(saved, _identity(source, classes, settings)) if saved else None
            solution = drive(solver, source.features, stopping, job, checkpoint)
    report = FitReport(
        rows=rows,
        features=source.features,
        objective=solution.bounds.primal,
        gap=solution.bounds.gap,
        converged=solution.bounds.gap <= settings.tol,
        passes=len(solution.gap_by_pass),
        seconds=job.timeline.elapsed,
        peak_memory=meter.peak(),
        memory_limit=job.budget.limit.ceiling,
        bytes_moved={
            "disk_to_memory": source.bytes_from_disk,
            "memory_to_working_set": solver.working_set_bytes,
        },
        gap_by_pass=solution.gap_by_pass,
        seconds_by_phase=job.timeline.seconds_by_phase(),
        memory_by_second=list(map(list, job.timeline.memory)),
        float16=source.float16,
    )
    coef, intercept = solution.best.coef[np.newaxis], np.array([solution.best.intercept])
    return LinearModel(
        coef, intercept, classes, source.first_index, settings, report, encoding=source.encoding
    )


def _identity(source: Source, classes: list[Label], settings: Settings) -> dict[str, Any]:
    """What fixes the optimum. The tolerance, the passes, the seed and the limit may all change."""
    return {
        "loss": settings.loss,
        "C": settings.C,
        "fit_intercept": settings.fit_intercept,
        "data": [source.content_digest(), source.rows, source.features, classes],
    }


def check_device(device: str) -> None:
    if device not in ("auto", "cpu"):
        raise InputError(f'The device is "{device}", but fits run only on the CPU. Use "auto".')


def _checked(settings: Settings) -> Settings:
    C, tol, passes = settings.C, settings.tol, settings.max_iter
    if not (isinstance(C, numbers.Real) and 0 < C < math.inf):
        raise InputError(f"C is {C!r}, and must be a finite number above 0.")
    if not (isinstance(tol, numbers.Real) and 0 <= tol < 1):
        raise InputError(f"tol is {tol!r}, and must be a relative gap: at least 0 and below 1.")
    if not (isinstance(passes, numbers.Integral) and passes >= 1):
        raise InputError(f"max_iter is {passes!r}, and must be a whole number of 1 or more.")
    if settings.fit_intercept not in (True, False):
        raise InputError(f"fit_intercept is {settings.fit_intercept!r}, and must be True or False.")
    return Settings(settings.loss, float(C), bool(settings.fit_intercept), float(tol), int(passes))


def _two_classes(source: Source) -> list[Label]:
    census = source.labels
    census.require_all()
    if len(census.counts) == 2:
        classes = sorted(
            census.counts, key=lambda x: x.lower() if source.encoding and isinstance(x, str) else x
        )
        whole = all(isinstance(label, float) and label.is_integer() for label in classes)
        return list(map(int, classes)) if source.encoding and whole else classes
    if len(census.counts) == 1:
        raise InputError(
            f"{source.name} has only one class: every row has the label "
            f"{show_label(*census.counts)}. A classifier needs rows of two classes."
        )
    by_count = sorted(census.counts, key=census.counts.__getitem__, reverse=True)
    shown = ", ".join(map(show_label, by_count[:_CLASSES_SHOWN]))
    count = f"over {MAX_DISTINCT}" if census.overflowed else len(by_count)
    raise InputError(
        f"{census.first_places[by_count[2]]}: the label {show_label(by_count[2])} is a third "
        f"class. There are {count} ({shown}{', ...' if by_count[_CLASSES_SHOWN:] else ''}), "
        "and snugfit fits two. Relabel the rows as one class against the rest."
    )

"""From data and settings to a fitted model."""

import math
import numbers
import time
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from snugfit.data.labels import MAX_DISTINCT, Label, show_label
from snugfit.data.opening import open_source
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.linear.model import FitReport, LinearModel, Settings, signs
from snugfit.linear.objective.problem import LOSSES, Problem
from snugfit.linear.solvers.driver import Stopping, drive
from snugfit.linear.solvers.dual_ascent import DualAscent, load_kernels
from snugfit.linear.solvers.plan import reserve_plan
from snugfit.memory import meter
from snugfit.runtime.job import Job

_CLASSES_SHOWN = 4


def fit(X: Any, y: Any, settings: Settings, seed: int, job: Job) -> LinearModel:
    """Fit a `Dataset`, or arrays. A fit that stops short says so in its report only."""
    settings = _checked(settings)
    problem = Problem(LOSSES[settings.loss], settings.C, settings.fit_intercept)
    with open_source(X, y, job) as source:
        classes = _two_classes(source)
        if source.features == 0:
            raise InputError(f"{source.name} has labels but no features. Check its format.")
        with job.loading_kernels():
            load_kernels(problem, source)
        encode = partial(signs, classes=classes)
        with (
            reserve_plan(source, job) as plan,
            closing(DualAscent(problem, source, encode, plan, job, seed)) as solver,
        ):
            solution = drive(
                solver, source.features, Stopping(settings.tol, settings.max_iter), job
            )
    report = FitReport(
        rows=source.rows,
        features=source.features,
        objective=solution.bounds.primal,
        gap=solution.bounds.gap,
        converged=solution.bounds.gap <= settings.tol,
        passes=len(solution.gap_by_pass),
        seconds=time.perf_counter() - job.started,
        peak_memory=meter.peak(),
        memory_limit=job.budget.limit.ceiling,
        bytes_moved={
            "disk_to_memory": source.bytes_from_disk,
            "memory_to_working_set": solver.working_set_bytes,
        },
        gap_by_pass=solution.gap_by_pass,
    )
    coef, intercept = solution.best.coef[np.newaxis], np.array([solution.best.intercept])
    return LinearModel(coef, intercept, classes, source.first_index, settings, report)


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
        return sorted(census.counts)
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

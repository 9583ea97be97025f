"""What an estimator does in a job. Importing this loads Numba and the solvers."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from snugfit.data.formats import reader_bytes
from snugfit.data.opening import open_source
from snugfit.data.source import Source
from snugfit.linear import coefficients, evaluation, explaining, fitting
from snugfit.linear.cross_validation import PenaltyGrid, cross_validate
from snugfit.linear.model import LinearModel
from snugfit.linear.offsets import offset_for
from snugfit.linear.prediction import drift_of, score_windows, scoring_in_place
from snugfit.linear.search.choosing import fit_with_search
from snugfit.linear.serving import ResultOf
from snugfit.linear.settings import Settings, checked, checked_flag
from snugfit.linear.solvers.placement import DeviceRequest
from snugfit.memory.arrays import Array
from snugfit.runtime.job import TYPICAL_FIT_BYTES, Job, start_job
from snugfit.runtime.progress import PlainLines

__all__ = [
    "coefficients",
    "collect",
    "evaluation",
    "explaining",
    "fit",
    "job_of",
    "new_data",
    "training_of",
]


def job_of(estimator: Any, X: Any) -> AbstractContextManager[Job]:
    progress = PlainLines() if estimator.verbose else None
    sizes = reader_bytes(X), TYPICAL_FIT_BYTES
    return start_job(
        estimator.memory_limit, estimator.n_jobs, progress, estimator.spill_dir, *sizes
    )


def training_of(
    estimator: Any, X: Any, y: Any, weights: Any, seed: int, start: LinearModel | None
) -> fitting.TrainingData:
    return fitting.TrainingData(
        X, y, weights, seed, estimator.checkpoint, start, _device(estimator)
    )


def fit(estimator: Any, training: fitting.TrainingData, settings: Settings) -> LinearModel:
    is_chosen = isinstance(settings.strength, str) and settings.strength == "auto"
    with job_of(estimator, training.X) as job:
        if checked_flag("auto_features", getattr(estimator, "auto_features", False)):
            if estimator.max_iter == type(estimator).max_iter:  # which suits a plain fit
                settings = dataclasses.replace(settings, max_iter=Settings.max_iter)
            return fit_with_search(training, settings, job)
        if is_chosen:
            settings = checked(dataclasses.replace(settings, strength=1.0))
            return cross_validate(training, settings, PenaltyGrid.of_strength(settings), job)
        return fitting.fit(training, settings, job)


@contextmanager
def new_data(estimator: Any, model: LinearModel, X: Any) -> Iterator[tuple[Source, Job]]:
    """X as rows without labels, after any warnings of drift."""
    trained = model.trained._replace(name=type(estimator).__name__)
    with (
        job_of(estimator, X) as job,
        open_source(X, None, job, labelled=False, trained=trained) as source,
    ):
        drift_of(model, source, job)
        yield source, job


def collect(
    estimator: Any, model: LinearModel, X: Any, result_of: ResultOf, offsets: Array | None
) -> Array:
    one_row = result_of(model.predictor, np.zeros((1, len(model.coef))))
    with new_data(estimator, model, X) as (source, job):
        if offsets is not None:
            source.offset = offset_for(source, model.settings, offsets)
        size = one_row.nbytes * source.used_rows
        with (
            scoring_in_place(source, job, _device(estimator)),
            score_windows([model], source, job, spare=(size, size)) as (windows, _),
        ):
            results = np.empty((source.used_rows, *one_row.shape[1:]), one_row.dtype)
            done = 0
            for scores, *_ in windows:
                results[done : done + len(scores)] = result_of(model.predictor, scores)
                done += len(scores)
    return results


def _device(estimator: Any) -> DeviceRequest:
    return DeviceRequest(estimator.device, estimator.device_memory_limit)

"""`refresh`: a saved model, fitted again to a window of files that has moved on."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from snugfit.data.dataset import Dataset
from snugfit.data.formats import reader_bytes
from snugfit.errors import InputError
from snugfit.linear.estimators.base import LinearEstimator
from snugfit.linear.estimators.loading import estimator_of
from snugfit.linear.model import model_of
from snugfit.linear.model_file import load_model
from snugfit.linear.refreshing import refresh as refreshing
from snugfit.linear.settings import checked
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.files import PathLike
from snugfit.runtime.job import TYPICAL_FIT_BYTES, start_job


def refresh(
    model: Any,
    data: Any,
    *,
    out: PathLike,
    keep_old: bool | None = None,
    memory_limit: LimitSetting = "auto",
    n_jobs: int | None = None,
) -> LinearEstimator:
    """Fit `model` to `data` from where it stands, save the result as `out`, and return it.

    `model` is a model's file, or a fitted estimator whose `tol` and `max_iter` then count. `data`
    is a `Dataset`, or the source of one, and names all the files that the model is to be fitted to.
    Files that an earlier refresh has read are not parsed again, and those that it had but that are
    not named are dropped. With `keep_old=True` they stay, so `data` need only be what is new.
    Dropping over half of them needs `keep_old=False`. The rows' state is kept in a folder beside
    `out`, which may be `model` itself.
    """
    data = data if isinstance(data, Dataset) else Dataset(data)
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    with start_job(memory_limit, n_jobs, None, None, reader_bytes(data), TYPICAL_FIT_BYTES) as job:
        request = refreshing.RefreshRequest(data, path, Path(out), keep_old)
        old = load_model(path, job) if path else model_of(model)
        if not path:
            stopping = {"tol": model.tol, "max_iter": model.max_iter or old.settings.max_iter}
            old = replace(old, settings=checked(replace(old.settings, **stopping)))
            was_chosen = old.report.cross_validation or old.report.feature_search
            if not was_chosen and checked(replace(model._settings(), **stopping)) != old.settings:
                raise InputError(
                    "The estimator's parameters have changed since its fit, and a refresh keeps "
                    "those of the fit. Set them back, or fit it again."
                )
        fitted = refreshing.refresh(old, request, job)
    for warning in fitted.shortfalls("max_iter"):
        warnings.warn(warning, ConvergenceWarning, stacklevel=2)
    return estimator_of(fitted, memory_limit=memory_limit, n_jobs=n_jobs)

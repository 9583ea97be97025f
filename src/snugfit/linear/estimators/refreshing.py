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
    """Fit a model again after its files have changed, going on from its last fit.

    The result is the optimum for all the files, under the model's own settings. Files that an
    earlier refresh has read are not parsed again, because their rows are kept in a folder beside
    the model, whose name is that of `out` with ".state" added.

    Parameters
    ----------
    model : path or estimator
        A model's file, or a fitted estimator, whose `tol` and `max_iter` then apply.
    data : Dataset, or the source of one
        All the files that the model is to be fitted to now. Its other files are dropped.
    out : str or path
        Where to save the new model. It may be the old model's file.
    keep_old : bool or None, default=None
        True keeps the files that `data` does not name, so it need only name the new ones. False
        drops them. None drops them too, but refuses to drop more than half.
    memory_limit : int or str, default="auto"
        A ceiling on the whole process's resident memory, such as "2GB", as for an estimator.
    n_jobs : int or None, default=None
        The number of threads. None uses all cores.

    Returns
    -------
    estimator
        The new model, as it was saved. Its `report_.refresh` says what was kept and dropped.

    Raises
    ------
    InputError
        If the files do not suit the model, if too many would be dropped, or if the estimator's
        parameters have changed since its fit.
    MemoryLimitError
        If `memory_limit` is too small.

    Examples
    --------
    >>> import numpy, snugfit
    >>> rows = [[0.5, 1], [1.5, 3], [2.5, 5]] * 20
    >>> numpy.savetxt("day1.csv", rows, "%g", ",", header="x,y", comments="")
    >>> snugfit.Ridge().fit(snugfit.Dataset("day1.csv", target="y")).save("line.model")
    >>> numpy.savetxt("day2.csv", rows[:30], "%g", ",", header="x,y", comments="")
    >>> snugfit.refresh("line.model", "day*.csv", out="line.model").report_.rows
    90
    """
    refreshing.refuse_model_as_data(data)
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

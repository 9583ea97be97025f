"""Checks on the `y` that an estimator's methods are given."""

from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from snugfit.data.dataset import client_of, is_dask
from snugfit.data.tensors import off_the_gpu
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.messages import warn


def labels_to_fit(X: Any, y: Any, *, several_targets: bool) -> Any:
    """An array, unless `y` is None or a name, has masked entries or stays on Dask's workers."""
    y = off_the_gpu(y)
    if (
        y is None
        or isinstance(y, str)
        or (client_of(X) and is_dask(y) and y.ndim == 1)
        or np.ma.is_masked(y)
    ):
        return y
    y = np.asarray(y)
    if y.dtype.kind == "c":
        raise InputError("Complex data not supported: y must hold classes or real numbers.")
    if y.shape[1:] == (1,):
        y = column_or_1d(y, warn=not several_targets)
    if y.ndim == 2 and not several_targets:
        raise InputError(f"y should be a 1d array, and has shape {y.shape}. Fit each column apart.")
    return y


def labels_are_in_data(y: Any, sample_weight: Any) -> bool:
    if y is None and sample_weight is not None:
        raise InputError("sample_weight needs y. A Dataset names its own column of weights.")
    return y is None


def warn_of_other_spellings(y: Any, classes: Array) -> None:
    """A table's labels ignore letter case and spaces, and those of a separate `y` do not."""
    if not isinstance(classes[0], str):
        return
    by_spelling = {each.strip().casefold(): each for each in classes.tolist()}
    for label in np.setdiff1d(np.asarray(y), classes).tolist():
        if meant := by_spelling.get(str(label).strip().casefold()):
            warn(f"y has {label!r}, which does not count as the class {meant!r}. Spell it so.")
            return

"""scikit-learn's `cv` and `scoring`, as rules that need no copy of the data."""

import numbers
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv

from snugfit.data.dataset import client_of
from snugfit.data.splits import Fold
from snugfit.errors import InputError
from snugfit.linear.cross_validation import DEFAULT_FOLDS, STREAMED, Scorer
from snugfit.linear.estimators.plain import plain_with
from snugfit.linear.fitting import TrainingData
from snugfit.linear.model import Predictor
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_SPLITTING_ROW_BYTES = 80  # that a splitter takes while it runs


def folds_of(
    cv: Any, training: TrainingData, job: Job, params: dict[str, Any], *, stratified: bool = False
) -> int | list[Fold]:
    is_count, has_y = cv is None or isinstance(cv, numbers.Integral), np.ndim(training.y) > 0
    if is_count and (not has_y or client_of(training.X)):  # a splitter's would travel in each pass
        return DEFAULT_FOLDS if cv is None else int(cv)
    if not has_y:
        raise InputError(
            "For a Dataset, cv is the number of folds. To split by time or by group, name that "
            "column, as in Dataset(..., time=...) or group=...."
        )
    y = np.asanyarray(training.y)
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        row = np.argwhere(~np.isfinite(y))[0, 0]
        raise InputError(f"y, row {row}: the label is NaN or infinity. Fix it, or drop the row.")
    rows, splitter = len(y), check_cv(cv, y, classifier=stratified)
    featureless = np.empty((rows, 0))
    size = rows * (_SPLITTING_ROW_BYTES + 2 * splitter.get_n_splits(featureless, y, **params))
    with job.budget.reserve(size, "the folds"):
        splits = splitter.split(featureless, y, **params)
        if not (folds := [Fold(*(_counts(side, rows).take for side in split)) for split in splits]):
            raise InputError("cv yields no folds. If it is a generator, it may be used up.")
    return folds


def scoring_of(scoring: Any) -> str | Scorer:
    if isinstance(scoring, str) and scoring in STREAMED:
        return scoring
    return partial(_by_scorer, get_scorer(scoring))


def _counts(picked: Any, rows: int) -> Array:
    picked = np.asarray(picked)
    counts = np.bincount(np.arange(rows)[picked], minlength=rows)
    return counts.astype(np.min_scalar_type(counts.max()))


def _by_scorer(
    scorer: Any, model: Predictor, scores: Array, targets: Array, weights: Array | None
) -> float:
    """The scorer gets the scores as its X, and an estimator that passes them on."""
    passing = plain_with(model, np.eye(scores.shape[1]), np.zeros(scores.shape[1]))
    labels = np.array(model.classes)[targets.astype(int)] if model.classes else targets
    weighted = {} if weights is None else {"sample_weight": weights}
    return float(scorer(passing, scores, labels, **weighted))

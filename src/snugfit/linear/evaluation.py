"""A model's metrics on labelled data of any size. Rows count by their weights, if they have any."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from snugfit.data.label_sums import LabelMoments, LabelSums, require_range
from snugfit.data.labels import show_label
from snugfit.data.names import listed
from snugfit.data.opening import open_source
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.linear import measures
from snugfit.linear.model import LinearModel, encoded_labels
from snugfit.linear.prediction import Scored, drift_of, score_windows
from snugfit.linear.targets import about_amounts, require_numbers
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.memory.sorting import sorted_pieces
from snugfit.metrics.curves import Curves
from snugfit.metrics.ranking import auc, rank_keys
from snugfit.runtime.job import Job

_KEYS_AT_ONCE = 2**15
_COUNTING_BYTES = 150 * _KEYS_AT_ONCE
_LEAST_SORTING_BYTES = 4 * MB
_ERRORS = measures.squared_errors, measures.absolute_errors, measures.own_losses

Metrics = dict[str, Any]


def evaluate(model: LinearModel, X: Any, y: Any, job: Job) -> Metrics:
    require_one_target(model)
    with open_source(X, y, job, trained=model.trained) as source:
        return metrics_of(model, source, job)


def metrics_of(
    model: LinearModel, source: Source, job: Job, curves: Curves | None = None
) -> Metrics:
    """A metric that does not exist for this model or these rows is None."""
    _check_kind_of_labels(model, source)
    for warning in model.offset_warnings(None):
        job.progress.warn(warning)
    if model.classes:
        metrics = _of_classifier(model, source, job, curves)
    else:
        metrics = _of_regression(model, source, job)
    others = {"skipped_rows": dict(source.skipped), "drift": drift_of(model, source, job)}
    return metrics | {name: found for name, found in others.items() if found}


def require_one_target(model: LinearModel) -> None:
    if not model.classes and len(model.coef) > 1:
        raise InputError("The model has several targets. Use its `score` or `predict` in Python.")


def _total(weight: float, source: Source) -> float:
    if not weight:
        raise InputError(
            f"{source.name} has only weights of zero. Give some row a weight above that."
        )
    return weight


def _of_classifier(model: LinearModel, source: Source, job: Job, curves: Curves | None) -> Metrics:
    rows, sums, area = source.used_rows, np.zeros(3), math.nan
    key = np.dtype(complex if source.weighted else np.uint64)
    ranks = len(model.classes) == 2
    spare = (_COUNTING_BYTES + _LEAST_SORTING_BYTES, _COUNTING_BYTES + key.itemsize * rows * ranks)
    encode = partial(encoded_labels, classes=model.classes)

    def counted(window: Scored) -> Array:
        scores, places, weights, *_ = window
        sums[0] += (weights * measures.hits(model.predictor, scores, places)).sum()
        sums[2] += weights.sum(dtype=float)
        if model.has_probabilities:
            sums[1] += (weights * measures.log_losses(model.predictor, scores, places)).sum()
            if curves and ranks:
                curves.add_probabilities(
                    model.predictor.probabilities(scores)[:, 1], places > 0, weights
                )
        return rank_keys(scores[:, 0], places > 0, weights if source.weighted else None)

    with score_windows([model], source, job, encode=encode, spare=spare) as (windows, room):
        keys = map(counted, windows)
        if ranks:
            ranked: Iterator[Array] = (
                piece[start : start + _KEYS_AT_ONCE]
                for piece in sorted_pieces(
                    keys, rows, (room - _COUNTING_BYTES) // key.itemsize, job.spill_dir, key
                )
                for start in range(0, piece.size, _KEYS_AT_ONCE)
            )
            area = auc(curves.watch(ranked, rows) if curves else ranked)
        for _ in keys:
            pass
    accuracy, log_loss = (sums[:2] / _total(sums[2], source)).tolist()
    return {
        "rows": rows,
        "log_loss": log_loss if model.has_probabilities else None,
        "auc": None if math.isnan(area) else area,
        "accuracy": accuracy,
    }


def _of_regression(model: LinearModel, source: Source, job: Job) -> Metrics:
    predictor, loss, rows = model.predictor, model.predictor.loss, source.used_rows
    errors, moments, origin, of_constant = np.zeros(3), np.zeros(3), None, 0.0
    with score_windows([model], source, job, encode=lambda labels: labels) as (windows, _):
        for scores, targets, weights, numbers, _ in windows:
            require_range(source, numbers, targets[:, np.newaxis], loss.least_target)
            if origin is None:  # sums about a target keep the digits of large and close ones
                origin, constant = targets[0], loss.best_constant(np.array(abs(targets).max() or 1))
            moments += [(weights * (targets - origin) ** power).sum() for power in range(3)]
            errors += [(weights * each(predictor, scores, targets)).sum() for each in _ERRORS]
            if loss.has_deviance:
                of_constant += 2 * (weights * loss.value(targets, constant + 0 * targets)).sum()
    total = _total(moments[0], source)
    (mse, mae, own), (_, shift, square) = (errors / total).tolist(), (moments / total).tolist()
    variance = max(square - shift * shift, 0)
    r2 = 1 - mse / variance if variance else None
    metrics: Metrics = {"rows": rows, "rmse": math.sqrt(mse), "mae": mae, "r2": r2}
    if loss.has_deviance:
        # As with a variance: the deviance from a constant is that from the mean, plus the mean's.
        mean = np.array([shift]) + origin
        of_mean = float(of_constant / total - 2 * loss.value(mean, constant + 0 * mean).item())
        metrics |= {"deviance": own, "d2": 1 - own / of_mean if variance and mean > 0 else None}
    return metrics | ({"pinball_loss": own} if model.settings.model == "quantile" else {})


def check_labels(model: LinearModel, source: Source, job: Job) -> None:
    """That they are ones that the model could have been trained on."""
    _check_kind_of_labels(model, source)
    if not model.classes:
        sums = LabelSums(partial(encoded_labels, classes=[]), None, 1, [None])
        source.reduce(
            partial(sums.moments, model.predictor.loss.least_target), LabelMoments.plus, job
        )


def _check_kind_of_labels(model: LinearModel, source: Source) -> None:
    source.labels.require_all()
    if not model.classes:
        require_numbers(source)
        return
    known = set(model.classes)
    for label, place in source.labels.first_places.items():
        if label not in known:
            advice = about_amounts(model.classes) or "Label the rows as in training."
            raise InputError(
                f"{place}: the label {show_label(label)} is not one of the model's classes, "
                f"{listed(list(map(show_label, model.classes)))}. {advice}"
            )

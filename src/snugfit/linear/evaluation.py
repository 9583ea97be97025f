"""Log loss, AUC and accuracy of a model on labelled data of any size."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from snugfit.data.labels import show_label
from snugfit.data.opening import open_source
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.linear.curves import Curves
from snugfit.linear.model import LinearModel
from snugfit.linear.objective.logistic import Logistic
from snugfit.linear.prediction import score_windows
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.memory.sorting import sorted_pieces
from snugfit.runtime.job import Job

_KEYS_AT_ONCE = 2**15
_COUNTING_BYTES = 100 * _KEYS_AT_ONCE
_LEAST_SORTING_BYTES = 4 * MB
_SIGN_BIT = np.uint64(2**63)

Metrics = dict[str, int | float | None]


def evaluate(model: LinearModel, X: Any, y: Any, job: Job, curves: Curves | None = None) -> Metrics:
    """Rows, log loss (None without probabilities), AUC (None with one class) and accuracy."""
    correct, losses = 0, 0.0
    with open_source(X, y, job, trained=model.trained) as source:
        _check_labels(model, source)
        rows = source.used_rows
        spare = (_COUNTING_BYTES + _LEAST_SORTING_BYTES, _COUNTING_BYTES + 8 * rows)
        with score_windows(model, source, job, labelled=True, spare=spare) as (windows, room):

            def keys() -> Iterator[Array]:
                nonlocal correct, losses
                for scores, targets in windows:
                    correct += int(((scores > 0) == (targets > 0)).sum())
                    losses += float(Logistic().value(targets, scores).sum())
                    if curves:
                        curves.add_scores(scores, targets > 0)
                    yield rank_keys(scores, targets > 0)

            capacity = (room - _COUNTING_BYTES) // 8
            ranked = (
                piece[start : start + _KEYS_AT_ONCE]
                for piece in sorted_pieces(keys(), rows, capacity, job.spill_dir)
                for start in range(0, piece.size, _KEYS_AT_ONCE)
            )
            area = auc(curves.watch(ranked, rows) if curves else ranked)
    return {
        "rows": rows,
        "log_loss": losses / rows if model.has_probabilities else None,
        "auc": None if math.isnan(area) else area,
        "accuracy": correct / rows,
    }


def rank_keys(scores: Array, positive: Array) -> Array:
    """Integers that sort as the scores do. The class takes the place of a score's last bit."""
    bits = (scores + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    ordered = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    return ordered >> 1 << 1 | positive


def auc(ascending_keys: Iterable[Array]) -> float:
    """The chance that a positive row outscores a negative one, a tie counting half."""
    wins = 0.0
    negatives = positives = 0
    last_score, negatives_below_last = None, 0  # a run of ties may cross into the next piece
    for keys in ascending_keys:
        scores, positive = keys >> 1, (keys & 1).astype(bool)
        before = negatives + np.cumsum(~positive) - ~positive
        below = before[np.searchsorted(scores, scores)]
        below[scores == last_score] = negatives_below_last
        # Among ties the negatives sort first, so `before` counts them and `below` does not.
        wins += float((before + below)[positive].sum()) / 2
        last_score, negatives_below_last = scores[-1], below[-1]
        positives += int(positive.sum())
        negatives += int((~positive).sum())
    return wins / (positives * negatives) if positives and negatives else math.nan


def _check_labels(model: LinearModel, source: Source) -> None:
    source.labels.require_all()
    for label, place in source.labels.first_places.items():
        if label not in model.classes:
            raise InputError(
                f"{place}: the label {show_label(label)} is not one of the model's classes, "
                f"{' and '.join(map(show_label, model.classes))}. Label the rows as in training."
            )

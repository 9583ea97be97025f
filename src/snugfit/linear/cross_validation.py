"""Choosing the penalty on held-out rows. A fold is a rule on row numbers, and copies no data."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding.keys import scrambled
from snugfit.data.label_sums import Counts
from snugfit.errors import InputError
from snugfit.linear import measures
from snugfit.linear.fitting import Fitter, Order, Training, open_fitter
from snugfit.linear.leave_one_out import left_out
from snugfit.linear.model import LinearModel, Predictor
from snugfit.linear.paths import fit_in_groups, grid
from snugfit.linear.prediction import Scored, score_windows
from snugfit.linear.settings import Settings, checked
from snugfit.linear.solvers.newton.costs import NARROW
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

DEFAULT_FOLDS = 5
# By scikit-learn's names: each one's measure of a row, and its sign. These hold nothing per row.
STREAMED: dict[str, tuple[measures.Measure, int]] = {
    "accuracy": (measures.hits, 1),
    "neg_log_loss": (measures.log_losses, -1),
    "neg_mean_squared_error": (measures.squared_errors, -1),
    "neg_mean_absolute_error": (measures.absolute_errors, -1),
}
_OWN_LOSS = measures.own_losses, -1  # a loss's usual scoring, if that is none of those
_SCORER_COPIES = 6  # of the held-out scores and labels

# Takes a model and its held-out scores, targets and weights, if any. Higher is better.
Scorer = Callable[[Predictor, Array, Array, Array | None], float]


class Fold(NamedTuple):
    train: Counts
    test: Counts


class Search(NamedTuple):
    strengths: Any  # a list, or their number
    l1_ratios: list[float]
    folds: int | list[Fold] | None  # None leaves one row out, and is for ridge
    scoring: str | Scorer | None = None
    eps: float = 1e-3


def cross_validate(training: Training, settings: Settings, search: Search, job: Job) -> LinearModel:
    """The model of all the rows at the best penalty. Its report has the scores."""
    settings = checked(settings)
    scoring = search.scoring or settings.loss_function().usual_scoring
    with open_fitter(training, settings, job) as fitter:
        paths = grid(fitter, settings, search.strengths, search.l1_ratios, search.eps)
        candidates = [each for path in paths for each in path]
        if search.folds is None and fitter.workspace.source.features < NARROW:
            scores, gap = _leaving_one_out(fitter, candidates, scoring), 0.0
        else:
            given = DEFAULT_FOLDS if search.folds is None else search.folds
            folds = given if isinstance(given, list) else _random_folds(given)
            scores, gap = _by_folds(fitter, candidates, folds, scoring)
        if np.isnan(means := scores.mean(axis=1)).all():
            raise InputError("No strength has a score on every fold. Use fewer folds.")
        best = candidates[int(np.nanargmax(means))]
        job.progress.note(f"Fitting all the rows: {best.describe()}.")
        model = fitter.fit_all_rows(best)
    account = {
        "scoring": scoring if isinstance(scoring, str) else "custom",
        "l1_ratios": [path[0].l1_ratio for path in paths],
        "strengths": [[each.strength for each in path] for path in paths],
        "scores": scores.reshape(len(paths), len(paths[0]), -1).tolist(),
        "gap": gap,
    }
    report = dataclasses.replace(model.report, cross_validation=account)
    return dataclasses.replace(model, report=report)


def _random_folds(count: int) -> list[Fold]:
    if count < 2:
        raise InputError(f"Cross-validation needs 2 folds or more, not {count}.")

    def side(number: int, held_out: bool, row_numbers: Array) -> Array:
        # Scrambled twice, so that the folds are independent of a held-out share.
        draws = scrambled(scrambled((row_numbers + 1).astype(np.uint64))) >> np.uint64(32)
        return (draws % np.uint64(count) == number) == held_out

    return [Fold(partial(side, k, False), partial(side, k, True)) for k in range(count)]


def _by_folds(
    fitter: Fitter, candidates: list[Settings], folds: list[Fold], scoring: str | Scorer
) -> tuple[Array, float]:
    """Each candidate's score on each fold, and the largest gap of those fits."""
    (source, encode, job, *_), gap = fitter.workspace, 0.0
    outputs = fitter.targets.outputs([fold.train for fold in folds])
    orders = [Order(settings, each) for settings in candidates for each in outputs]
    scores = np.empty(len(orders))
    for places, models in fit_in_groups(fitter, orders):
        gap = max(gap, *(model.report.gap for model in models))
        tests = [folds[place % len(folds)].test for place in places]
        for part, size in _turns(fitter, len(models), scoring):
            predictors = [each.predictor for each in models[part]]
            scored = score_windows(models[part], source, job, encode=encode, spare=(size, size))
            with scored as (windows, _):
                scores[places[part]] = _judge(fitter, predictors, tests[part], windows, scoring)
    return scores.reshape(-1, len(folds)), gap


def _leaving_one_out(fitter: Fitter, candidates: list[Settings], scoring: str | Scorer) -> Array:
    fitter.targets.outputs([None])  # which checks the labels and the weights
    if not all(each.is_penalised for each in candidates):
        raise InputError("Leaving one row out needs every alpha above 0. Drop the 0, or set cv.")
    scores = np.empty((len(candidates), 1))
    models = [Predictor([], each) for each in candidates]
    for part, size in _turns(fitter, len(models), scoring):
        alphas = [each.strength for each in candidates[part]]
        with (
            fitter.workspace.job.budget.reserve(size, "the held-out scores"),
            closing(left_out(fitter, alphas, candidates[0].fit_intercept)) as windows,
        ):
            all_rows: list[Counts] = [np.ones_like] * len(alphas)
            scores[part, 0] = _judge(fitter, models[part], all_rows, windows, scoring)
    return scores


def _turns(fitter: Fitter, count: int, scoring: str | Scorer) -> Iterator[tuple[slice, int]]:
    """Which models to judge in one pass, and the bytes that their held-out scores then take."""
    source = fitter.workspace.source
    each = 0 if isinstance(scoring, str) else 8 * source.rows * (2 + 2 * fitter.targets.scores)
    room = fitter.workspace.job.budget.nominal_room(source.held_bytes)
    step = min(count, max(1, room // 4 // max(1, each)))
    for start in range(0, count, step):
        yield slice(start, start + step), each * (step + _SCORER_COPIES)


def _judge(
    fitter: Fitter,
    models: list[Predictor],
    tests: list[Counts],
    windows: Iterable[Scored],
    scoring: str | Scorer,
) -> Array:
    width, sums = fitter.targets.scores, np.zeros((len(models), 2))
    held_out: list[list[tuple[Array, Array, Array]]] = [[] for _ in models]
    for window in windows:
        targets = fitter.targets.of_rows(window.targets, window.row_numbers)
        counts = {test: window.weights * test(window.row_numbers) for test in set(tests)}
        for k, (model, test) in enumerate(zip(models, tests, strict=True)):
            if not (rows := np.flatnonzero(counts[test])).size:
                continue
            scores, weights = window.scores[rows, k * width : (k + 1) * width], counts[test][rows]
            sums[k, 1] += weights.sum()
            if isinstance(scoring, str):
                measure, sign = STREAMED.get(scoring, _OWN_LOSS)
                sums[k, 0] += sign * (weights @ measure(model, scores, targets[rows]))
            else:
                held_out[k].append((scores, targets[rows], weights))
    if not sums[:, 1].all():
        raise InputError("A fold holds out no row that has weight. Use fewer folds.")
    if isinstance(scoring, str):
        return sums[:, 0] / sums[:, 1]
    results = []
    for model, pieces in zip(models, held_out, strict=True):
        scores, targets, weights = map(np.concatenate, zip(*pieces, strict=True))
        results.append(scoring(model, scores, targets, None if (weights == 1).all() else weights))
    return np.array(results)

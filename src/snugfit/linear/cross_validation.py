"""Choosing the penalty on held-out rows."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.label_sums import Counts
from snugfit.data.splits import Fold, folds_in
from snugfit.errors import InputError
from snugfit.execution.columns import sample_norms
from snugfit.linear import measures
from snugfit.linear.fitting import FitRequest, Fitter, TrainingData, open_fitter
from snugfit.linear.leave_one_out import left_out
from snugfit.linear.model import LinearModel, Predictor
from snugfit.linear.paths import fit_in_groups, grid, typical_C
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
_STRENGTHS_WITH_L1, _MOST_DECADES = 20, 12
_SAME_SCORE = 1e-4  # a share within which a strength is no better than one tried before
_SCORER_COPIES = 6  # of the held-out scores and labels

# Takes a model and its held-out scores, targets and weights, if any. Higher is better.
Scorer = Callable[[Predictor, Array, Array, Array | None], float]


class PenaltyGrid(NamedTuple):
    strengths: Any  # a list, or their number. None goes on until the best lies between two others
    l1_ratios: list[float]
    folds: int | list[Fold] | None  # None leaves one row out, and is for ridge
    scoring: str | Scorer | None = None
    eps: float = 1e-3
    or_fewer: bool = False  # folds, if there are too few times or groups

    @staticmethod
    def of_strength(settings: Settings, folds: int | None = None) -> "PenaltyGrid":
        """For the penalty of `settings`, without a grid from the user."""
        strengths = _STRENGTHS_WITH_L1 if settings.l1_ratio else None
        return PenaltyGrid(
            strengths, [settings.l1_ratio], folds or DEFAULT_FOLDS, or_fewer=not folds
        )


def cross_validate(
    training: TrainingData, settings: Settings, search: PenaltyGrid, job: Job
) -> LinearModel:
    """The model of all the rows at the best penalty. Its report has the scores."""
    with open_fitter(training, settings := checked(settings), job) as fitter:
        return best_on_folds(fitter, settings, search)


def best_on_folds(fitter: Fitter, settings: Settings, search: PenaltyGrid) -> LinearModel:
    source, job = fitter.workspace.source, fitter.workspace.job
    scoring = search.scoring or settings.loss_function().usual_scoring
    score: Callable[[list[Settings]], tuple[Array, float]]
    if search.folds is None and source.features < NARROW and not source.split_by:
        score = partial(_leaving_one_out, fitter, scoring)
    else:
        given = DEFAULT_FOLDS if search.folds is None else search.folds
        folds = (
            given
            if isinstance(given, list)
            else folds_in(source, given, job, or_fewer=search.or_fewer or search.folds is None)
        )
        score = partial(_by_folds, fitter, folds, scoring)
    if search.strengths is None:
        candidates, scores, gap = _bracketed(fitter, settings, score)
        paths = [candidates]
    else:
        paths = grid(fitter, settings, search.strengths, search.l1_ratios, search.eps)
        scores, gap = score(candidates := [each for path in paths for each in path])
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
        "has_grid": search.strengths is not None,
    }
    report = dataclasses.replace(model.report, cross_validation=account)
    return dataclasses.replace(model, report=report)


def _bracketed(
    fitter: Fitter, settings: Settings, score: Callable[[list[Settings]], tuple[Array, float]]
) -> tuple[list[Settings], Array, float]:
    """Go by factors of ten for as long as the best is at an end, and then halve the steps."""
    (output, *_), gaps, scores = fitter.targets.outputs([None])[0], [], dict[float, Array]()
    source, executor = fitter.workspace.source, fitter.workspace.executor
    square = sample_norms(source, executor).mean_square * source.rows / max(1, source.entries)
    square = square if 0 < square < math.inf else 1  # of an entry
    first = round(math.log10(typical_C(settings, output, source.used_rows) / square))

    def at(exponent: float) -> Settings:
        strength = settings.strength_at(10.0**exponent, output.total_weight)
        return dataclasses.replace(settings, strength=strength)

    def best_with(*exponents: float) -> float:
        found, gap = score(list(map(at, exponents)))
        gaps.append(gap)
        scores.update(zip(exponents, found, strict=True))
        means = {x: np.nan_to_num(each.mean(), nan=-np.inf) for x, each in scores.items()}
        enough = (most := max(means.values())) - _SAME_SCORE * abs(most)
        return next(exponent for exponent, mean in means.items() if mean >= enough)

    best = best_with(first, first - 1, first + 1)
    while best in (min(scores), max(scores)) and len(scores) < _MOST_DECADES:
        best = best_with(best + np.sign(best - first))
    best_with(best - 0.5, best + 0.5)
    return [at(x) for x in sorted(scores)], np.array([scores[x] for x in sorted(scores)]), max(gaps)


def _by_folds(
    fitter: Fitter, folds: list[Fold], scoring: str | Scorer, candidates: list[Settings]
) -> tuple[Array, float]:
    """Each candidate's score on each fold, and the largest gap of those fits."""
    (source, encode, job, *_), gap = fitter.workspace, 0.0
    outputs = fitter.targets.outputs([fold.train for fold in folds])
    orders = [FitRequest(settings, each) for settings in candidates for each in outputs]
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


def _leaving_one_out(
    fitter: Fitter, scoring: str | Scorer, candidates: list[Settings]
) -> tuple[Array, float]:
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
    return scores, 0.0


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
        counts = {test: window.weights * test(window.split_keys) for test in set(tests)}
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

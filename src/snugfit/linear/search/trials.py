"""Fitting one choice of terms and penalty on the folds of a sample, and scoring it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snugfit.data.expansion.building import ExpansionBuilder, Interaction, Terms
from snugfit.data.expansion.terms import Variable
from snugfit.data.expansion.variables import values_of
from snugfit.data.label_sums import label_windows
from snugfit.data.splits import Fold, folds_in
from snugfit.data.store.reader import Store
from snugfit.errors import InputError
from snugfit.linear.fitting import FitRequest, Fitter, TrainingData
from snugfit.linear.measures import MOST_LOG_LOSS
from snugfit.linear.model import LinearModel
from snugfit.linear.paths import typical_C
from snugfit.linear.prediction import score_windows
from snugfit.linear.settings import Settings
from snugfit.linear.solvers.placement import DeviceChoice, DeviceRequest
from snugfit.linear.solvers.task import Workspace, null_model
from snugfit.linear.targets import Output, Targets
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_FOLDS = 5
# Only so many of the folds are used as hold out these rows, or have these entries to fit.
_HELD_OUT_ROWS, _FITTED_ENTRIES = 20_000, 10_000_000
_DRIFTING_SHARE = 0.2  # of the latest rows, outside the range of the others
_TOL, _PASSES = 1e-3, 50
_SEED = 0  # so that a fit which goes on from a checkpoint chooses the same again


class Candidate(NamedTuple):
    terms: Terms
    C: float  # of the summed loss, so that it suits any number of rows
    # Beside the pairs of `terms`, each fold has those that its own training rows have shown.
    found: tuple[tuple[Interaction, ...], ...]


class CandidateFit(NamedTuple):
    choice: Candidate
    losses: Array  # each held-out row's share of their mean loss. 0 for any other
    slopes: Array  # for each fold and training row: each score's slope, and then the curvature

    @property
    def loss(self) -> float:
        return float(self.losses.sum())


class Trials:
    def __init__(
        self, sample: Store, builder: ExpansionBuilder, settings: Settings, job: Job
    ) -> None:
        self._sample, self._job = sample, job
        self._settings = dataclasses.replace(settings, tol=_TOL, max_iter=_PASSES)
        targets, cpu = Targets(sample, settings, job, None), DeviceChoice(DeviceRequest("cpu"), job)
        workspace = Workspace(sample, targets.encode, job, _SEED, cpu)
        self._fitter = Fitter(workspace, targets, TrainingData(None))
        count = min(_FOLDS * _HELD_OUT_ROWS / sample.rows, _FITTED_ENTRIES / sample.entries)
        self.folds = folds_in(sample, _FOLDS, job, or_fewer=True)[: math.ceil(count)]
        self._outputs = targets.outputs([fold.train for fold in self.folds])
        self._builders, self.drifting = [builder] * len(self.folds), set[Variable]()
        if sample.split_by == "time":  # so that a fold meets the flat ends of its curves
            keys = np.concatenate([x.split_keys().copy() for x in label_windows(sample, None, job)])
            self._builders = [builder.of_rows(sample, x.train(keys), job) for x in self.folds]
            self.drifting = set(self._leaving_their_range(builder.curved, self.folds[0].test(keys)))

    def _leaving_their_range(
        self, numbers: tuple[Variable, ...], later: Array
    ) -> Iterator[Variable]:
        for number, values in zip(
            numbers, values_of(self._sample, list(numbers), self._job), strict=True
        ):
            low, high = self._builders[0].range_of(number)
            if ((values[later] < low) | (values[later] > high)).mean() > _DRIFTING_SHARE:
                yield number

    @property
    def first_C(self) -> float:
        return typical_C(self._settings, self._outputs[0][0], self._sample.rows)

    def run(self, choice: Candidate) -> CandidateFit:
        shape = len(self.folds), self._sample.rows, self._fitter.targets.scores + 1
        with self._job.budget.reserve(4 * math.prod(shape) + 16 * shape[1], "held-out scores"):
            # `full` touches the pages, so that the fits find them counted.
            losses, weights = np.full((2, shape[1]), 0.0)
            slopes = np.full(shape, 0, np.float32)
        for fold, builder, outputs, own, found in zip(
            self.folds, self._builders, self._outputs, slopes, choice.found, strict=True
        ):
            terms = choice.terms._replace(pairs=choice.terms.pairs + found)
            self._sample.expand(builder.expansion(terms), self._job)
            strength = self._settings.strength_at(choice.C, outputs[0].total_weight)
            order = FitRequest(dataclasses.replace(self._settings, strength=strength), outputs)
            (model,) = self._fitter.fit([order])
            for rows, row_losses, row_weights in self._scored(model, fold, outputs, own):
                losses[rows] += row_losses * row_weights
                weights[rows] = row_weights
            del model
        if not weights.any():
            raise InputError("No held-out row has any weight. Check the weights of the classes.")
        return CandidateFit(choice, losses / weights.sum(), slopes)

    @np.errstate(all="ignore")
    def _scored(
        self, model: LinearModel, fold: Fold, outputs: list[Output], out: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yields held-out rows with their losses and weights, and fills in the others' slopes."""
        problems = [model.settings.problem(1.0, len(each.scores))[0] for each in outputs]
        nulls = [
            null_model(*each) for each in zip(problems, (x.view for x in outputs), strict=True)
        ]
        encode = self._fitter.targets.encode
        with score_windows([model], self._sample, self._job, encode=encode) as (windows, _):
            for all_scores, labels, given, rows, keys in windows:
                train, test = fold.train(keys), fold.test(keys)
                for (view, own, _), (loss, *_), null in zip(outputs, problems, nulls, strict=True):
                    targets, weights = view.by_class(labels, given)
                    scores = all_scores[:, own if own[1:] else own[0]]
                    slopes = loss.slopes(targets, scores, null.loss / 10 or 1.0)
                    curvature = (
                        slopes.curvature if loss.is_smooth else np.full(rows.size, null.curvature)
                    )
                    found = np.column_stack([slopes.duals, curvature]) * weights[:, np.newaxis]
                    found /= null.curvature * view.total_weight / len(out)  # into float32's range
                    out[rows[train, np.newaxis], own] = found[train, : len(own)]
                    out[rows[train], -1] += found[train, len(own) :].mean(axis=1)
                    losses = np.nan_to_num(loss.value(targets[test], scores[test]), nan=np.inf)
                    most = MOST_LOG_LOSS if loss.probabilities else np.inf
                    yield rows[test], np.minimum(losses, most), weights[test]

"""A fitted linear model and the account of its fit. Needs no scikit-learn."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding.schema import Encoding, Units
from snugfit.data.expansion.terms import Expansion
from snugfit.data.labels import Label, show_label
from snugfit.data.records.small import SmallReader
from snugfit.data.trained import TrainingSchema
from snugfit.errors import InputError
from snugfit.linear.objective.loss import Loss
from snugfit.linear.settings import Settings
from snugfit.memory.arrays import Array


@dataclass(frozen=True)
class FitReport:
    """How a fit went. Sizes are in bytes."""

    rows: int
    features: int
    objective: float
    gap: float  # (objective - a proven lower bound on the optimum) / objective
    converged: bool
    passes: int
    seconds: float
    peak_memory: int  # of the whole process, since it started
    memory_limit: int
    bytes_moved: dict[str, int]
    gap_by_pass: list[float]
    seconds_by_phase: dict[str, float]
    memory_by_second: list[list[float]] = field(repr=False)  # pairs of seconds and bytes
    float16: bool  # the objective and the gap are then for the rounded data
    gap_is_estimate: bool = False  # without a penalty or a convex loss there is no finite bound
    cross_validation: dict[str, Any] | None = field(default=None, repr=False)
    device: str = "cpu"
    device_reason: str = ""
    peak_device_memory: int = 0
    route: str = ""  # the method that ended the fit. Several are joined by semicolons
    route_reason: str = ""
    skipped_rows: dict[str, int] = field(default_factory=dict)  # of a table, by reason
    had_offsets: bool = False  # or exposures, as an array beside X
    # Of `auto_features`: what each step tried, its held-out loss, and whether it was kept.
    feature_search: list[dict[str, Any]] | None = field(default=None, repr=False)
    # Of a refresh: its `state`, the files that were `kept`, `new` and `dropped`, and `new_levels`.
    refresh: dict[str, Any] | None = None


class Predictor(NamedTuple):
    """What a model makes of its scores, which have a column for each row of its `coef`."""

    classes: list[Label]
    settings: Settings

    @property
    def loss(self) -> Loss:
        return self.settings.loss_function(multi_class=len(self.classes) > 2)

    def class_places(self, scores: Array) -> Array:
        if len(self.classes) == 2:
            return (scores[:, 0] > 0).view(np.uint8)
        return scores.argmax(axis=1)

    def predictions(self, scores: Array) -> Array:
        if self.classes:
            return np.array(self.classes)[self.class_places(scores)]
        return self.loss.predictions(scores)

    def scores(self, scores: Array) -> Array:
        return scores

    def probabilities(self, scores: Array) -> Array:
        return self.loss.probabilities(scores)


@dataclass(frozen=True)
class LinearModel:
    coef: Array  # a row for each score: each target or class, but two classes share one
    intercept: Array
    classes: list[Label]  # none for a regression
    first_index: int | None  # if trained on LIBSVM, the index that stood for column 0
    settings: Settings
    report: FitReport
    column_names: list[str] | None = None  # if trained on a frame of numbers
    encoding: Encoding | None = None  # if trained on a table. `coef` is for its standardised values
    expansion: Expansion | None = None  # if it has curves, pairs or TF-IDF

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}  # and no caches

    @property
    def has_probabilities(self) -> bool:
        return self.predictor.loss.probabilities is not None

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.classes, self.settings)

    @property
    def trained(self) -> TrainingSchema:
        return TrainingSchema(self.encoding, self.first_index, self.coef.shape[1], self.expansion)

    @property
    def is_sparse(self) -> bool:
        """Whether its penalty may hold the weight of a feature that it has seen at 0."""
        return bool(self.settings.l1_ratio or self.settings.positive)

    @cached_property
    def units(self) -> Units:
        return self.encoding.units() if self.encoding else Units()

    @cached_property
    def small_reader(self) -> SmallReader:
        return SmallReader(self.trained, self.column_names)

    def in_original_units(self) -> tuple[Array, Array]:
        """The coefficients and the intercept."""
        if self.encoding:
            return self.encoding.to_original_units(self.coef, self.intercept)
        return self.coef, self.intercept

    @property
    def result_names(self) -> list[str]:
        """Of the columns in which its predictions are written."""
        if not self.classes:
            several = len(self.coef) > 1
            return [f"prediction_{k}" for k in range(len(self.coef))] if several else ["prediction"]
        name = "probability" if self.has_probabilities else "score"
        by_class = [f"{name}_{show_label(label)}" for label in self.classes]
        return ["prediction", *(by_class if len(by_class) > 2 else [name])]

    @property
    def written_classes(self) -> list[Label]:
        """Whole numbers are written as integers."""
        whole = all(
            isinstance(label, float) and label.is_integer() and abs(label) < 2**53
            for label in self.classes
        )
        return list(map(int, self.classes)) if whole else self.classes

    def feature_name(self, feature: int) -> str:
        if self.encoding and self.expansion and feature >= self.expansion.stored:
            return self.expansion.feature_name(feature, self.encoding)
        if self.encoding:
            return self.encoding.feature_name(feature)
        if self.first_index is not None:
            return f"index {feature + self.first_index}"
        return self.column_names[feature] if self.column_names else f"x{feature}"

    def shortfalls(self, more_passes: str) -> list[str]:
        """The warnings for fits that stopped short. `more_passes` names the option."""
        report, tol, found = self.report, self.settings.tol, []
        stronger = "Lower C" if self.settings.family.strength == "C" else "Raise alpha"
        if not report.converged:
            advice = f"Rounding allows no more. {stronger}, raise tol, or scale the features."
            if report.passes >= self.settings.max_iter:
                advice = f"{stronger}, or raise {more_passes}."
            found.append(
                f"The fit stopped after {report.passes} passes with a gap of {report.gap:.2g}, "
                f"above the tolerance of {tol:g}. {advice}"
            )
        folds = None if report.refresh else report.cross_validation  # a refresh fits none
        if folds and (gap := folds["gap"]) > tol:
            found.append(
                f"A fold's fit stopped with a gap of {gap:.2g}, above the tolerance of {tol:g}. "
                f"Leave out the weakest penalties, or raise {more_passes}."
            )
        return found

    def offset_warnings(self, offsets: Array | None) -> list[str]:
        return [
            "The model was fitted with an offset or an exposure, and these figures are without. "
            "Pass it to score or summary, or fit a Dataset that names its column."
        ] * (self.report.had_offsets and offsets is None)

    def summary_warnings(self, no_penalty: str) -> list[str]:
        """For standard errors. `no_penalty` names the options that turn it off."""
        return [
            "The standard errors leave out the penalty, which has shrunk these coefficients. "
            f"For valid ones, fit with {no_penalty}."
        ] * self.settings.is_penalised

    def penalty_warnings(self, grid: str) -> list[str]:
        """For a penalty that is likely to be a mistake. `grid` names the option for those tried."""
        settings, account = self.settings, self.report.cross_validation
        is_inverse = settings.family.strength == "C"
        if settings.l1_ratio and self.report.converged and not self.coef.any():
            weaker = "Raise C" if is_inverse else "Lower alpha"
            advice = "Check the features and the target" if account else weaker
            return [f"The L1 penalty kept no feature, so every row gets the same score. {advice}."]
        if not account or not account.get("has_grid", True):
            return []
        place = account["l1_ratios"].index(settings.l1_ratio)
        scores = np.mean(account["scores"][place], axis=1).tolist()
        tried = sorted(
            dict(zip(account["strengths"][place], scores, strict=True)).items(), reverse=is_inverse
        )
        if tried[1:] and tried[0][0] == settings.strength != 0:
            return [f"Of those tried, the weakest penalty did best. Try weaker ones with {grid}."]
        if tried[1:] and tried[-1][0] == settings.strength and tried[-1][1] > tried[-2][1]:
            return [
                f"Of those tried, the strongest penalty did best. Try stronger ones with {grid}."
            ]
        return []


def model_of(estimator: Any) -> LinearModel:
    if not hasattr(estimator, "_current_model"):
        raise InputError(f"This needs a fitted snugfit estimator, not {type(estimator).__name__}.")
    return estimator._current_model()


def encoded_labels(labels: Array, classes: list[Label]) -> Array:
    """Each label's place in `classes`. Without classes, the labels themselves."""
    if len(classes) == 2:
        return labels == classes[1]
    if not classes:
        return labels
    known = np.array(classes, object if labels.dtype == object else None)
    order = known.argsort()
    return order.take(np.searchsorted(known, labels, sorter=order), mode="clip")

"""A fitted linear model and the account of its fit. Needs no scikit-learn."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit.data.encoding.schema import Encoding
from snugfit.data.labels import Label
from snugfit.data.opening import Trained
from snugfit.errors import InputError
from snugfit.memory.arrays import Array


@dataclass(frozen=True)
class Settings:
    """What the user asked for."""

    loss: str
    C: float
    fit_intercept: bool
    tol: float
    max_iter: int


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


@dataclass(frozen=True)
class LinearModel:
    coef: Array  # one row for each score; two classes share one
    intercept: Array
    classes: list[Label]
    first_index: int | None  # if trained on LIBSVM, the index that stood for column 0
    settings: Settings
    report: FitReport
    column_names: list[str] | None = None  # if trained on a frame of numbers
    encoding: Encoding | None = None  # if trained on a table. `coef` is for its standardised values

    @property
    def has_probabilities(self) -> bool:
        return self.settings.loss == "logistic"

    @property
    def trained(self) -> Trained:
        return Trained(self.encoding, self.first_index, self.coef.shape[1])

    def in_original_units(self) -> tuple[Array, Array]:
        """The coefficients and the intercept."""
        if self.encoding:
            return self.encoding.to_original_units(self.coef, self.intercept)
        return self.coef, self.intercept

    def feature_name(self, feature: int) -> str:
        if self.encoding:
            return self.encoding.feature_name(feature)
        if self.first_index is not None:
            return f"index {feature + self.first_index}"
        return self.column_names[feature] if self.column_names else f"x{feature}"

    def class_places(self, scores: Array) -> Array:
        return (scores > 0).view(np.uint8)

    def targets(self, labels: Array) -> Array:
        return signs(labels, self.classes)

    def predictions(self, scores: Array) -> Array:
        return np.array(self.classes)[self.class_places(scores)]

    def shortfall(self, more_passes: str) -> str:
        """The warning for a fit that stopped short. `more_passes` names the option."""
        return (
            f"The fit stopped after {self.report.passes} passes with a gap of "
            f"{self.report.gap:.2g}, above the tolerance of {self.settings.tol:g}. "
            f"{'Lower C' if self.encoding else 'Scale the features, lower C'}, "
            f"or raise {more_passes}."
        )


def model_of(estimator: Any) -> LinearModel:
    if not hasattr(estimator, "_current_model"):
        raise InputError(f"This needs a fitted snugfit estimator, not {type(estimator).__name__}.")
    return estimator._current_model()


def signs(labels: Array, classes: list[Label]) -> Array:
    """1 for the second class, -1 for the first."""
    return np.where(labels == classes[1], 1.0, -1.0)

"""A fitted linear model and the account of its fit. Needs no scikit-learn."""

from dataclasses import dataclass

import numpy as np

from snugfit.data.labels import Label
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


@dataclass(frozen=True)
class LinearModel:
    coef: Array  # one row for each score; two classes share one
    intercept: Array
    classes: list[Label]
    first_index: int | None  # if trained on LIBSVM, the index that stood for column 0
    settings: Settings
    report: FitReport
    column_names: list[str] | None = None  # if trained on a frame of numbers

    @property
    def has_probabilities(self) -> bool:
        return self.settings.loss == "logistic"

    def targets(self, labels: Array) -> Array:
        return signs(labels, self.classes)

    def predictions(self, scores: Array) -> Array:
        return np.array(self.classes)[(scores > 0).view(np.uint8)]

    def shortfall(self, more_passes: str) -> str:
        """The warning for a fit that stopped short. `more_passes` names the option."""
        return (
            f"The fit stopped after {self.report.passes} passes with a gap of "
            f"{self.report.gap:.2g}, above the tolerance of {self.settings.tol:g}. "
            f"Scale the features, lower C, or raise {more_passes}."
        )


def signs(labels: Array, classes: list[Label]) -> Array:
    """1 for the second class, -1 for the first."""
    return np.where(labels == classes[1], 1.0, -1.0)

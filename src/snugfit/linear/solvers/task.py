"""One problem on one view of the rows, and the best that is known of its optimum.

The tasks of a fit share its passes. They are its classes, its targets, its folds or its strengths.
"""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, LabelWindow
from snugfit.errors import InputError
from snugfit.execution.executor import Executor, Runner
from snugfit.execution.gpu.budget import aligned
from snugfit.linear.objective.bounds import FLOAT32_ROUNDING, Bounds
from snugfit.linear.objective.loss import TINY
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.placement import DeviceChoice
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

OVERFLOW = "The objective overflows. Scale the features and the labels down, or penalise more."

# Float32 is good for numbers that vary by this share of their size, and are within this range.
LEAST_VARIATION, RANGE = 1e-3, 1e20
_ESTIMATED_SHARE = 0.95  # of the tolerance, so that the proof is not a near miss

log = logging.getLogger("snugfit")


class Workspace(NamedTuple):
    """What the tasks of a fit have in common."""

    source: Source
    encode: LabelEncoder  # to a class's place, or to a number
    job: Job
    seed: int
    placement: DeviceChoice
    is_checkpointed: bool = False

    @property
    def executor(self) -> Executor:
        return self.placement.executor(self.source, self.encode)

    @property
    def purpose(self) -> str:
        """For a refusal."""
        return f"fitting {self.source.features:,} features"


@dataclass(eq=False)
class View:
    """The rows' targets and weights, for tasks that differ only in their penalty."""

    typical_targets: Array  # a few rows that stand for all: the classes, or mean ± deviation
    typical_weights: Array  # they sum to the total weight
    class_targets: Array | None = None
    class_weights: Array | None = None
    targets_of: Callable[[Array], Array] | None = None  # row numbers, in place of the labels
    counts_of: Callable[[Array], Array] | None = None  # split keys: how often a fold takes each

    @property
    def total_weight(self) -> float:
        return float(self.typical_weights.sum())

    def mean_target(self, scores: int) -> Array:
        """With several scores, each class's share."""
        targets, shares = self.typical_targets, self.typical_weights / self.total_weight
        return shares @ (targets[:, None] if scores == 1 else np.eye(scores)[targets.astype(int)])

    def of(self, window: LabelWindow) -> tuple[Array, Array]:
        targets, weights = self.by_class(window.targets, window.weights)
        if self.targets_of:
            targets = self.targets_of(window.row_numbers())
        if self.counts_of:
            weights = weights * self.counts_of(window.split_keys())
        return targets, weights

    def by_class(self, labels: Array, weights: Array) -> tuple[Array, Array]:
        """The targets and weights of rows whose labels may be the places of classes."""
        if self.class_targets is None:
            return labels, weights
        places = labels.astype(np.intp)
        if self.class_weights is not None:
            weights = weights * self.class_weights.take(places)
        return self.class_targets.take(places), weights


def device_bytes_of(views: list[View]) -> tuple[int, int]:
    """What the views take of a GPU: in all, and for each row beside that."""
    tables = {id(each): each for view in views for each in (view.class_targets, view.class_weights)}
    targets, counts = (
        {id(rule) for rule in rules if rule}
        for rules in zip(*((view.targets_of, view.counts_of) for view in views), strict=True)
    )
    fixed = sum(aligned(8 * each.size) for each in tables.values() if each is not None)
    return fixed + aligned(1) * len(targets | counts), 8 * len(targets) + 4 * len(counts)


class Handover(Protocol):
    """Carries dual ascent from one fit to the next. It is for a task that is alone, on the CPU."""

    def survey(self, task: "Task", workspace: Workspace) -> Any:
        """The features that are `Occurring`."""

    def start(self, number: int, run: Runner) -> float | None:
        """Set the task's duals and its replica, and return their rounding so far. Or else None."""

    def finish(
        self, number: int, run: Runner, columns: Array, end: Any, rounded: float
    ) -> None: ...


class Stopping(NamedTuple):
    tol: float
    max_passes: int


class NullModel(NamedTuple):
    """The model without features. Its figures are for a row of weight 1."""

    intercept: Array
    loss: float
    slope: float  # the mean size of a dual
    curvature: float


@dataclass(eq=False)
class Task:
    problem: Problem
    view: View
    stopping: Stopping
    coef: Array  # the best so far, with a row for each score
    intercept: Array
    warm: bool = False  # whether those are worth starting from
    bounds: Bounds = Bounds(math.inf, 0.0)  # noqa: RUF009  # immutable
    estimate: Bounds | None = None  # from passes in float32, since the last proof
    gap_by_pass: list[float] = field(default_factory=list)
    stalled: bool = False  # dual ascent has given it up
    finished: bool = False
    route: str = ""  # the last that it took
    route_reason: str = ""
    handover: Handover | None = None

    @property
    def latest(self) -> Bounds:
        return self.estimate or self.bounds

    @property
    def gap(self) -> float:
        return self.latest.gap if self.latest.primal < math.inf else 1.0

    @property
    def is_close(self) -> bool:
        return not self.estimate and self.gap <= max(self.stopping.tol, 2 * self.bounds.rounding)

    @property
    def passes_left(self) -> int:
        return self.stopping.max_passes - len(self.gap_by_pass)

    @functools.cached_property
    def null_model(self) -> NullModel:
        return null_model(self.problem, self.view)

    @property
    def suits_float32(self) -> bool:
        """Whether its targets keep digits in that, and its sums stay within the range."""
        targets, sizes = self.view.typical_targets, (self.problem.C, self.view.total_weight)
        varies = np.ptp(targets) >= LEAST_VARIATION * np.abs(targets).max()
        return bool(varies) and all(
            1 / RANGE < each < RANGE for each in (*sizes, self.null_model.loss)
        )

    def row_curvature(self, rows: float) -> float:
        """Of the objective in one row's score, at the null model, if there are so many rows."""
        return self.problem.C * self.view.total_weight / rows * self.null_model.curvature

    def estimated(self, bounds: Bounds) -> bool:
        """Note bounds that are no proof. Returns whether their point is now worth one."""
        primal, dual, _ = self.estimate or (math.inf, 0.0, 0.0)
        primal, dual = max(min(primal, bounds.primal), TINY), max(dual, bounds.dual)
        self.estimate = Bounds(primal, min(dual, primal), FLOAT32_ROUNDING)
        return bounds.gap <= max(_ESTIMATED_SHARE * self.stopping.tol, 2 * FLOAT32_ROUNDING)

    def move_to(self, coef: Array, intercept: Array | float) -> None:
        """Take weights of which nothing is proven yet."""
        self.coef[:], self.intercept[:], self.warm = coef, intercept, True
        self.bounds = self.bounds._replace(primal=math.inf)

    def offer(self, coef: Array, intercept: Array | float, bounds: Bounds) -> None:
        """Keep the lower primal and the higher dual. A later point wins a tie within rounding."""
        self.estimate = None
        if not math.isfinite(bounds.primal + bounds.dual):
            if self.bounds.primal == math.inf:
                raise InputError(OVERFLOW)
            return
        if bounds.primal <= self.bounds.primal * (1 + bounds.rounding / 2):
            self.coef[:], self.intercept[:], self.warm = coef, intercept, True
            self.bounds = self.bounds._replace(primal=bounds.primal)
        # Of duals that are only estimates, the latest is the best.
        known = self.bounds.dual if self.problem.has_certificate else 0.0
        # A dual is a primal less a gap, so that of a far worse point has lost more digits.
        dual = bounds.dual - bounds.rounding * max(bounds.primal - self.bounds.primal, 0)
        self.bounds = Bounds(self.bounds.primal, max(dual, known), bounds.rounding)


def null_model(problem: Problem, view: View) -> NullModel:
    targets = view.typical_targets
    shares = view.typical_weights / view.total_weight
    mean = view.mean_target(problem.scores)
    intercept = problem.loss.best_constant(mean) if problem.fit_intercept else 0 * mean
    scores = np.tile(intercept, targets.size if problem.scores == 1 else (targets.size, 1))
    loss = float(shares @ problem.loss.value(targets, scores))
    slopes = problem.loss.slopes(targets, scores, loss / 10 or 1.0)
    slope = float((shares @ np.abs(slopes.duals)).mean())
    # That of a parabola with this value and slope, since a non-smooth loss has none of its own.
    curvature = slope * slope / (2 * loss) if loss and slope else 1.0
    if problem.loss.has_deviance:  # which is so flat on one side that the parabola's is too low
        curvature = max(curvature, float(shares @ slopes.curvature))
    return NullModel(intercept, loss, slope, curvature)

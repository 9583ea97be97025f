"""The loop over passes: when to stop, which weights to return, and how to go on after a stop."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from snugfit.errors import InputError
from snugfit.linear.objective.certificate import Bounds, Iterate
from snugfit.linear.solvers.checkpoint import Checkpoint, Fill, State
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job


class Solver(Protocol):
    def freeze(self, buffer: Array) -> Iterate:
        """A copy of the current weights, with its coefficients in `buffer`."""

    def run_pass(self, frozen: Iterate, *, update: bool) -> Bounds: ...

    def between_passes(self, bounds: Bounds) -> None: ...

    def snapshot(self) -> tuple[State, Iterator[Array]]: ...

    def restore(self, state: State, fill: Fill) -> None: ...


class Stopping(NamedTuple):
    tol: float
    max_passes: int


@dataclass
class Solution:
    best: Iterate
    bounds: Bounds
    gap_by_pass: list[float]

    def is_final(self, stopping: Stopping) -> bool:
        close_enough = self.bounds.gap <= max(stopping.tol, 2 * self.bounds.rounding)
        return close_enough or len(self.gap_by_pass) >= stopping.max_passes


def drive(
    solver: Solver,
    features: int,
    stopping: Stopping,
    job: Job,
    checkpoint: Checkpoint | None = None,
) -> Solution:
    """Run passes until the best weights so far are certified by the best dual bound so far."""
    spare = np.empty(features)
    solution = Solution(Iterate(np.empty(features)), Bounds(math.inf, 0.0), [])
    if checkpoint and checkpoint.path.exists():
        _resume(checkpoint, solver, solution)
        job.progress.note(f"Going on from pass {len(solution.gap_by_pass)} of {checkpoint.path}.")
    while not solution.is_final(stopping):
        number = len(solution.gap_by_pass) + 1
        job.progress.stage(f"Pass {number}")
        frozen = solver.freeze(spare)
        # Updates made in the last pass would never be certified.
        bounds = solver.run_pass(frozen, update=number < stopping.max_passes)
        _check(bounds)
        if bounds.primal < solution.bounds.primal:
            solution.best, spare = frozen, solution.best.coef
        solution.bounds = bounds._replace(
            primal=min(bounds.primal, solution.bounds.primal),
            dual=max(bounds.dual, solution.bounds.dual),
        )
        solution.gap_by_pass.append(solution.bounds.gap)
        if not solution.is_final(stopping):
            with job.timeline.phase("solving"):
                solver.between_passes(bounds)
        if checkpoint:
            with job.timeline.phase("checkpoints"):
                _save(checkpoint, solver, solution)
        job.progress.passed(number, solution.bounds.gap)
    return solution


def _check(bounds: Bounds) -> None:
    if not math.isfinite(bounds.primal) or math.isnan(bounds.dual):
        raise InputError("The objective overflows. Scale the features down, or lower C.")
    if bounds.primal == 0:
        raise InputError("The weights leave no rows of one class, or of both. Check them.")


def _save(checkpoint: Checkpoint, solver: Solver, solution: Solution) -> None:
    solver_state, vectors = solver.snapshot()
    state = {
        "intercept": solution.best.intercept,
        "bounds": solution.bounds,
        "gap_by_pass": solution.gap_by_pass,
        "solver": solver_state,
    }
    checkpoint.save(state, itertools.chain([solution.best.coef], vectors))


def _resume(checkpoint: Checkpoint, solver: Solver, solution: Solution) -> None:
    with checkpoint.load() as (state, fill):
        fill(solution.best.coef)
        solution.best.intercept = state["intercept"]
        solution.bounds, solution.gap_by_pass = Bounds(*state["bounds"]), state["gap_by_pass"]
        solver.restore(state["solver"], fill)

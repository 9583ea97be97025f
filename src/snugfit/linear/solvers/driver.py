"""The loop over passes: when to stop, and which weights to return."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from snugfit.errors import InputError
from snugfit.linear.objective.certificate import Bounds, Iterate
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job


class Solver(Protocol):
    def freeze(self, buffer: Array) -> Iterate:
        """A copy of the current weights, with its coefficients in `buffer`."""

    def run_pass(self, frozen: Iterate, *, update: bool) -> Bounds: ...

    def between_passes(self, bounds: Bounds) -> None: ...


class Stopping(NamedTuple):
    tol: float
    max_passes: int


@dataclass
class Solution:
    best: Iterate
    bounds: Bounds
    gap_by_pass: list[float]


def drive(solver: Solver, features: int, stopping: Stopping, job: Job) -> Solution:
    """Run passes until the best weights so far are certified by the best dual bound so far."""
    spare = np.empty(features)
    solution = Solution(Iterate(np.empty(features)), Bounds(math.inf, 0.0), [])
    for number in range(1, stopping.max_passes + 1):
        job.progress.stage(f"Pass {number}")
        frozen = solver.freeze(spare)
        last = number == stopping.max_passes  # updates made now would never be certified
        bounds = solver.run_pass(frozen, update=not last)
        if math.isnan(bounds.primal + bounds.dual):
            raise InputError("The objective overflows. Scale the features down, or lower C.")
        if bounds.primal < solution.bounds.primal:
            solution.best, spare = frozen, solution.best.coef
        solution.bounds = bounds._replace(
            primal=min(bounds.primal, solution.bounds.primal),
            dual=max(bounds.dual, solution.bounds.dual),
        )
        solution.gap_by_pass.append(solution.bounds.gap)
        job.progress.passed(number, solution.bounds.gap)
        if last or solution.bounds.gap <= max(stopping.tol, 2 * bounds.rounding):
            break
        solver.between_passes(bounds)
    return solution

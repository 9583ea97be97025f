"""The passes of dual ascent: the sweep, and those that read or set what it keeps by the rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.products import score_rows
from snugfit.data.rows import copy_rows, sum_rows
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.executor import Pass
from snugfit.execution.shard import Shard
from snugfit.execution.sweep import Share, load_sweep_kernels, sweep
from snugfit.linear.backends import batch_weights, batches
from snugfit.linear.backends.ascent import MiniBatch
from snugfit.linear.objective import certificate
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.dual.features import Occurring
from snugfit.linear.solvers.dual.replica import Replica
from snugfit.linear.solvers.dual.working_set import Candidates
from snugfit.linear.solvers.task import View
from snugfit.memory.arrays import Array
from snugfit.runtime.reproducible import ROUNDING

RELAXING = 0.7  # of a θ that an overshoot has raised, in each pass


class SweepRequest(NamedTuple):
    """What one task wants of a sweep."""

    number: int
    problem: Problem
    view: View
    thetas: Array  # the least, for each tier
    momentum: float  # negative in a pass that does not extrapolate
    margin: float
    probe: float
    rounded: float  # Σ step_norm² over the passes so far
    candidates: Candidates | None  # empty, if a working set wants some


class SweepSums(NamedTuple):
    groups: Array
    step_square: float  # ‖C Δa‖²
    candidates: Candidates | None

    def plus(self, other: "SweepSums") -> "SweepSums":
        if self.candidates and other.candidates:
            self.candidates.merge(other.candidates)
        step_square = self.step_square + other.step_square
        return SweepSums(self.groups + other.groups, step_square, self.candidates)


class SweepResult(NamedTuple):
    coef: Array | None  # the certified weights, by column. None if they stay on a GPU
    intercept: float
    certified: certificate.Certified
    rounded: float
    mass: float  # C Σ |a|
    margin_cost: float  # what a margin of 1 would add to the gap
    slack: float  # Σ |l1 |w| - w v|: about what a lasso's gap would be, were no v beyond l1
    candidates: Candidates | None
    is_proof: bool = True  # or else an estimate, from float32


@dataclass
class Sweep(Pass[list[SweepSums]]):
    """Update every dual once, and certify the new duals with the weights of before."""

    requests: list[SweepRequest]
    batches: int
    seed: int

    def run(self, shard: Shard) -> list[SweepSums]:
        steppers = [_AscentStepper(request, shard) for request in self.requests]
        sweep(shard, list(steppers), self.batches, self.seed, shard.kept(Start))
        for request in self.requests:
            shard.kept(request.number).end_pass()
        return [stepper.sums() for stepper in steppers]

    def combine(self, first: list[SweepSums], second: list[SweepSums]) -> list[SweepSums]:
        return list(map(SweepSums.plus, first, second))

    def finish(self, total: list[SweepSums], shard: Shard) -> list[SweepResult]:
        return list(map(partial(reply, shard), self.requests, total))


class _AscentStepper:
    def __init__(self, request: SweepRequest, shard: Shard) -> None:
        self._request, self._replica = request, shard.kept(request.number)
        self._duals = shard.row_vector(request.number)
        replica, model = self._replica, self._replica.model
        model.scalars[:], model.tiers[:] = model.scalars[0], model.tiers[0]
        model.tiers["theta"] = np.maximum(request.thetas, RELAXING * model.tiers["theta"])
        intercept = float(model.scalars["intercept"][0])
        if request.momentum >= 0:
            model.scalars["intercept"] += request.momentum * (intercept - model.scalars["earlier"])
            model.scalars["earlier"] = intercept
        replica.given = replica.given._replace(margin=request.margin, intercept=intercept)
        # By block, so that the order of the sums does not depend on the threads.
        self._groups = np.zeros((shard.source.block_rows.size, 2, 5))
        self._steps = np.zeros(shard.source.block_rows.size)

    def begin(self, barrier: Array, thread: int) -> None:
        replica = self._replica
        given, features, model = replica.given, replica.features, replica.model
        if not replica.cleared[thread]:
            batch_weights.clear_sums(given, features, model.sums[thread])
            replica.cleared[thread] = True
        batch_weights.begin(given, features, model, self._request.momentum, barrier, thread)

    def load(self, window: Window) -> tuple[MiniBatch, Array, Array]:
        batch = MiniBatch(window.rows, *self._request.view.of(window), self._duals.read(window))
        return batch, np.empty(window.count), batch.duals.copy()

    def advance(self, loaded: Any, share: Share, start: int, end: int) -> None:
        replica, loss = self._replica, self._request.problem.loss
        state = replica.given, replica.features, replica.model
        batches.advance(loss, *state, loaded[0], loaded[1], share, start, end)

    def change(self, batch: int) -> Array:
        features = self._replica.features
        top = (batch + 1 & ~batch).bit_length() - 1
        return self._replica.model.sums[0, : 1 + features.chunks[features.due[top]]]

    def unload(self, window: Window, loaded: Any) -> None:
        (batch, scores, before), request = loaded, self._request
        self._duals.write(window, batch.duals)
        costs, problem = request.problem.C * batch.weights, request.problem
        rows = certificate.ScoredRows(batch.targets, costs, scores, batch.duals)
        sums = certificate.group_sums(problem.loss, rows, request.probe, False, window.bounds)
        self._groups[window.blocks] = sums
        before -= batch.duals
        before *= costs
        self._steps[window.blocks] = np.add.reduceat(np.square(before, before), window.bounds[:-1])
        if request.candidates:
            request.candidates.offer(request.problem.loss, batch, scores, window.row_numbers())

    def sums(self) -> SweepSums:
        return SweepSums(
            self._groups.sum(axis=0), float(self._steps.sum()), self._request.candidates
        )


@np.errstate(all="ignore")
def reply(shard: Shard, request: SweepRequest, sums: SweepSums) -> SweepResult:
    replica: Replica = shard.kept(request.number).on_the_host()
    given, problem = replica.given, request.problem
    # Each row's term is rounded once in a pass, and the errors add up like noise.
    rounded = request.rounded + max(given.step_norm * given.step_norm, sums.step_square)
    total = float(certificate.total_duals(sums.groups)[0])
    over = partial(replica.over_pieces, shard, total, ROUNDING * math.sqrt(given.rows * rounded))
    certified = certificate.certify(problem, sums.groups, request.probe, over)
    cost = slack = 0.0
    if l1 := given.high:
        cost = l1 * sum(over(lambda p: float(np.abs(p.coef[:, 0]) @ p.norms**2)))
        slack = sum(over(lambda p: np.abs(l1 * np.abs(p.coef) - p.coef * p.correlations).sum()))
    coef = np.zeros(shard.source.features)
    coef[replica.features.columns] = replica.model.table["frozen"]
    mass = float(np.abs(sums.groups[:, 3]).sum())
    return SweepResult(
        coef, given.intercept, certified, rounded, mass, cost, slack, sums.candidates
    )


@dataclass
class Start(Pass[None]):
    """Give each of these tasks its replicas."""

    constants: dict[int, batch_weights.Constants]
    features: batch_weights.TieredFeatures

    def run(self, shard: Shard) -> None:
        # A column that is left out occurs only in rows of weight 0, so any number does for it.
        shard.state[Start] = numbers = np.zeros(shard.source.features, np.uint32)
        numbers[self.features.columns] = np.arange(self.features.columns.size, dtype=np.uint32)
        for number, given in self.constants.items():
            shard.state[number] = Replica(given, self.features, shard.team.size)


@dataclass
class OnReplica(Pass[None]):
    """Call a method of a task's replicas that changes them all, or else one that reads one."""

    number: int
    method: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    reads: bool = False

    def run(self, shard: Shard) -> None:
        if not self.reads:
            self.method(shard.kept(self.number).on_the_host(), *self.arguments)

    def finish(self, total: None, shard: Shard) -> Any:
        return (
            self.method(shard.kept(self.number).on_the_host(), *self.arguments)
            if self.reads
            else None
        )


@dataclass
class SomeDuals(Pass[Array]):
    """Read a task's duals of some ascending rows, after setting them if `values` are given."""

    number: int
    rows: Array
    values: Array | None = None

    def run(self, shard: Shard) -> Array:
        shard.kept(self.number)
        if self.values is None:
            return shard.row_vector(self.number).get(self.rows)
        shard.row_vector(self.number).set(self.rows, self.values)
        return np.zeros(0)

    def combine(self, first: Array, second: Array) -> Array:
        return first + second


@dataclass
class Correlations(Pass[Array]):
    """C Σ a x, and then C Σ a. Given weights, the duals are first set to their losses' slopes."""

    number: int
    problem: Problem
    view: View
    weights: tuple[Array, float] | None
    smoothing: float

    def run(self, shard: Shard) -> Array:
        shard.kept(self.number)
        shard.row_vector(self.number)
        return shard.reduce(partial(self._sum, shard), self.combine, shard.rows_per_sum)

    def run_on_gpu(self, shard: Shard) -> Array:
        return shard.kept(Start).correlations(self.number, self.weights, self.smoothing)

    def combine(self, first: Array, second: Array) -> Array:
        return np.add(first, second, first)

    @np.errstate(all="ignore")
    def _sum(self, shard: Shard, windows: Iterator[Window]) -> Array:
        total, stored = np.zeros(shard.source.features + 1), shard.row_vector(self.number)
        for window in windows:
            targets, weights = self.view.of(window)
            if self.weights:
                scores = score_rows(window.rows, window.count, *self.weights)
                slopes = self.problem.loss.slopes(targets, scores, self.smoothing)
                stored.write(window, np.where(weights > 0, slopes.duals, 0))
            sum_rows(window.rows, terms := self.problem.C * weights * stored.read(window), total)
            total[-1] += terms.sum()
        return total


def load_scoring_kernels(problems: list[Problem], source: Source) -> None:
    """For the host's share of passes on a GPU."""
    rows, nothing = source.layout.allocate(0, 0), np.empty(0)
    score_rows(rows, 0, nothing, 0.0)
    sum_rows(rows, nothing, nothing)
    for problem in problems:
        certificate.load_certificate_kernels(problem)


def load_kernels(problems: list[Problem], warm: bool, selects: bool, source: Source) -> None:
    rows, nothing, none = source.layout.allocate(0, 0), np.empty(0), np.empty(0, np.int64)
    features = Occurring(0.0, np.empty(0, "u4"), *np.empty((3, 0), "f4")).in_tiers(1)
    given = batch_weights.Constants(0.0, 0.0, 0.0, 0.0, True, 0.0, 0.0, 0.0, 1)
    state, broken = (given, features, Replica(given, features, 1).model), np.ones(32, np.intp)
    load_sweep_kernels()
    batch_weights.clear_sums(given, features, np.empty(1))
    batch_weights.begin(*state, 0.0, broken, 0)
    for problem in problems:
        certificate.load_certificate_kernels(problem)
        batch, share = MiniBatch(rows, nothing, nothing, nothing), Share(broken, 0, 0, none, none)
        batches.advance(problem.loss, *state, batch, nothing, share, 0, 0)
    if warm:
        score_rows(rows, 0, nothing, 0.0)
    if selects:
        copy_rows(rows, none, rows, none)

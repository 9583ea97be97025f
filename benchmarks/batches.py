"""Sending all the data through a GPU batch by batch, with snugfit's own kernels and bus.

Each rule is a generator that makes one pass and yields the gap, which it recomputes in NumPy.
"""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from snugfit.data.opening import open_source
from snugfit.data.rows import Rows
from snugfit.linear.backends.ascent import Batch, Live, scores_of
from snugfit.linear.backends.gpu.backend import Gpu
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.dual.working_set import priorities
from snugfit.runtime.job import start_job

_MOST_ROUNDS = 8  # on one batch


class Result(NamedTuple):
    seconds: float
    passes: int
    gap: float
    sent: int


class Patience(NamedTuple):
    """A rule stops at the tolerance, or once it is past both of these."""

    tolerance: float
    seconds: float
    sent: float


def run(rule, X, y, limit: int, patience: Patience, **options) -> Result:
    with (
        start_job() as job,
        open_source(X, y, job) as source,
        closing(Gpu(limit, source, 1, 1)) as gpu,
    ):
        steps, seconds, passes = rule(gpu, source, X, y, **options), 0.0, 0
        while True:
            start = time.perf_counter()
            gap_of = next(steps)
            seconds, passes = seconds + time.perf_counter() - start, passes + 1
            gap, sent = gap_of(), gpu.bus.bytes_sent  # the gap is not timed
            if gap <= patience.tolerance or (seconds > patience.seconds and sent > patience.sent):
                return Result(seconds, passes, gap, sent)


def hinge(gpu, source, X, y, *, C: float, effort: float, regroup: bool) -> Iterator:
    """Each batch is solved to the share `effort` of its gap."""
    rng, y = np.random.default_rng(0), y.astype(float)
    live, duals = Live(np.zeros(X.shape[1])), np.zeros(y.size)
    solver = gpu.row_solver(Problem(Hinge(), C, False), live, source, rng, 1)

    def gap() -> float:
        square = live.table @ live.table / 2
        losses = np.maximum(1 - y * (X @ live.table.astype(X.dtype)), 0).sum()
        return 1 - (C * y @ duals - square) / (C * losses + square)

    while True:
        order = rng.permutation(y.size) if regroup else np.arange(y.size)
        for picks in np.array_split(order, -(-y.size // solver.capacity.rows)):
            part = X[picks] if regroup else X[picks[0] : picks[-1] + 1]
            batch = Batch(_rows(part), y[picks], np.ones(picks.size), duals[picks])
            solver.admit(batch, np.empty(0, np.int64))
            target = None
            for _ in range(_MOST_ROUNDS):
                priority = priorities(Hinge(), batch, scores_of(batch, live))
                left = priority[priority > 0].sum()
                if left <= (target := target or effort * left):
                    break
                solver.improve(np.flatnonzero(priority >= 0), left, target, 0.0)
            duals[picks] = batch.duals
        yield gap


def lasso(gpu, source, X, y, *, l1: float, effort: float) -> Iterator:
    """Each batch of columns is solved to the share `effort` of its slope."""
    held, rows, y = gpu.device_columns(source, 1), _rows(X), y.astype(float)
    coef, residuals = np.zeros(X.shape[1]), y.copy()

    def gap() -> float:
        duals = residuals * min(1, l1 / np.abs(residuals.astype(X.dtype) @ X).max())
        primal = residuals @ residuals / 2 + l1 * np.abs(coef).sum()
        return 1 - duals @ (y - duals / 2) / primal

    while True:
        for picks in np.array_split(np.arange(coef.size), -(-coef.size // held.most)):
            held.choose(picks, np.zeros(coef.size))
            held.add(rows, np.ones(y.size))
            part = X[:, picks[0] : picks[-1] + 1]
            slopes = -(residuals.astype(X.dtype) @ part)
            new, _ = held.minimise(slopes, coef[picks], Penalty(l1, 0.0), effort)
            residuals -= part @ (new - coef[picks]).astype(X.dtype)
            coef[picks] = new
        yield gap


def _rows(X: np.ndarray) -> Rows:
    return Rows(np.arange(0, X.size + 1, X.shape[1], dtype=np.uint64), None, X.reshape(-1))

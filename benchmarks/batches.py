"""Sequential batches: the data goes through a GPU part by part, and each part is solved there.

Only their passes are counted, each of which sends all the data once, so the CPU does their
arithmetic. A rule is a generator that makes one pass and yields the gap, recomputed in NumPy.
"""

import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import snugfit
from snugfit.data.rows import Rows
from snugfit.linear.backends import quadratic
from snugfit.linear.backends.ascent import Live, MiniBatch, ascend, scores_of
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.dual.working_set import priorities

WEAKEST = 0.01  # of the lasso's largest useful strength
EFFORTS = (0.3, 0.03)  # the share of its gap, or of its slope, that a batch is solved to
_MOST_ROUNDS = 8  # on one batch


def contest(loss: str, X, y):
    """snugfit's estimator, and the rule for the same problem, which takes the number of batches."""
    if loss == "hinge":
        return snugfit.LinearSVC(loss="hinge", fit_intercept=False), partial(hinge, X, y)
    l1 = WEAKEST * float(np.abs(y @ X).max())
    return snugfit.Lasso(l1 / len(X), fit_intercept=False), partial(lasso, X, y, l1)


def run(
    rule: Iterator[float], tolerance: float, most_passes: float, deadline: float = math.inf
) -> tuple[int, float]:
    """The passes and the gap, once that is within the tolerance, or a limit is past."""
    for passes, gap in enumerate(rule, 1):
        if gap <= tolerance or passes > most_passes or time.monotonic() > deadline:
            break
    return passes, gap


def hinge(X, y, count: int, effort: float = EFFORTS[0], regroup: bool = False) -> Iterator[float]:
    """With C = 1. Batches that `regroup` are drawn anew for each pass."""
    rng, y, problem = np.random.default_rng(0), y.astype(float), Problem(Hinge(), 1.0, False)
    live, duals = Live(np.zeros(X.shape[1])), np.zeros(y.size)
    while True:
        order = rng.permutation(y.size) if regroup else np.arange(y.size)
        for picks in np.array_split(order, count):
            part = X[picks] if regroup else X[picks[0] : picks[-1] + 1]
            rows = Rows(np.arange(0, part.size + 1, X.shape[1], dtype="u8"), None, part.reshape(-1))
            batch, target = MiniBatch(rows, y[picks], np.ones(picks.size), duals[picks]), None
            for _ in range(_MOST_ROUNDS):
                priority = priorities(Hinge(), batch, scores_of(batch, live))
                if (left := priority[priority > 0].sum()) <= (target := target or effort * left):
                    break
                moving = np.flatnonzero(priority >= 0)
                epochs = np.tile(moving, (picks.size // moving.size, 1))
                ascend(problem, batch, rng.permuted(epochs, axis=1).ravel(), live, 0.0)
            duals[picks] = batch.duals
        square = live.table @ live.table / 2
        losses = np.maximum(1 - y * (X @ live.table.astype(X.dtype)), 0).sum()
        yield 1 - (y @ duals - square) / (losses + square)


def lasso(X, y, l1: float, count: int, effort: float = EFFORTS[0]) -> Iterator[float]:
    coef, y = np.zeros(X.shape[1]), y.astype(float)
    parts = [slice(each[0], each[-1] + 1) for each in np.array_split(np.arange(coef.size), count)]
    grams, residuals = [(X[:, part].T @ X[:, part]).astype(float) for part in parts], y.copy()
    while True:
        for part, gram in zip(parts, grams, strict=True):
            slopes, old = -(residuals.astype(X.dtype) @ X[:, part]).astype(float), coef[part].copy()
            edges = (np.full(old.size, edge) for edge in (-l1, l1))
            model = quadratic.Quadratic(gram, 0 * old, slopes, old, *edges)
            coef[part] = quadratic.minimise(model, old, effort, 1e-6)
            residuals -= X[:, part] @ (coef[part] - old).astype(X.dtype)
        duals = residuals * min(1, l1 / np.abs(residuals.astype(X.dtype) @ X).max())
        yield 1 - duals @ (y - duals / 2) / (residuals @ residuals / 2 + l1 * np.abs(coef).sum())

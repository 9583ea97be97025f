"""Working sets of columns, a path and ten classes on Fashion-MNIST, and 1000 generated classes."""

import time
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import scipy.special
from sklearn import linear_model

import snugfit
from benchmarks import fashion
from benchmarks.family import (
    HEADER,
    RESIDENT_SHARE,
    Data,
    an_eighth_resident,
    compare,
    timed,
    warm_up,
)
from benchmarks.pursuit import soonest
from benchmarks.table import print_table
from snugfit.linear.solvers.newton import sizes

ROWS, FEATURES = 3000, 16_000
WEAKEST = 0.01  # of the largest useful strength
TOLERANCE = 1e-4
PATIENCE = 11  # sequential batches are stopped after this many times snugfit's time


@numba.njit(fastmath=True)
def _descend(columns, coef, residuals, l1, epochs):
    """Coordinate descent on columns of norm 1."""
    for _ in range(epochs):
        for j in range(len(columns)):
            correlation = coef[j] + np.dot(columns[j], residuals)
            new = np.sign(correlation) * max(abs(correlation) - l1, 0)
            change = np.float32(new - coef[j])
            if change != 0:
                coef[j] += change
                for i in range(residuals.size):
                    residuals[i] -= change * columns[j, i]


def _sequential(X, y, l1: float, epochs: int, seconds: float) -> tuple[float, int, float]:
    """Each eighth of the columns in turn. They come from memory, and the gap is not timed."""
    columns, coef, residuals = np.ascontiguousarray(X.T), np.zeros(FEATURES), y.astype(np.float32)
    size, spent, passes, gap = int(RESIDENT_SHARE * FEATURES), 0.0, 0, 1.0
    _descend(columns[:0], coef[:0], residuals, l1, 1)
    while spent < seconds and gap > TOLERANCE:
        start = time.perf_counter()
        for first in range(0, FEATURES, size):
            _descend(
                columns[first : first + size].copy(),
                coef[first : first + size],
                residuals,
                l1,
                epochs,
            )
        spent, passes = spent + time.perf_counter() - start, passes + 1
        exact = residuals.astype(float)
        duals = exact * min(1, l1 / np.abs(columns @ residuals).max())
        gap = 1 - duals @ (y - duals / 2) / (exact @ exact / 2 + l1 * np.abs(coef).sum())
    return spent, passes, gap


def lasso(folder: Path, _rows: int, repeats: int) -> None:
    X, y = fashion.relu_features(FEATURES, ROWS)
    data, l1 = Data("wide", X, y.astype(float), folder), WEAKEST * float(np.abs(y @ X).max())
    estimator = snugfit.Lasso(l1 / ROWS, fit_intercept=False, tol=TOLERANCE)
    print_table(f"Lasso, {ROWS} × {FEATURES:,}", HEADER, [compare(data, "Lasso", 1 / l1, repeats)])
    with (
        an_eighth_resident(data),
        mock.patch.object(sizes, "MOST_SIDE", int(RESIDENT_SHARE * FEATURES)),
    ):
        seconds, fitted = timed(lambda: estimator.fit(data.store), repeats)
    results = {"Working set of columns": (seconds, fitted.report_.passes, fitted.gap_)}
    for epochs in (1, 4, 16):
        results[f"Sequential batches, epochs: {epochs}"] = _sequential(
            X, y, l1, epochs, PATIENCE * seconds
        )
    rows = [
        [
            name,
            f"{spent:.2f}",
            f"{spent / seconds:.1f}×" + ", not there" * bool(gap > TOLERANCE),
            f"{passes}",
            f"{gap:.1e}",
        ]
        for name, (spent, passes, gap) in results.items()
    ]
    print_table(
        "With 1/8 of the columns resident", ["Rule", "Seconds", "Ratio", "Passes", "Gap"], rows
    )

    snugfit.fit_path(estimator, X, y, strengths=2, eps=0.9)  # so that the kernels are compiled
    whole, path = timed(
        lambda: snugfit.fit_path(estimator, X, y, strengths=20, eps=WEAKEST), repeats
    )
    hardest, _ = timed(lambda: estimator.fit(X, y), repeats)
    assert all(each.report_.converged for each in path)
    rows = [
        ["The weakest alone", f"{hardest:.2f}", "1.0×"],
        ["All 20", f"{whole:.2f}", f"{whole / hardest:.1f}×"],
    ]
    print_table("A path of 20 strengths", ["Fit", "Seconds", "Ratio"], rows)


def ten_classes(_folder: Path, _rows: int, repeats: int) -> None:
    _classes(*fashion.pixels_and_classes(), "Ten classes from 784 pixels, C = 1", repeats)


def many_classes(_folder: Path, _rows: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(1000, size=20_000)
    X = rng.normal(size=(1000, 20))[y] + rng.normal(size=(y.size, 20))
    _classes(X, y, "1000 Gaussian clusters, 20,000 × 20, C = 1", repeats)


def _classes(X, y, title: str, repeats: int) -> None:
    def objective(model) -> float:
        coef = model.coef_.astype(float)
        scores = X @ coef.T + model.intercept_
        losses = scipy.special.logsumexp(scores, axis=1) - scores[np.arange(y.size), y]
        return losses.sum() + (coef**2).sum() / 2

    warm_up(snugfit.LogisticRegression(max_iter=2), X, y)
    seconds, fitted = timed(lambda: snugfit.LogisticRegression(random_state=0).fit(X, y), repeats)
    assert fitted.report_.converged
    goal, rows = (
        objective(fitted) * (1 + TOLERANCE),
        [[f"snugfit, {fitted.report_.passes} passes", f"{seconds:.1f}", "1.0×"]],
    )
    for name in ("lbfgs", "newton-cg"):
        spent, arrived = soonest(
            lambda effort, name=name: linear_model.LogisticRegression(
                solver=name, max_iter=effort, tol=1e-12
            ).fit(X, y),
            lambda model: objective(model) <= goal,
            3.2 * seconds,
        )
        rows.append(
            [
                f"scikit-learn {name}",
                f"{spent:.1f}",
                f"{spent / seconds:.1f}×" + ", not there" * (not arrived),
            ]
        )
    print_table(title, ["Tool", "Seconds", "Ratio"], rows)

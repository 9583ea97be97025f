"""What should sit in fast memory: the hinge loss on Fashion-MNIST, with 1/8 of it resident.

The rules share snugfit's reader and its kernel of sequential ascent. Those without a working set
give all their memory to one window, get the number of epochs per window that suits them best, and
are not charged for computing their gap.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import snugfit
from benchmarks import fashion
from benchmarks.table import print_table
from snugfit.data.opening import open_source
from snugfit.data.windows import Window, WindowShape, in_order, shuffled
from snugfit.linear.backends.ascent import Live, MiniBatch, ascend, load_ascent_kernels
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.dual import solver
from snugfit.runtime.job import start_job

PROBLEM = Problem(Hinge(), C=1.0, fit_intercept=False)
TOLERANCE = 1e-4
PATIENCE = 12  # a rule is stopped once it has taken this many times the time of the first
RESIDENT_SHARE = 1 / 8
ROUNDS = 32  # so the rows that a sweep holds take a quarter of that share


class Result(NamedTuple):
    seconds: float
    passes: int
    gap: float


def _largest_gaps(store: snugfit.Dataset, size: int, seed: int) -> Result:
    """An ordinary fit, but for the size of its working set, and that it keeps no other rows."""
    usual = solver._plan

    def plan(*arguments):
        made = usual(*arguments)
        return made._replace(
            working_set=int(RESIDENT_SHARE * size) - size // ROUNDS,
            footprint=made.footprint._replace(rounds=ROUNDS, repeats=False),
        )

    model = snugfit.LinearSVC(loss="hinge", C=PROBLEM.C, fit_intercept=False, tol=TOLERANCE)
    with mock.patch.object(solver, "_plan", plan):
        report = model.set_params(device="cpu", random_state=seed).fit(store).report_
    return Result(report.seconds, report.passes, report.gap)


def _windows(store, X, y, regroup: bool, epochs: int, patience: float, seed: int) -> Result:
    rng, live, duals = np.random.default_rng(seed), Live(np.zeros(X.shape[1])), np.zeros(y.size)
    with start_job() as job, open_source(store, None, job) as source:
        load_ascent_kernels(PROBLEM, source.layout)
        shape = WindowShape.within(source, int(RESIDENT_SHARE * X.nbytes), 0)
        window, blocks = Window(source, shape, np.sign), source.block_rows.size
        sequence, result = in_order(blocks, shape.blocks), Result(0.0, 0, 1.0)
        while result.gap > TOLERANCE and result.seconds < patience:
            start = time.perf_counter()
            for chosen in shuffled(blocks, len(sequence), rng) if regroup else sequence:
                window.fill(chosen)
                numbers = window.row_numbers()
                batch = MiniBatch(window.rows, window.targets, window.weights, duals[numbers])
                for _ in range(epochs):
                    ascend(PROBLEM, batch, rng.permutation(window.count), live, 0.0)
                duals[numbers] = batch.duals
            seconds = result.seconds + time.perf_counter() - start
            square = live.table @ live.table / 2
            losses = np.maximum(1 - y * (X @ live.table.astype(X.dtype)), 0).sum()
            gap = 1 - (PROBLEM.C * y @ duals - square) / (PROBLEM.C * losses + square)
            result = Result(seconds, result.passes + 1, min(gap, result.gap))
    return result


def working_sets(folder: Path, _rows: int, repeats: int) -> None:
    X, y = fashion.relu_features()
    store = snugfit.convert(X, y, out=folder / "fashion.store")

    def median(fit: Callable[[int], Result]) -> Result:
        return Result(*map(statistics.median, zip(*map(fit, range(repeats)), strict=True)))

    _largest_gaps(store, X.nbytes, 0)  # so that the kernels are loaded
    gaps = median(partial(_largest_gaps, store, X.nbytes))
    results, patience = {"Largest gaps": gaps}, PATIENCE * gaps.seconds
    for name, regroup in {"Regrouped windows": True, "Sequential batches": False}.items():
        fit = partial(_windows, store, X, y, regroup)
        trials = {epochs: fit(epochs, patience / 3, 0) for epochs in (1, 3, 8)}
        best = min(
            trials, key=lambda each: (max(trials[each].gap, TOLERANCE), trials[each].seconds)
        )
        results[f"{name}, epochs: {best}"] = median(partial(fit, best, patience))
    table = [
        [
            name,
            f"{seconds:.2f}",
            f"{seconds / gaps.seconds:.1f}×" + (", not there" if gap > TOLERANCE else ""),
            f"{passes:g}",
            f"{gap:.1e}",
        ]
        for name, (seconds, passes, gap) in results.items()
    ]
    header = ["Rule", "Seconds", "Ratio", "Passes", "Gap"]
    print_table("Fashion-MNIST, 60,000 × 1000, hinge, C = 1, 1/8 resident", header, table)

"""What should sit in fast memory: the hinge loss on Fashion-MNIST, with 1/8 of it resident.

The rules share snugfit's reader, kernels, threads and certificate. Those without a working set
give all their memory to windows, and get the number of epochs per window that suits them best.
"""

import math
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import snugfit
from benchmarks import fashion
from benchmarks.table import print_table
from snugfit.data.columns import glance
from snugfit.data.opening import open_source
from snugfit.data.windows import WindowShape, in_order
from snugfit.linear.objective.hinge import Hinge
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.driver import Driver
from snugfit.linear.solvers.dual.anchors import Anchoring
from snugfit.linear.solvers.dual.learner import Approach
from snugfit.linear.solvers.dual.solver import DualAscent, load_kernels
from snugfit.linear.solvers.dual.working_set import ROW_BYTES
from snugfit.linear.solvers.placement import DeviceRequest, Placement
from snugfit.linear.solvers.plan import LEAST_WINDOW_BYTES, Plan, Shape
from snugfit.linear.solvers.task import Stopping, Task, View, Workspace
from snugfit.runtime.job import start_job
from snugfit.runtime.progress import Progress
from snugfit.runtime.threads import in_flight

PROBLEM = Problem(Hinge(), C=1.0, fit_intercept=False)
TOLERANCE = 1e-4
PATIENCE = 12  # a rule is stopped once it has taken this many times the time of the first
RESIDENT_SHARE = 1 / 8


class Regrouped(DualAscent):
    def repeat(self, epochs: int) -> None:
        (learner,) = self.learners
        visit = learner.visit

        def again(window, prepared):
            orders = [self._rng.permutation(window.count) for _ in range(epochs - 1)]
            visit(window, prepared._replace(order=np.concatenate([*orders, prepared.order])))

        learner.visit = again


class Sequential(Regrouped):
    def _deal(self):
        return in_order(self._workspace.source.block_rows.size, self._shape.blocks)


class _OutOfTimeError(Exception):
    pass


class _Watch(Progress):
    def __init__(self, seconds: float) -> None:
        self.deadline = time.perf_counter() + seconds

    def passed(self, number: int, gap: float) -> None:
        self.passes, self.gap = number, gap
        if time.perf_counter() > self.deadline:
            raise _OutOfTimeError


class Result(NamedTuple):
    seconds: float
    passes: int
    gap: float


class Rule(NamedTuple):
    solver: type
    epochs: int = 1
    one_window: bool = False  # that takes all the memory, and not several that are read ahead


def _fit(store: snugfit.Dataset, rule: Rule, seconds: float, seed: int = 0) -> Result:
    threads = 1 if rule.one_window else None
    with start_job(n_jobs=threads) as job, open_source(store, None, job) as data:
        view = View(*np.array(list(data.labels.counts.items()), float).T)
        task = Task(
            PROBLEM, view, Stopping(TOLERANCE, 10**6), np.zeros((1, data.features)), np.zeros(1)
        )
        load_kernels(task, data, anchored=False)
        resident, windows = int(RESIDENT_SHARE * data.disk_bytes), in_flight(job.threads)
        selecting = rule.solver is DualAscent
        window_bytes = LEAST_WINDOW_BYTES if selecting else resident // windows
        window = WindowShape.within(data, window_bytes, ROW_BYTES)
        working_set = resident - windows * window.size if selecting else 0
        plan = Plan(Shape(1, window, working_set, 0), job.threads, spill=False, resident_bytes=0)
        job.progress = watch = _Watch(seconds)
        start = time.perf_counter()
        workspace = Workspace(data, np.sign, job, seed, Placement(DeviceRequest("cpu"), job))
        approach = Approach(glance(data, job), Anchoring.NEVER, math.inf)
        solver = rule.solver([task], [approach], workspace, plan)
        if not selecting:
            solver.repeat(rule.epochs)
        with suppress(_OutOfTimeError):
            Driver([task], workspace).run(solver)
        return Result(time.perf_counter() - start, watch.passes, watch.gap)


def working_sets(folder: Path, _rows: int, repeats: int) -> None:
    store = snugfit.convert(*fashion.relu_features(), out=folder / "fashion.store")

    def median(rule: Rule, seconds: float) -> Result:
        results = [_fit(store, rule, seconds, seed) for seed in range(repeats)]
        return Result(*map(statistics.median, zip(*results, strict=True)))

    gaps = median(Rule(DualAscent), math.inf)
    results, patience = {"Largest gaps": gaps}, PATIENCE * gaps.seconds
    for name, solver in {"Regrouped windows": Regrouped, "Sequential batches": Sequential}.items():
        rules = [Rule(solver, epochs, one) for epochs in (1, 3, 8) for one in (False, True)]
        trials = {rule: _fit(store, rule, patience / 3) for rule in rules}
        best = min(rules, key=lambda rule: (max(trials[rule].gap, TOLERANCE), trials[rule].seconds))
        name += f", epochs: {best.epochs}, windows: {'one' if best.one_window else 'several'}"
        results[name] = median(best, patience)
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

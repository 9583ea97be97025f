import dataclasses
import gc
import math
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

from snugfit.data import arrays, source
from snugfit.data.windows import WindowShape
from snugfit.execution import shard
from snugfit.linear.solvers import routes
from snugfit.linear.solvers.dual import solver
from snugfit.linear.solvers.newton import column_set, costs, sizes

WITHIN = WindowShape.within
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # planning compiles many times
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the GPU too
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import


def pytest_collection_finish():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    gc.freeze()  # or every collection would search the frameworks' millions of objects


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports what is still frozen at exit as leaks


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(folder))
    monkeypatch.delenv("SNUGFIT_CACHE_SIZE", raising=False)
    return folder


@pytest.fixture
def quickly():
    """Without a GPU, kernels are emulated, which is ten times as fast as interpreting them."""
    from benchmarks import emulation

    tuning = emulation.TUNING._replace(least_batches=8, side=32, block=512, burst=4)
    with emulation.emulated(tuning) if os.environ.get("TRITON_INTERPRET") == "1" else nullcontext():
        yield


@pytest.fixture
def cramp(monkeypatch):
    """Blocks of 8 rows, and a way to override the plan, so that small data has to stream."""
    monkeypatch.setattr(source, "BLOCK_ROWS", 8)
    monkeypatch.setattr(arrays, "BLOCK_ROWS", 8)

    start, plan = shard.Shard.__init__, solver._plan

    def override(window_bytes, fast=None, spill=False):
        def cramped(self, rows, encode, job, footprint, threads, _):
            rows.keep_resident(3000)
            start(self, rows, encode, job, footprint, threads, spill)

        def within(rows, size, *others):
            return WITHIN(rows, min(size, window_bytes), *others)

        def in_rounds(*arguments):
            made = plan(*arguments)
            made = made._replace(
                footprint=made.footprint._replace(rounds=4 if window_bytes else 32)
            )
            return made if fast is None else made._replace(working_set=fast)

        monkeypatch.setattr(shard.Shard, "__init__", cramped)
        monkeypatch.setattr(WindowShape, "within", within)
        monkeypatch.setattr(solver, "_plan", in_rounds)

    return override


@pytest.fixture
def force(monkeypatch):
    """Send small data down a route that only large data takes."""

    usual = routes.choose

    def choose(route, patience=math.inf):
        def forced(task, *others):
            if route == "dual" and not task.stalled:
                return routes.DUAL_ASCENT, "forced"
            return usual(dataclasses.replace(task, stalled=True), *others)

        if route != "chosen":
            monkeypatch.setattr(routes, "choose", forced)
            monkeypatch.setattr(solver, "_SMALL_ENTRIES", 0)
            monkeypatch.setattr(routes, "patience", lambda *_: patience)
            monkeypatch.setattr(costs.Costs, "is_tiny", lambda *_: False)
        if route in ("sampled", "wide"):
            monkeypatch.setattr(costs.Costs, "is_cheap", lambda *_: False)
            monkeypatch.setattr(column_set, "_FIRST_COLUMNS", 2)
        if (
            route == "wide"
        ):  # most features have only their diagonal, and a support outgrows its set
            monkeypatch.setattr(sizes, "side_within", lambda *_: 5)

    return choose

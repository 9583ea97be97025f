import gc
import math
import os
import signal
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from snugfit.runtime.overrides import overridden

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
    pytest.importorskip("triton")
    from benchmarks import emulation

    tuning = emulation.TUNING._replace(least_batches=8, side=32, block=512, burst=4)
    with emulation.emulated(tuning) if os.environ.get("TRITON_INTERPRET") == "1" else nullcontext():
        yield


@pytest.fixture
def override():
    """Sets fields of `Overrides` until the test ends."""
    with ExitStack() as stack:
        yield lambda **choices: stack.enter_context(overridden(**choices))


@pytest.fixture
def cramp(override):
    """Blocks of 8 rows, and a way to set the size of windows, so that small data has to stream."""
    override(block_rows=8)

    def to(window_bytes, fast=None, spill=False):
        override(window_bytes=window_bytes, resident_bytes=3000, spills=spill)
        override(rounds=4 if window_bytes else 32, working_set_bytes=fast)

    return to


@pytest.fixture
def force(override):
    """Send small data down a route that only large data takes."""

    def choose(route, patience=math.inf):
        if route != "chosen":
            override(dual_ascent=route == "dual", patience=patience)
            override(small_data_has_working_set=False, may_polish=False)
        if route in ("sampled", "wide"):
            override(hessians_are_expensive=True, first_columns=2)
        if route == "wide":
            override(hessian_side=5)  # most features have only their diagonal

    return choose

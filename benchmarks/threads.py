"""How a fit of the click log from a store gains from threads, and what bounds that gain."""

import ctypes
import hashlib
import multiprocessing
import os
import signal
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numba
import numpy as np

import snugfit
from benchmarks import clicks
from benchmarks.table import print_table
from snugfit.runtime.team import Team

CORES = len(os.sched_getaffinity(0))
FORCED = (16, 64)


def click_store(folder: Path, rows: int) -> Path:
    store = folder / f"clicks-{rows}.store"
    if not store.exists():
        snugfit.convert(snugfit.Dataset(clicks.libsvm_file(folder, rows)), out=store)
    return store


def fit(store: Path, threads: int) -> tuple[float, int, str]:
    """The seconds, the passes and a digest of the model's bits."""
    model = snugfit.LogisticRegression(C=0.1, memory_limit="+4GB", n_jobs=threads, random_state=0)
    start = time.perf_counter()
    model.fit(snugfit.Dataset(store))
    seconds = time.perf_counter() - start
    assert model.report_.converged
    digest = hashlib.sha256(model.coef_.tobytes() + model.intercept_.tobytes()).hexdigest()
    return seconds, model.report_.passes, digest[:12]


def serial_shares(store: Path) -> tuple[float, float]:
    """The shares of a one-thread fit outside a team's work, and inside it but holding the GIL.

    They are sampled by a compiled signal handler, since one in Python would wait for the GIL.
    """
    holds_gil = numba.types.ExternalFunction("PyGILState_Check", numba.types.intc())
    counts = np.zeros(4, np.int64)  # whether in a team's work; samples outside, with GIL, without
    pointer = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
    as_pointer, address = (
        pointer(numba.cfunc("int64(int64)")(lambda x: x).address),
        counts.ctypes.data,
    )

    @numba.cfunc("void(intc)")
    def sample(_):
        found = as_pointer(address)
        found[1 if not found[0] else 2 if holds_gil() else 3] += 1

    def run(team, work, most, own=Team.run):
        counts[0] = 1
        own(team, work, most)
        counts[0] = 0

    ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(sample.address))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    with mock.patch.object(Team, "run", run):
        for _ in range(3):
            fit(store, 1)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    return tuple(counts[1:3] / counts.sum())


def scaling(folder: Path, rows: int, repeats: int) -> None:
    store = click_store(folder, rows)
    counts = sorted({CORES, *(1 << k for k in range(CORES.bit_length()))})
    runs, apart = {threads: [] for threads in counts}, []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for _ in range(repeats + 1):  # the first round loads the kernels
            for threads, each in runs.items():
                each.append(fit(store, threads))
            apart.append(max(pool.map(fit, [store] * 2, [1] * 2))[0])
    runs |= {threads: [None, fit(store, threads)] for threads in FORCED if threads > CORES}
    seconds = {k: statistics.median(run[0] for run in each[1:]) for k, each in runs.items()}
    table = [
        [f"{k}", f"{seconds[k]:.2f}", f"{seconds[1] / seconds[k]:.2f}×", *map(str, each[1][1:])]
        for k, each in runs.items()
    ]
    header = ["Threads", "Seconds", "Speed", "Passes", "Bits"]
    print_table(f"{rows:,} clicks on {CORES} cores", header, table)
    ceiling = 2 * seconds[1] / statistics.median(apart[1:])
    print(f"\nTwo one-thread fits, side by side, get {ceiling:.2f}× as much done as one.")
    alone, locked = serial_shares(store)
    print(f"Of a one-thread fit, {alone:.1%} is for one thread, and {locked:.1%} holds the GIL.")

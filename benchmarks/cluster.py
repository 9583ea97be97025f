"""The click log on a local Dask cluster, whose workers are processes of one thread."""

import itertools
import json
import os
import signal
import statistics
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import snugfit
from benchmarks import clicks
from benchmarks.table import print_table
from benchmarks.threads import click_store
from snugfit.memory import meter
from snugfit.runtime.progress import PlainLines

MB = 10**6
# The scheduler serves HTTP even so, and clusters that start together would race for its usual port.
NO_DASHBOARD = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
WORKER_MEMORY = 700 * MB
MODELS = {
    "Logistic": lambda **given: snugfit.LogisticRegression(C=0.1, **given),
    "Hinge": lambda **given: snugfit.LinearSVC(loss="hinge", C=0.03, **given),
}


@contextmanager
def cluster(workers: int, memory: int = WORKER_MEMORY):
    import distributed

    options = {"threads_per_worker": 1, "memory_limit": memory, **NO_DASHBOARD}
    with distributed.Client(n_workers=workers, host="127.0.0.1", **options) as client:
        yield client


def killing(folder: Path, rows: int) -> dict:
    """Under a limit, with SIGKILL to one of two workers in the fourth pass."""
    import dask

    path, notes, peaks = clicks.libsvm_file(folder, rows), [], []
    best = MODELS["Logistic"](tol=1e-6).fit(snugfit.Dataset(path)).report_.objective
    with cluster(2) as client:

        def kill(_, name: str) -> None:
            if name == "Pass 4" and not peaks:
                peaks.extend(client.run(meter.peak).values())
                victim = min(client.run(os.getpid).values())
                threading.Timer(0.1, os.kill, (victim, signal.SIGKILL)).start()

        with mock.patch.multiple(PlainLines, stage=kill, note=lambda _, text: notes.append(text)):
            model = MODELS["Logistic"](verbose=1).fit(snugfit.Dataset(path, client=client))
        peaks.extend(client.run(meter.peak).values())
    return {
        "lost": sum("is lost" in note for note in notes),
        "passes": model.report_.passes,
        "gap": model.gap_,
        "excess": model.report_.objective / best - 1,
        "peaks": peaks,
        "spill": int(dask.config.get("distributed.worker.memory.spill") * WORKER_MEMORY),
    }


def speed(folder: Path, rows: int, repeats: int) -> None:
    """From a store in the page cache. All processes have loaded their kernels."""
    store, seconds, passes = click_store(folder, rows), {}, {}
    with cluster(2) as client:
        ways = {"One process with two threads": None, "Two workers": client}
        for _ in range(repeats + 1):
            for name, where in ways.items():
                model, began = MODELS["Logistic"](n_jobs=2), time.perf_counter()
                report = model.fit(snugfit.Dataset(store, client=where)).report_
                seconds.setdefault(name, []).append(time.perf_counter() - began)
                passes[name] = report.passes
                assert report.converged
        peak = max(client.run(meter.peak).values())
    one, two = (statistics.median(each[1:]) for each in seconds.values())
    table = [
        [name, f"{taken:.1f}", f"{taken / one:.2f}×", f"{passes[name]}"]
        for name, taken in zip(ways, (one, two), strict=True)
    ]
    title = f"{rows:,} rows. The workers' peak is {peak // MB}MB"
    print_table(title, ["", "Seconds", "Ratio", "Passes"], table)


def sorted_by_label(folder: Path, rows: int, _repeats: int) -> None:
    """The yardstick is one machine's fit of the same rows, before they were sorted."""
    X, y = clicks.matrix(rows)
    order, table = np.argsort(y, kind="stable"), []
    mixed = snugfit.convert(X, y, out=folder / "mixed.store")
    snugfit.convert(X[order], y[order], out=folder / "sorted.store")
    del X
    alone = {name: make().fit(mixed).report_ for name, make in MODELS.items()}
    for workers, memory in itertools.product((2, 8), (WORKER_MEMORY, 2 * WORKER_MEMORY)):
        with cluster(workers, memory) as client:
            for name, make in MODELS.items():
                report = make().fit(snugfit.Dataset(folder / "sorted.store", client=client)).report_
                moved = report.bytes_moved["to_workers"] + report.bytes_moved["from_workers"]
                row = [name, f"{workers} of {memory // MB}MB", report.passes, alone[name].passes]
                row += [f"{report.gap:.1e}"]
                row += [f"{report.objective / alone[name].objective - 1:.1e}"]
                row += [f"{moved / report.passes / MB:.1f}"]
                table.append([*map(str, row), f"{max(client.run(meter.peak).values()) // MB}"])
                print(*table[-1], f"{report.seconds:.0f} s", flush=True)
    header = ["Model", "Workers", "Passes", "One machine's", "Gap", "Above its objective"]
    header += ["MB a pass through the client", "Workers' peak, MB"]
    print_table(f"{rows:,} rows, sorted by label", header, table)
    print(json.dumps(killing(folder, rows)))

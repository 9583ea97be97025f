"""The click log on a local Dask cluster, whose workers are processes of one thread."""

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
from snugfit.memory import meter
from snugfit.runtime.progress import PlainLines

MB = 10**6
# The scheduler serves HTTP even so, and clusters that start together would race for its usual port.
NO_DASHBOARD = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
WORKER_MEMORY = 700 * MB
MODELS = {
    "Logistic": lambda **given: snugfit.LogisticRegression(C=0.1, **given),
    "Hinge": lambda **given: snugfit.LinearSVC(loss="hinge", C=0.03, **given),
    "Lasso": lambda **given: snugfit.Lasso(1e-4, **given),
}


@contextmanager
def cluster(workers: int):
    import distributed

    options = {"threads_per_worker": 1, "memory_limit": WORKER_MEMORY, **NO_DASHBOARD}
    with distributed.Client(n_workers=workers, host="127.0.0.1", **options) as client:
        yield client


def killing(folder: Path, rows: int) -> dict:
    """Under a limit, with SIGKILL to one of two workers in the fourth pass."""
    path, notes, peaks = clicks.libsvm_file(folder, rows), [], []
    best = MODELS["Logistic"](tol=1e-6).fit(snugfit.Dataset(path)).report_.objective
    with cluster(2) as client:

        def kill(_, name: str) -> None:
            if name == "Pass 4":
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
        "limit": int(0.76 * WORKER_MEMORY),
        "pause": int(0.8 * WORKER_MEMORY),
    }


def speed(folder: Path, rows: int, repeats: int) -> None:
    """From text that is in the page cache. The workers have loaded their kernels."""
    path, seconds = clicks.libsvm_file(folder, rows), {1: [], 2: []}
    with cluster(1) as one, cluster(2) as two:
        for _ in range(repeats + 1):
            for workers, client in ((1, one), (2, two)):
                for start in ("text", "parts"):
                    if start == "text":
                        snugfit.clear_cache()
                    began = time.perf_counter()
                    model = MODELS["Logistic"]().fit(snugfit.Dataset(path, client=client))
                    seconds[workers].append(time.perf_counter() - began)
    table = []
    for place, start in enumerate(("From text", "Parsed already")):
        one, two = (statistics.median(seconds[k][2 + place :: 2]) for k in (1, 2))
        table.append([start, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}×"])
    title = f"{rows:,} rows, {model.report_.passes} passes"
    print_table(title, ["", "One worker, s", "Two, s", "Ratio"], table)


def eight_workers(folder: Path, rows: int, _repeats: int) -> None:
    X, y = clicks.matrix(rows)
    order, table = np.argsort(y, kind="stable"), []
    snugfit.convert(X, y, out=folder / "mixed.store")
    snugfit.convert(X[order], y[order], out=folder / "sorted.store")
    del X
    with cluster(8) as client:
        for name, make in MODELS.items():
            best = make(tol=1e-5).fit(snugfit.Dataset(folder / "mixed.store")).report_.objective
            for kind in ("mixed", "sorted") if name == "Logistic" else ("sorted",):
                data = snugfit.Dataset(folder / f"{kind}.store", client=client)
                report = make().fit(data).report_
                moved = report.bytes_moved["to_workers"] + report.bytes_moved["from_workers"]
                row = [name, kind, f"{report.passes}", f"{report.seconds:.0f}", f"{report.gap:.1e}"]
                row += [f"{report.objective / best - 1:.1e}", f"{moved / report.passes / 8e6:.0f}"]
                table.append([*row, f"{max(client.run(meter.peak).values()) // MB}"])
                print(*table[-1], flush=True)
    header = ["Model", "Rows", "Passes", "Seconds", "Gap", "Above one machine's"]
    print_table("8 workers", [*header, "MB a pass and worker", "Worker's peak, MB"], table)
    print(json.dumps(killing(folder, rows)))

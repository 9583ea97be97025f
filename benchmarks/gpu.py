"""python -m benchmarks.gpu: working sets on a GPU, against batches and against the CPU.

It needs only snugfit's `gpu` extra, and no network. With `--count` it needs no GPU either: every
byte takes the same way, but the CPU does the kernels' arithmetic, and no time is shown.
"""

import argparse
import os
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np

import snugfit
from benchmarks import fashion
from benchmarks.table import print_table

TOLERANCE = 1e-4
WEAKEST = 0.01  # of the largest useful strength
EFFORTS = (0.3, 0.03)
# Batches are stopped once they have taken this many times the working set's time, or its bytes.
TIME_PATIENCE, MOST_SECONDS, BYTE_PATIENCE = 12, 12, 40
HEADER = ["Resident", "Rule", "Passes", "Gap", "Sent, × data", "Ratio", "Peak of limit, MB"]


@contextmanager
def arithmetic_on_the_cpu():
    """Without steps, rows fall to the CPU by themselves. Columns are solved from the arena."""
    from snugfit.linear.backends import quadratic
    from snugfit.linear.backends.gpu import columns, steps

    own = columns.GpuColumns.minimise

    def minimise(held, gradient, centre, penalty, accuracy):
        own(held, gradient, centre, penalty, accuracy)
        values, penalised = held._values.numpy()[held._slots], held._columns < held._features
        edges = (np.where(penalised, edge, 0) for edge in penalty.dead_zone)
        gram = (values @ values.T).astype(float)
        model = quadratic.Quadratic(gram, 0 * centre, gradient.astype(float), centre, *edges)
        return quadratic.minimise(model, centre, accuracy, 1e-6), True

    with (
        mock.patch.object(steps.Steps, "_launch_steps", lambda _: None),
        mock.patch.object(columns.GpuColumns, "minimise", minimise),
    ):
        yield


class HostEvent:
    """Stands in for a CUDA event in a rehearsal."""

    def record(self, _stream) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.time - self.time)


@contextmanager
def kernel_seconds():
    """Yields a function that sums the time of the steps that the block launched."""
    import torch

    from snugfit.linear.backends.gpu.device import is_interpreted
    from snugfit.linear.backends.gpu.steps import Steps

    own, pairs = Steps._launch_burst, []
    event = HostEvent if is_interpreted() else partial(torch.cuda.Event, enable_timing=True)

    def timed(steps):
        pairs.append(pair := [event() for _ in range(2)])
        first = steps._burst is None  # which compiles and records, on the host
        pair[0].record(steps._device.kernels)
        own(steps)
        pair[1].record(steps._device.kernels)
        del pairs[len(pairs) - first :]

    with mock.patch.object(Steps, "_launch_burst", timed):
        yield lambda: sum(start.elapsed_time(end) for start, end in pairs) / 1000


def compare(estimator, X, y, rules: dict, share: int, timing: bool) -> list[list[str]]:
    from benchmarks import batches

    limit, resident = X.nbytes // share, f"1/{share}"
    estimator.set_params(device="cuda", device_memory_limit=limit, tol=TOLERANCE, random_state=0)
    with ExitStack() as stack:
        if timing:
            estimator.fit(X, y)  # so that the kernels are compiled
            busy = stack.enter_context(kernel_seconds())
        report = estimator.fit(X, y).report_
    sent = report.bytes_moved["memory_to_device"]
    results = {"Working set": batches.Result(report.seconds, report.passes, report.gap, sent)}
    patience = batches.Patience(TOLERANCE, 0, BYTE_PATIENCE * sent)
    if timing:
        patience = batches.Patience(TOLERANCE, min(TIME_PATIENCE * report.seconds, MOST_SECONDS), 0)
    for name, rule in rules.items():
        tries = [batches.run(rule, X, y, limit, patience, effort=each) for each in EFFORTS]
        results[name] = min(
            tries, key=lambda each: (max(each.gap, TOLERANCE), each.seconds * timing, each.sent)
        )
    if timing:
        start = time.perf_counter()
        on_cpu = estimator.set_params(device="cpu").fit(X, y).report_
        results["CPU"] = batches.Result(time.perf_counter() - start, on_cpu.passes, on_cpu.gap, 0)
    rows = []
    for name, result in results.items():
        short = ", not there" * bool(result.gap > TOLERANCE)
        row = [resident, name, f"{result.passes}", f"{result.gap:.1e}"]
        row += [f"{result.sent / X.nbytes:.2f}", f"{result.sent / sent:.1f}×{short}"]
        row += [f"{report.peak_device_memory / 1e6:.1f} of {limit / 1e6:.1f}" * (not rows)]
        if timing:
            row += [f"{result.seconds:.2f}", f"{result.seconds / report.seconds:.1f}×{short}"]
            row += [f"{busy() / report.seconds:.0%}" * (not rows)]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--count", action="store_true", help="bytes only, without a GPU")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, without a GPU")
    parser.add_argument("--shares", type=int, nargs="+", default=[2, 4, 8], help="1/N is resident")
    options = parser.parse_args()
    on_cpu = options.count or options.rehearse
    if on_cpu:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from benchmarks import batches

    real = fashion.FOLDER.exists() and not options.rehearse
    tall, wide = (
        ((200, 10_000), (4000, 500)) if options.rehearse else ((1000, 60_000), (16_000, 3000))
    )
    images = fashion.pixels_and_classes if real else fashion.generated_pixels_and_classes
    header = HEADER + ["Seconds", "Ratio", "GPU busy"] * (not options.count)

    def table(title: str, estimator, X, y, rules: dict) -> None:
        parts = (compare(estimator, X, y, rules, n, not options.count) for n in options.shares)
        title += f", {len(X):,} × {X.shape[1]:,}, {'Fashion-MNIST' if real else 'generated images'}"
        print_table(title, header, [row for part in parts for row in part])

    with arithmetic_on_the_cpu() if on_cpu else ExitStack():
        X, y = fashion.relu_features(*tall, images)
        rules = {
            "Regrouped windows": partial(batches.hinge, C=1.0, regroup=True),
            "Sequential batches": partial(batches.hinge, C=1.0, regroup=False),
        }
        table("Hinge", snugfit.LinearSVC(loss="hinge", fit_intercept=False), X, y, rules)
        X, y = fashion.relu_features(*wide, images)
        l1 = WEAKEST * float(np.abs(y @ X).max())
        rules = {"Sequential batches": partial(batches.lasso, l1=l1)}
        table("Lasso", snugfit.Lasso(l1 / len(X), fit_intercept=False), X, y, rules)


if __name__ == "__main__":
    main()

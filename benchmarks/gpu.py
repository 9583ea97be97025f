"""python -m benchmarks.gpu: fits on a GPU, against the CPU and against sequential batches.

It needs only snugfit's `gpu` extra, and no network. With `--count` it needs no GPU either: the
kernels are emulated, every byte takes the same way, and no time is shown.
"""

import argparse
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import snugfit
from benchmarks import batches, clicks, emulation, fashion
from benchmarks.gpu_counts import atomics, counting, scored_by
from benchmarks.table import print_table

TOLERANCE = 1e-4
SHARE = 8  # of the data, one part in so many is resident
PATIENCE = 12  # batches are stopped at this many times snugfit's bytes, or its time
ON_CUDA = {"device": "cuda", "tol": TOLERANCE, "random_state": 0}


def timed(estimator, *data):
    """The second of two fits, since the first compiles, and the share of it that kernels took."""
    activities = torch.profiler.supported_activities() - {torch.profiler.ProfilerActivity.CPU}
    report = estimator.fit(*data).fit(*data).report_
    if not activities or report.device == "cpu":
        return report, 0.0
    with torch.profiler.profile(activities=activities) as profile:
        estimator.fit(*data)
    kernels = (each for each in profile.key_averages() if not each.key.startswith("Memcpy"))
    return report, sum(each.self_device_time_total for each in kernels) / 1e6 / report.seconds


def bus_rate() -> float:
    """Bytes a second, from pinned memory."""
    on_a_gpu = torch.cuda.is_available()
    pinned = torch.zeros(2**26, dtype=torch.uint8, pin_memory=on_a_gpu)
    staging, seconds = torch.empty_like(pinned, device="cuda" if on_a_gpu else "cpu"), []
    for _ in range(5):
        start = time.perf_counter()
        staging.copy_(pinned)
        seconds.append(time.perf_counter() - start)
    return pinned.numel() / min(seconds)


def resident(problems: dict) -> None:
    rows = []
    for name, (estimator, *data) in problems.items():
        ours, busy = timed(estimator.set_params(**ON_CUDA), *data)
        cpu, _ = timed(estimator.set_params(device="cpu"), *data)
        fits = [
            f"{each.seconds:.2f} s, {each.passes} passes, {each.gap:.0e}" for each in (ours, cpu)
        ]
        rows.append([name, *fits, f"{cpu.seconds / ours.seconds:.1f}×", f"{busy:.0%}"])
    print_table("Resident", ["Problem", "GPU", "All the host's cores", "Ratio", "GPU busy"], rows)


def rivals(loss: str, rule, most_passes: float, deadline: float):
    """Each rule's name, and its passes and gap at the better of the efforts."""
    rules = {"Sequential batches": rule}
    rules |= {"Regrouped batches": partial(rule, regroup=True)} if loss == "hinge" else {}
    for name, each in rules.items():
        tries = [
            batches.run(each(SHARE, effort), TOLERANCE, most_passes, time.monotonic() + deadline)
            for effort in batches.EFFORTS
        ]
        yield name, *min(tries, key=lambda one: (max(one[1], TOLERANCE), one[0]))


def an_eighth_timed(loss: str, X, y, deadline: float) -> None:
    """Batches are charged only for the bus, as if solving them took no time."""
    (estimator, rule), each_pass = batches.contest(loss, X, y), X.nbytes / bus_rate()
    estimator.set_params(**ON_CUDA, device_memory_limit=X.nbytes // SHARE)
    ours, busy = timed(estimator, X, y)
    rows = [["snugfit", ours.passes, ours.gap, ours.seconds, f"{busy:.0%}"]]
    for name, passes, gap in rivals(loss, rule, PATIENCE * ours.seconds / each_pass, deadline):
        rows.append([name, passes, gap, passes * each_pass, ""])
    rows = [
        [name, f"{passes}", f"{gap:.1e}", f"{seconds:.2f}", f"{seconds / ours.seconds:.1f}×", busy]
        for name, passes, gap, seconds, busy in rows
    ]
    header = ["Rule", "Passes", "Gap", "Seconds", "Ratio", "GPU busy"]
    print_table(f"{loss}, {len(X):,} × {X.shape[1]:,}, 1/{SHARE} resident", header, rows)


def an_eighth_counted(loss: str, X, y) -> None:
    (estimator, rule), limit, rows, sent = batches.contest(loss, X, y), X.nbytes // SHARE, [], []
    for side in ("host", "device"):
        with scored_by(side):
            report = estimator.set_params(**ON_CUDA, device_memory_limit=limit).fit(X, y).report_
        sent.append(report.bytes_moved["memory_to_device"] + report.bytes_moved["device_to_memory"])
        peak = f"{report.peak_device_memory / 1e6:.2f} of {limit / 1e6:.2f}"
        rows.append([f"snugfit, scored by the {side}", f"{report.passes}", f"{report.gap:.1e}"])
        rows[-1] += [f"{sent[-1] / X.nbytes:.2f}", "", peak]
    for name, passes, gap in rivals(loss, rule, PATIENCE * max(sent) / X.nbytes, float("inf")):
        ratios = " and ".join(f"{passes * X.nbytes / each:.1f}×" for each in sent)
        rows.append([name, f"{passes}", f"{gap:.1e}", f"{passes}", ratios, ""])
    header = ["Rule", "Passes", "Gap", "Moved, × data", "Ratio to snugfit's", "Peak of limit, MB"]
    print_table(f"{loss}, {len(X):,} × {X.shape[1]:,}, 1/{SHARE} resident", header, rows)


def clicks_counted(count: int) -> None:
    """What the roofline in docs/methods/linear-gpu.md starts from."""
    (X, y), rows = clicks.matrix(count), []
    with counting() as counts:
        report = snugfit.LogisticRegression(C=0.1, **ON_CUDA).fit(X, y).report_
    with atomics() as lines, warnings.catch_warnings(action="ignore"):
        snugfit.LogisticRegression(C=0.1, max_iter=2, **ON_CUDA).fit(X, y)
    on_cpu = snugfit.LogisticRegression(C=0.1, device="cpu", random_state=0).fit(X, y).report_
    for name, value in {
        "Passes, and on the CPU": f"{report.passes}, {on_cpu.passes}",
        "Gap": f"{report.gap:.1e}",
        "Sent, × the rows' entries": f"{report.bytes_moved['memory_to_device'] / 4 / X.nnz:.2f}",
        "Rows that the host reads in all the passes": sum(each["rows"] for each in counts[1:]),
        "Most waits in a pass": max(each["waits"] for each in counts[1:]),
        "Launches in a sweep": counts[2]["launches"],
        "Atomics in a sweep, for each row": f"{lines['step'].sum() / count:.1f}",
        "Those on the busiest 128 bytes": f"{lines['step'].max() / count:.2f}",
    }.items():
        rows.append([name, f"{value}"])
    print_table(f"Logistic regression on {count:,} clicks, resident", ["Count", "Value"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--count", nargs="*", choices=["hinge", "lasso", "clicks"], help="no GPU")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, without a GPU")
    parser.add_argument("--scale", type=float, default=1.0, help="of the timed problems' rows")
    parser.add_argument("--seconds", type=float, default=300, help="for each try of a rival")
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.count is not None or options.rehearse:
            few = {"least_batches": 4, "side": 64} if options.rehearse else {}
            stack.enter_context(emulation.emulated(emulation.TUNING._replace(**few)))
        if options.rehearse:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(mock.patch.dict(ON_CUDA, max_iter=3))
        if options.count is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            run_timed(folder, options.scale, options.seconds, options.rehearse)
            return
        images = fashion.pixels_and_classes
        images = images if fashion.FOLDER.exists() else fashion.generated_pixels_and_classes
        shapes = {"hinge": (1000, 60_000), "lasso": (16_000, 3000)}
        for name in options.count or [*shapes, "clicks"]:
            if name in shapes:
                an_eighth_counted(name, *fashion.relu_features(*shapes[name], images))
            else:
                clicks_counted(2_000_000)


def run_timed(folder: Path, scale: float, seconds: float, rehearses: bool) -> None:
    """At a scale of 1 there are 20 million clicks, and each dense problem has 8GB."""
    count, tall, wide = int(20e6 * scale), (1000, int(2e6 * scale)), (100_000, int(2e4 * scale))
    if rehearses:
        count, tall, wide, seconds = 300, (100, 8000), (4000, 500), 0.1
    store = snugfit.convert(
        snugfit.Dataset(clicks.libsvm_file(folder, count)), out=folder / "store"
    )
    X, y = fashion.relu_features(*tall, partial(fashion.generated_pixels_and_classes, tall[1]))
    problems = {
        f"Logistic, {count:,} clicks": (snugfit.LogisticRegression(C=0.1), store),
        f"Logistic, {X.nbytes / 1e9:.2g}GB dense": (snugfit.LogisticRegression(), X, y),
        f"Hinge, {X.nbytes / 1e9:.2g}GB dense": (batches.contest("hinge", X, y)[0], X, y),
    }
    resident(problems)
    an_eighth_timed("hinge", X, y, seconds)
    del problems, X
    X, y = fashion.relu_features(*wide, partial(fashion.generated_pixels_and_classes, wide[1]))
    an_eighth_timed("lasso", X, y, seconds)


if __name__ == "__main__":
    main()

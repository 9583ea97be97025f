"""The command at its edges: a tiny file, a first run, a tight limit, one thread, and Ctrl-C."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import snugfit
from benchmarks import clicks, fashion, flights, process
from benchmarks.table import print_table

HEART_SCALE = Path("/usr/share/doc/liblinear-tools/examples/heart_scale")
# A signal is handled only between native calls, so the longest wait for one bounds that for Ctrl-C.
_PROBE = """
import atexit, signal, sys, time
from snugfit.cli.app import main
last, waits = time.perf_counter(), []
def tick(_, frame):
    global last
    waits.append((time.perf_counter() - last, frame.f_code.co_name))
    last = time.perf_counter()
signal.signal(signal.SIGALRM, tick)
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
atexit.register(lambda: (signal.setitimer(signal.ITIMER_REAL, 0), print(*max(waits))))
main()
"""


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder / "fresh", ignore_errors=True)
    return folder / "fresh"


def start_and_limit(folder: Path, rows: int, repeats: int) -> None:
    text, out = clicks.libsvm_file(folder, rows), ["--out", folder / "m", "--json"]
    under = [text, "-C", 0.1, "--memory-limit"]
    jobs = {
        "heart_scale, first run ever": [HEART_SCALE],
        "heart_scale": [HEART_SCALE],
        "Click log, 320MB": [*under, "320MB"],
        "Click log, 512MB": [*under, "512MB"],
        "Click log, 512MB, one thread": [*under, "512MB", "--threads", 1],
    }
    runs = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, options in jobs.items():
            env = {"SNUGFIT_CACHE_DIR": _emptied(folder)}
            env |= {"NUMBA_CACHE_DIR": folder / "fresh"} if "first" in name else {}
            runs[name].append(process.snugfit("train", *options, *out, env=env).checked())
    table = []
    for name, each in runs.items():
        report = json.loads(each[-1].stdout)
        phases = ", ".join(f"{k} {v:.1f}" for k, v in report["seconds_by_phase"].items())
        seconds, peak = statistics.median(r.seconds for r in each), max(r.peak for r in each)
        table.append([name, f"{seconds:.2f}", f"{peak / 1e6:.0f}", f"{report['passes']}", phases])
    print_table("From process start", ["Job", "Seconds", "Peak RSS, MB", "Passes", "Phases"], table)


def first_fit(folder: Path, _rows: int, repeats: int) -> None:
    """Each run has empty caches, as after installing. Today's code and the release take turns."""
    release = process.source_of(process.RELEASE, folder)
    process.run(sys.executable, "-m", "compileall", "-q", release).checked()  # as pip does
    flights.write_csv(whole := folder / "flights.csv")
    lines, table = whole.read_text().splitlines(keepends=True), []
    jobs = {f"{rows:,} flights": (rows, []) for rows in (300, 2000, 20_000)}
    jobs["2,000 flights, hinge loss"] = 2000, ["--model", "svm"]
    for name, (rows, options) in jobs.items():
        (small := folder / "small.csv").write_text("".join(lines[: rows + 1]))
        train, rounds = ["train", small, "--target", "late", "--out", folder / "m", *options], []
        for _ in range(repeats):
            rounds.append([])
            for code in {}, {"PYTHONPATH": release}:
                caches = dict.fromkeys(["SNUGFIT_CACHE_DIR", "NUMBA_CACHE_DIR"], _emptied(folder))
                rounds[-1].append(process.snugfit(*train, env=caches | code).checked().seconds)
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        table.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×"])
    print_table("The first fit", ["Job", "Seconds", process.RELEASE, "Ratio"], table)


def interrupts(folder: Path, rows: int, _repeats: int) -> None:
    wide, csv = folder / "wide.store", clicks.csv_file(folder, rows // 4)
    snugfit.convert(*fashion.relu_features(16_000, 3000), out=wide)
    page = ["--validation", 0.1, "--report", folder / "r.html", "--checkpoint", folder / "fresh"]
    jobs = {
        "Text, first run ever": [clicks.libsvm_file(folder, rows), "-C", 0.1],
        "CSV, checkpoints, a page": [csv, "--target", "click", "-C", 0.1, *page],
        "A weak lasso": [wide, "--model", "lasso", "--alpha", 2e-5],
    }
    table = []
    for name, options in jobs.items():
        arguments = list(map(str, ["train", *options, "--out", folder / "m"]))

        def environment(name=name) -> dict:
            caches = ["SNUGFIT_CACHE_DIR", *["NUMBA_CACHE_DIR"] * ("first" in name)]
            return dict.fromkeys(caches, str(_emptied(folder)))

        ran = process.run(sys.executable, "-c", _PROBE, *arguments, env=environment()).checked()
        wait, place = ran.stdout.split()[-2:]
        ends = [_ending(arguments, environment(), share * ran.seconds) for share in (0.1, 0.3, 0.5)]
        table.append(
            [name, f"{ran.seconds:.0f}", f"{float(wait):.2f}, in {place}", f"{max(ends):.2f}"]
        )
    print_table("Seconds", ["Job", "In all", "Longest native call", "Slowest of three ends"], table)


def _ending(arguments: list[str], environment: dict, after: float) -> float:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    command = [sys.executable, "-m", "snugfit", *arguments]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE) as child:
        time.sleep(after)
        child.send_signal(signal.SIGINT)
        start, said = time.perf_counter(), child.stderr.read().decode()
    if child.returncode != 130 or "Traceback" in said:
        print(f"After {after:.1f} s, Ctrl-C gave status {child.returncode}:\n{said}")
    return time.perf_counter() - start

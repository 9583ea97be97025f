"""The click log: snugfit beside its peers, from text and from a matrix in memory."""

import bisect
import functools
import json
import os
import re
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import snugfit
from benchmarks import clicks, contenders, plots, process
from benchmarks.contenders import C
from benchmarks.table import print_table

TOLERANCE = 1e-4
CLOSE_RATIO = 5  # a tool that takes longer than this times snugfit's time is timed only once
ALL_PEERS = "BENCHMARK_QUICK" not in os.environ  # else only Snap ML, the fastest
LIMIT = "512MB"


@dataclass
class Outcome:
    seconds: float
    peak: int
    coef: np.ndarray
    intercept: float | None = None
    passes: int | None = None


class Race:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder = folder
        self.text = clicks.libsvm_file(folder, rows)
        self.matrix = self.text.with_suffix(".npz")
        if not self.matrix.exists():
            X, y = clicks.matrix(rows)
            np.savez(self.matrix, indices=X.indices, indptr=X.indptr, shape=X.shape, y=y)
        self.X, self.y = contenders.load(self.matrix)
        self.optima = {}
        for intercept in (False, True):
            tight = snugfit.LogisticRegression(C=C, fit_intercept=intercept, tol=1e-7)
            tight.fit(self.X, self.y)
            assert tight.report_.converged
            self.optima[intercept] = self.objective(tight.coef_[0], tight.intercept_[0])

    def objective(self, coef: np.ndarray, intercept: float) -> float:
        coef = np.pad(coef.astype(float), (0, self.X.shape[1] - coef.size))
        margins = (2.0 * self.y - 1) * (self.X @ coef + intercept)
        return C * np.logaddexp(0, -margins).sum() + coef @ coef / 2

    def distance(self, outcome: Outcome) -> float:
        optimum = self.optima[outcome.intercept is not None]
        return self.objective(outcome.coef, outcome.intercept or 0.0) / optimum - 1

    def least_effort(self, name: str, fit: Callable[[int], Outcome], ladder: Sequence[int]) -> int:
        """The first rung at which `fit` is within the tolerance, or else the last. Not timed."""
        saved = self.text.with_suffix(f".{name}-on-{os.cpu_count()}-cores.effort")
        if not saved.exists():
            print(f"Finding where to stop {name}", file=sys.stderr)
            place = bisect.bisect_left(
                ladder[:-1], True, key=lambda effort: self.distance(fit(effort)) <= TOLERANCE
            )
            saved.write_text(str(ladder[place]))
        return int(saved.read_text())

    def library(self, name: str, data: Path, effort: int) -> Outcome:
        out = self.folder / "coef.npy"
        ran = process.run(sys.executable, "-m", "benchmarks.contenders", name, effort, data, out)
        fit_seconds = float(ran.checked().stdout.split()[-1])
        return Outcome(fit_seconds if data == self.matrix else ran.seconds, ran.peak, np.load(out))

    def command(self, *, intercept: bool, first_run: bool = False) -> Outcome:
        scratch, out = self.folder / "fresh", self.folder / "clicks.model"
        shutil.rmtree(scratch, ignore_errors=True)
        env = {"SNUGFIT_CACHE_DIR": scratch} | ({"NUMBA_CACHE_DIR": scratch} if first_run else {})
        options = ["-C", C, "--memory-limit", LIMIT, "--out", out, "--json"]
        options += [] if intercept else ["--no-intercept"]
        ran = process.snugfit("train", self.text, *options, env=env).checked()
        model, passes = snugfit.load(out), json.loads(ran.stdout)["passes"]
        bias = model.intercept_[0] if intercept else None
        return Outcome(ran.seconds, ran.peak, model.coef_[0], bias, passes)

    def liblinear(self, effort: int) -> Outcome:
        """It has no cap on epochs, so each rung tightens its own tolerance by 9%."""
        out = self.folder / "liblinear.model"
        options = ["-s", 7, "-c", C, "-e", 16 * 2 ** (-effort / 8), "-q"]
        ran = process.run("liblinear-train", *options, self.text, out).checked()
        header, weights = out.read_text().split("\nw\n")
        sign = 1 if "label 1" in header else -1
        return Outcome(ran.seconds, ran.peak, sign * np.array(weights.split(), float))

    def vowpal_wabbit(self, effort: int) -> Outcome:
        """Its batch optimiser: the online one does not minimise this objective."""
        data, out = self.text.with_suffix(".vw"), self.folder / "vw.model"
        if not data.exists():  # its own format, made outside the timing
            with self.text.open("rb") as source, data.open("wb") as target:
                target.writelines((b"1 |", b"-1 |")[x[:1] == b"0"] + x[1:] for x in source)
        options = f"--bfgs --loss_function logistic --l2 {1 / C} --noconstant -b 21 --holdout_off"
        options += (
            f" --passes {effort} --termination 1e-12 --kill_cache --quiet --predict_only_model"
        )
        files = ["-d", data, "--cache_file", self.folder / "vw.cache", "--readable_model", out]
        ran = process.run(sys.executable, "-m", "vowpalwabbit", *options.split(), *files).checked()
        pairs = np.array(re.findall(r"^(\d+):(\S+)$", out.read_text(), re.MULTILINE), float)
        coef = np.zeros(2**21)
        coef[pairs[:, 0].astype(int)] = pairs[:, 1]
        return Outcome(ran.seconds, ran.peak, coef[1 : 1 + clicks.COLUMNS])

    def libraries(self, data: Path) -> dict[str, Callable[[], Outcome]]:
        slower = {"sklearn-liblinear": range(1, 16), "sklearn-lbfgs": (25, 50, 100)}
        ladders = {"snapml": range(1, 25)} | (slower if ALL_PEERS else {})
        entries = {}
        for name, ladder in ladders.items():
            effort = self.least_effort(
                name, functools.partial(self.library, name, self.matrix), ladder
            )
            entries[f"{name}, {effort} iterations"] = functools.partial(
                self.library, name, data, effort
            )
        return entries

    def report(self, title: str, entries: dict[str, Callable[[], Outcome]], repeats: int) -> list:
        """Time the entries in turn, `repeats` times over. The first is the yardstick.

        Returns the name, seconds and peak of each that came within the tolerance.
        """
        outcomes: dict[str, list[Outcome]] = {name: [] for name in entries}
        for _ in range(repeats):
            for name, fit in entries.items():
                yardstick = next(iter(outcomes.values()))
                if (
                    not outcomes[name]
                    or outcomes[name][0].seconds < CLOSE_RATIO * yardstick[0].seconds
                ):
                    outcomes[name].append(fit())
        seconds = {
            name: statistics.median(o.seconds for o in runs) for name, runs in outcomes.items()
        }
        rows = [
            [
                name + (f", {runs[0].passes} passes" if runs[0].passes else ""),
                f"{seconds[name]:.1f}",
                f"{seconds[name] / next(iter(seconds.values())):.1f}×"
                + (", not there" if min(map(self.distance, runs)) > TOLERANCE else ""),
                f"{max(o.peak for o in runs) / 1e6:.0f}",
                f"{statistics.median(map(self.distance, runs)):.1e}",
            ]
            for name, runs in outcomes.items()
        ]
        print_table(title, ["Tool", "Seconds", "Ratio", "Peak RSS, MB", "From the optimum"], rows)
        return [
            (name, seconds[name], max(o.peak for o in runs) / 1e6)
            for name, runs in outcomes.items()
            if min(map(self.distance, runs)) <= TOLERANCE
        ]


def from_text(folder: Path, rows: int, repeats: int) -> None:
    race = Race(folder, rows)
    race.command(intercept=True)  # so that the kernels are compiled
    entries = {
        f"snugfit under {LIMIT}": lambda: race.command(intercept=True),
        "snugfit, no intercept": lambda: race.command(intercept=False),
        "snugfit, first run ever": lambda: race.command(intercept=True, first_run=True),
    }
    if ALL_PEERS and shutil.which("liblinear-train"):
        rung = race.least_effort("liblinear", race.liblinear, range(32))
        entries["liblinear-train -s 7"] = lambda: race.liblinear(rung)
        entries["liblinear-train -s 7, one rung looser"] = lambda: race.liblinear(rung - 1)
    elif ALL_PEERS:
        print("liblinear-train is not installed, so it is left out.", file=sys.stderr)
    entries |= race.libraries(race.text)
    if ALL_PEERS:
        entries["Vowpal Wabbit --bfgs, 40 passes"] = lambda: race.vowpal_wabbit(40)
    title = f"{rows:,} clicks from text, process start to exit"
    results = race.report(title, entries, repeats)
    distinct = [each for each in results if not each[0].startswith("snugfit,")]
    plots.race(distinct, title, folder.parent / "clicks-from-text.png")


def in_memory(folder: Path, rows: int, repeats: int) -> None:
    race = Race(folder, rows)
    race.library("snugfit", race.matrix, 0)  # so that the kernels are compiled
    entries = {"snugfit": lambda: race.library("snugfit", race.matrix, 0)}
    race.report(
        f"{rows:,} clicks in CSR, the call to fit", entries | race.libraries(race.matrix), repeats
    )

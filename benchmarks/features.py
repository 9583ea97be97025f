"""`--auto-features` beside boosted trees and TF-IDF, and on ten million rows."""

import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics

from benchmarks import flights, process
from benchmarks.feature_peers import for_trees
from benchmarks.race import LIMIT
from benchmarks.real_tables import TABLES, TEXTS, table_files, text_files
from benchmarks.table import print_table

_LOSSES = {
    "logistic": metrics.log_loss,
    "ridge": metrics.mean_squared_error,
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
}
_AUTO = "--auto-features"


class Result(NamedTuple):
    predictions: np.ndarray
    seconds: float
    peak: int

    @property
    def cost(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak / 1e6:.0f}MB"


def beside_trees(folder: Path, _rows: int, _repeats: int) -> None:
    rows, ratios = [], []
    for name, (_, target, model, _) in TABLES.items():
        files = table_files(name, folder)
        results = [_snugfit(*files, target, model, *options) for options in ([], [_AUTO])]
        results += [_peer(peer, *files, target, model) for peer in ("lightgbm", "ebm")]
        labels = pd.read_csv(files[1])[target]
        losses = [_LOSSES[model](labels, each.predictions) for each in results]
        ratios.append(losses[1] / losses[2])
        cells = [f"{loss:.4g} ({each.cost})" for loss, each in zip(losses, results, strict=True)]
        rows.append([name, model, *cells, f"{ratios[-1]:.3f}"])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Table", "Model", "Plain", _AUTO, "LightGBM", "EBM", "Over LightGBM's"]
    print_table(f"Held-out loss. The mean ratio is {statistics.mean(ratios):.3f}", header, rows)


def on_text(folder: Path, _rows: int, _repeats: int) -> None:
    rows = []
    for name in TEXTS:
        job = (*text_files(name, folder), "label", "logistic")
        results = _snugfit(*job), _snugfit(*job, _AUTO), _peer("tfidf", *job)
        labels = pd.read_csv(job[1]).label
        is_second = labels == labels.max()
        hits = (np.mean((each.predictions > 0.5) == is_second) for each in results)
        rows.append([name, *(f"{x:.2%} ({y.cost})" for x, y in zip(hits, results, strict=True))])
    print_table("Held-out accuracy", ["Reviews", "Plain", _AUTO, "scikit-learn"], rows)


def ten_million(folder: Path, _rows: int, repeats: int) -> None:
    path, runs = _many_flights(folder, 10_000_000), {"Plain": [], _AUTO: []}
    options = ["--target", "late", "--memory-limit", LIMIT, "--out", folder / "m", "--json"]
    for _ in range(repeats):
        for name, own in runs.items():
            process.snugfit("cache", "--clear").checked()
            own.append(
                process.snugfit("train", path, *options, *[_AUTO] * (name == _AUTO)).checked()
            )
    rows, plain = [], statistics.median(run.seconds for run in runs["Plain"])
    for name, own in runs.items():
        seconds, report = statistics.median(run.seconds for run in own), json.loads(own[-1].stdout)
        rows.append(
            [
                name,
                f"{len(report['curves'])}, {len(report['pairs'])}",
                f"{report['passes']}, to {report['gap']:.1e}",
                f"{seconds:.1f} ({seconds / plain:.1f}×)",
                f"{report['seconds_by_phase'].get('choosing', 0):.1f}",
                f"{max(run.peak for run in own) / 1e6:.0f}",
            ]
        )
    header = ["Fit", "Curves, pairs", "Passes", "Seconds", "Of those, choosing", "Peak RSS, MB"]
    print_table(f"Ten million flights from CSV, under {LIMIT}", header, rows)


def _many_flights(folder: Path, rows: int) -> Path:
    """Real flights drawn again and again, each time late by the chance that LightGBM gives it."""
    import lightgbm

    if (path := folder / "many-flights.csv").exists():
        return path
    flights.write_csv(folder / "flights.csv")
    frame, rng = pd.read_csv(folder / "flights.csv"), np.random.default_rng(0)
    X = for_trees(frame.drop(columns="late"))
    chances = lightgbm.LGBMClassifier(verbose=-1).fit(X, frame.late).predict_proba(X)[:, 1]
    for start in range(0, rows, step := 10**6):
        picks = rng.integers(len(frame), size=step)
        some = frame.iloc[picks].assign(
            late=np.where(rng.random(step) < chances[picks], "yes", "no")
        )
        some.to_csv(path, mode="a", header=not start, index=False)
    return path


def _snugfit(train: Path, test: Path, target: str, model: str, *options: str) -> Result:
    saved, out = train.with_suffix(".model"), train.with_suffix(".out.csv")
    process.snugfit("cache", "--clear").checked()
    fit = process.snugfit(
        "train", train, "--target", target, "--model", model, "--out", saved, *options
    )
    fit.checked()
    process.snugfit("predict", saved, test, "--out", out).checked()
    return Result(pd.read_csv(out).iloc[:, -1].to_numpy(), fit.seconds, fit.peak)


def _peer(name: str, train: Path, test: Path, target: str, model: str) -> Result:
    command = "-m", "benchmarks.feature_peers", name, train, test, target, model
    ran = process.run(sys.executable, *command, out := train.with_suffix(".npy")).checked()
    return Result(np.load(out), float(ran.stdout), ran.peak)

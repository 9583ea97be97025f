"""From CSV to a model: the flights table and the click log, beside pandas and Vowpal Wabbit."""

import json
import re
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks import clicks, flights, process
from benchmarks.contenders import C
from benchmarks.race import LIMIT
from benchmarks.table import print_table

HELD_OUT_ROWS = 200_000
SNAPML_ITERATIONS = 13  # where it is within 1e-4 on the click log: see the `memory` benchmark


def flights_pipeline(train, held_out) -> float:
    """scikit-learn's held-out AUC, with the features that snugfit makes by default."""
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    calendar = ["year", "month", "day", "day_of_week", "hour"]

    def features(frame):
        times = pd.to_datetime(frame["time_hour"]).dt
        return frame.assign(**{name: getattr(times, name) for name in calendar})

    encoder = make_column_transformer(
        (StandardScaler(), ["sched_dep_time", "sched_arr_time", "distance"]),
        (
            OneHotEncoder(handle_unknown="ignore"),
            [*calendar, "carrier", "tailnum", "origin", "dest"],
        ),
    )
    pipeline = make_pipeline(encoder, LogisticRegression(C=C, solver="newton-cg", tol=1e-6))
    pipeline.fit(features(train), train["late"])
    return roc_auc_score(held_out["late"], pipeline.decision_function(features(held_out)))


def late_flights(folder: Path, _rows: int, _repeats: int) -> None:
    import pandas as pd

    flights.write_csv(whole := folder / "flights.csv")
    frame = pd.read_csv(whole)
    held_out = frame.sample(frac=0.2, random_state=0)
    train = frame.drop(held_out.index)
    train.to_csv(folder / "train.csv", index=False)
    held_out.to_csv(folder / "held-out.csv", index=False)
    _, report = _train(folder / "train.csv", "late", "--validation", folder / "held-out.csv")
    rows = [
        ["snugfit", f"{report['validation']['auc']:.5f}"],
        ["scikit-learn pipeline", f"{flights_pipeline(train, held_out):.5f}"],
    ]
    print_table(
        f"Late flights: {len(train):,} rows, {len(held_out):,} held out", ["Tool", "AUC"], rows
    )


def _train(data: Path, target: str, *options: object) -> tuple[process.Run, dict]:
    """Under the usual limit, or else under the one that its refusal advises."""
    scratch = data.parent / "fresh"
    command = ["train", data, "--target", target, "-C", C, "--out", data.parent / "table.model"]

    def under(limit: str) -> process.Run:
        shutil.rmtree(scratch, ignore_errors=True)
        env = {"SNUGFIT_CACHE_DIR": scratch}
        return process.snugfit(*command, *options, "--json", "--memory-limit", limit, env=env)

    ran = under(LIMIT)
    if advice := re.search(r"Raise the limit to (\w+)", ran.stderr):
        print(f"{data.name} is refused under {LIMIT}, and runs again under {advice[1]}.")
        ran = under(advice[1])
    return ran.checked(), json.loads(ran.stdout)


def _snugfit(data: Path, held_out: Path) -> tuple[float, int, float]:
    ran, report = _train(data, "click")
    assert report["converged"]
    model, env = data.parent / "table.model", {"SNUGFIT_CACHE_DIR": data.parent / "fresh"}
    metrics = json.loads(
        process.snugfit("evaluate", model, held_out, "--json", env=env).checked().stdout
    )
    return ran.seconds, ran.peak, metrics["log_loss"]


def _pandas(data: Path, held_out: Path) -> tuple[float, int, float]:
    command = [sys.executable, "-m", "benchmarks.pipelines", "snapml", SNAPML_ITERATIONS]
    ran = process.run(*command, data, held_out).checked()
    seconds, log_loss = map(float, ran.stdout.split()[-2:])
    return seconds, ran.peak, log_loss


def as_vw(data: Path) -> Path:
    """Its own format, made outside the timing. The log's values are distinct across columns."""
    converted = data.with_suffix(".csv.vw")
    if not converted.exists():
        with data.open("rb") as source, converted.open("wb") as target:
            next(source)
            target.writelines(
                (b"1 |", b"-1 |")[x[:1] == b"0"] + x[1:].replace(b",", b" ") for x in source
            )
    return converted


def _vowpal_wabbit(data: Path, held_out: Path, options: str) -> tuple[float, int, float]:
    model, scores = data.parent / "vw.model", data.parent / "vw.scores"
    vw = [sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic"]
    if "--passes" in options:
        options += f" --holdout_off --kill_cache --cache_file {data.parent / 'vw.cache'}"
    ran = process.run(*vw, "-d", as_vw(data), "-b", 24, "-f", model, *options.split()).checked()
    process.run(*vw, "-d", as_vw(held_out), "-i", model, "-t", "-p", scores).checked()
    signs = 2 * np.loadtxt(held_out, delimiter=",", skiprows=1, usecols=0) - 1
    return ran.seconds, ran.peak, np.logaddexp(0, -signs * np.loadtxt(scores)).mean()


def click_table(folder: Path, rows: int, repeats: int) -> None:
    """pandas gets `rows`, which it can hold. Vowpal Wabbit and snugfit also get five times that."""
    held_out = clicks.csv_file(folder, HELD_OUT_ROWS, seed=1)
    small, large = clicks.csv_file(folder, rows), clicks.csv_file(folder, 5 * rows)
    _snugfit(held_out, held_out)  # so that the kernels are compiled
    results = {}
    for name, count, fit, data in [
        ("snugfit", rows, _snugfit, small),
        ("pandas, OneHotEncoder, Snap ML", rows, _pandas, small),
        ("snugfit", 5 * rows, _snugfit, large),
    ]:
        runs = [fit(data, held_out) for _ in range(repeats)]
        results[name, count] = list(map(statistics.median, zip(*runs, strict=True)))
    allowed = results["snugfit", 5 * rows][0]
    # Its step size is tuned on the held-out rows for free, then passes fill snugfit's time.
    rate = min((0.1, 0.2, 0.5), key=lambda rate: _vowpal_wabbit(small, held_out, f"-l {rate}")[2])
    for passes in range(1, 10):
        options = f"-l {rate}" + (f" --passes {passes}" if passes > 1 else "")
        results[f"Vowpal Wabbit -b 24 {options}", 5 * rows] = last = _vowpal_wabbit(
            large, held_out, options
        )
        if last[0] > allowed:
            break
    table = [
        [
            name,
            f"{count:,}",
            f"{seconds:.1f}",
            f"{seconds / results['snugfit', count][0]:.1f}×",
            f"{peak / 1e6:.0f}",
            f"{loss:.4f}",
        ]
        for (name, count), (seconds, peak, loss) in results.items()
    ]
    header = ["Tool", "Rows", "Seconds", "Ratio", "Peak RSS, MB", "Held-out log loss"]
    print_table("The click log as CSV, process start to a saved model", header, table)

"""Small calls beside scikit-learn's: one row, a fit on 200 rows, and loading a model."""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import linear_model, svm
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import snugfit
from benchmarks import flights, process
from benchmarks.table import print_table

_TURNS, _CALLS = 10, 50


def _side_by_side(name: str, *calls: Callable[[], object]) -> list[str]:
    """They take turns, so that both meet the same machine."""
    seconds: list[list[float]] = [[], []]
    for _ in range(_TURNS):
        for call, own in zip(calls, seconds, strict=True):
            for _ in range(_CALLS):
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
    ours, theirs = map(statistics.median, seconds)
    return [name, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{ours / theirs:.3f}"]


def small_calls(folder: Path, rows: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10))
    y = X @ rng.normal(size=10) + rng.normal(size=200)
    models = snugfit.LogisticRegression(), linear_model.LogisticRegression()
    calls = (partial(each.fit(X, y > 0).predict_proba, X[:1]) for each in models)
    lines = [_side_by_side("One row as an array", *calls), *_raw_rows(folder)]
    for name, labels in [
        ("LogisticRegression", y > 0),
        ("LogisticRegression", np.digitize(y, [-1, 1])),
        ("LinearSVC", y > 0),
        ("Ridge", y),
        ("Lasso", y),
    ]:
        kinds = getattr(snugfit, name), getattr(linear_model, name, None) or getattr(svm, name)
        fits = (partial(lambda kind, y: kind().fit(X, y), kind, labels) for kind in kinds)
        classes = ", three classes" * (labels.dtype == int)
        lines.append(_side_by_side(f"Fitting 200 × 10: {name}{classes}", *fits))
    print_table("Small calls", ["Call", "snugfit, µs", "scikit-learn, µs", "Ratio"], lines)
    _loading(folder / "flights.model", repeats)


def _raw_rows(folder: Path) -> list[list[str]]:
    flights.write_csv(path := folder / "flights.csv")
    frame = pd.read_csv(path, nrows=50_000).drop(columns="time_hour")
    late, words = frame.pop("late"), ["carrier", "tailnum", "origin", "dest"]
    ours = snugfit.LogisticRegression().fit(frame, late)
    ours.save(folder / "flights.model")
    encoding = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), words), remainder=StandardScaler()
    )
    theirs = make_pipeline(encoding, linear_model.LogisticRegression(max_iter=1000))
    theirs.fit(frame, late)
    one, (row,) = frame[:1], frame[:1].to_dict("records")
    assert abs(ours.predict_proba(row) - theirs.predict_proba(one)).max() < 0.01
    with warnings.catch_warnings(action="ignore"):
        return [
            # The pipeline's frame is made outside the timing.
            _side_by_side(
                name, partial(ours.predict_proba, given), partial(theirs.predict_proba, one)
            )
            for name, given in (("One raw row as a dict", row), ("One raw row as a frame", one))
        ]


def _loading(model: Path, repeats: int) -> None:
    lines = []
    for only in (False, True):
        script = (
            f"import snugfit; model = snugfit.load({str(model)!r}, predict_only={only}); "
            "model.predict(dict.fromkeys('sched_dep_time sched_arr_time carrier tailnum origin "
            "dest distance'.split()))"
        )
        runs = [process.run(sys.executable, "-c", script).checked() for _ in range(repeats)]
        seconds = statistics.median(each.seconds for each in runs)
        lines.append([f"predict_only={only}", f"{seconds:.2f}", f"{runs[-1].peak / 1e6:.0f}"])
    print_table("A process that loads and predicts", ["Load", "Seconds", "Peak RSS, MB"], lines)

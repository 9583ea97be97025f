"""How fast tables are read: beside Polars, pandas, Vowpal Wabbit and the last release."""

import json
import shutil
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import clicks, parquet, process
from benchmarks.contenders import C
from benchmarks.process import RELEASE, source_of
from benchmarks.race import LIMIT
from benchmarks.table import print_table
from benchmarks.tables import as_vw

WIDE_COLUMNS, WIDE_ROWS = 5000, 500

_POLARS = """
import sys, polars
hashes = polars.scan_csv(sys.argv[1], infer_schema=False).select(polars.all().hash())
print(hashes.collect(engine=sys.argv[2]).shape)
"""
# The first round loads the libraries and the kernels.
_WIDE = """
import sys, time, pandas, snugfit
def ours(path):
    data = snugfit.Dataset(path, target="y")
    snugfit.convert(data, out=path + ".store", memory_limit=sys.argv[4])
for path in sys.argv[2:4]:
    start = time.perf_counter()
    (ours if sys.argv[1] == "snugfit" else pandas.read_csv)(path)
print(time.perf_counter() - start)
"""

Contenders = dict[str, Callable[[], process.Run]]


def _in_turn(contenders: Contenders, repeats: int) -> dict[str, list[process.Run]]:
    """After a round that compiles the kernels and fills the page cache."""
    rounds = [[run().checked() for run in contenders.values()] for _ in range(1 + repeats)]
    return dict(zip(contenders, map(list, zip(*rounds[1:], strict=True)), strict=True))


def _print(title: str, contenders: Contenders, repeats: int) -> None:
    runs, rows = _in_turn(contenders, repeats), []
    first = next(iter(runs.values()))
    for name, own in runs.items():
        cells = [name]
        for measure in ("seconds", "cpu_seconds"):
            ours, theirs = (np.array([getattr(x, measure) for x in each]) for each in (first, own))
            cells += [f"{np.median(theirs):.1f}", f"{np.median(theirs / ours):.2f}×"]
        rows.append([*cells, f"{max(each.peak for each in own) / 1e6:.0f}"])
    print_table(title, ["Tool", "Seconds", "Ratio", "CPU seconds", "Ratio", "Peak RSS, MB"], rows)


def click_log(folder: Path, rows: int, repeats: int) -> None:
    csv, cache = clicks.csv_file(folder, rows), folder / "fresh"
    columnar = parquet.from_csv(csv, folder / "clicks.parquet")
    versions = {"snugfit": {}, RELEASE: {"PYTHONPATH": source_of(RELEASE, folder)}}

    def snugfit(version: str, *arguments: object) -> process.Run:
        shutil.rmtree(cache, ignore_errors=True)
        env = versions[version] | {"SNUGFIT_CACHE_DIR": cache}
        return process.snugfit(*arguments, "--memory-limit", LIMIT, env=env)

    def fit(version: str, data: Path) -> process.Run:
        options = ["--target", "click", "-C", C, "--json", "--out", folder / f"{version}.model"]
        ran = snugfit(version, "train", data, *options).checked()
        assert json.loads(ran.stdout)["converged"]
        return ran

    def predict(version: str, data: Path) -> process.Run:
        model = folder / f"{version}.model"
        return snugfit(version, "predict", model, data, "--out", folder / "predictions.csv")

    convert = ["convert", csv, "--target", "click", "--out", folder / "clicks.store"]
    readers: Contenders = {"snugfit, to a store": partial(snugfit, "snugfit", *convert)}
    for engine in ("in-memory", "streaming"):
        readers[f"Polars, {engine}"] = partial(
            process.run, sys.executable, "-c", _POLARS, csv, engine
        )
    _print(f"Reading and hashing {rows:,} clicks", readers, repeats)
    vw = [sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic", "-b", 24]
    one_pass = partial(process.run, *vw, "-d", as_vw(csv), "-f", folder / "vw.model")
    for name, data in {"CSV": csv, "Parquet": columnar}.items():
        fits: Contenders = {version: partial(fit, version, data) for version in versions}
        _print(
            f"A certified fit from {name}", fits | {"Vowpal Wabbit, one pass": one_pass}, repeats
        )
        predictions: Contenders = {x: partial(predict, x, data) for x in versions}
        _print(f"Predictions from {name}", predictions, repeats)


def _wide_table(path: Path, rows: int, kind: str) -> Path:
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, WIDE_COLUMNS)).round(3))
    if kind == "Whole numbers":
        frame = (10 * frame).astype(int)
    elif kind == "Half categories":
        words = np.array(["red", "green", "blue", "cyan", "black"])
        halves = frame.iloc[:, ::2], pd.DataFrame(rng.choice(words, (rows, WIDE_COLUMNS // 2)))
        frame = pd.concat(halves, axis=1, ignore_index=True)
    labels = pd.Series(rng.integers(2, size=rows), name="y")
    pd.concat([frame.add_prefix("v"), labels], axis=1).to_csv(path, index=False)
    return path


def wide_tables(folder: Path, _rows: int, repeats: int) -> None:
    table = []
    for kind in ("Decimals", "Whole numbers", "Half categories"):
        paths = [_wide_table(folder / f"wide-{n}.csv", n * WIDE_ROWS, kind) for n in (1, 10)]
        for path, rows in zip(paths, (WIDE_ROWS, 10 * WIDE_ROWS), strict=True):
            script = partial(process.run, sys.executable, "-c", _WIDE)
            runs = _in_turn(
                {x: partial(script, x, paths[0], path, LIMIT) for x in ("snugfit", "pandas")},
                repeats,
            )
            ours, theirs = (
                statistics.median(float(x.stdout) for x in own) for own in runs.values()
            )
            peak = max(each.peak for each in runs["snugfit"]) / 1e6
            table.append(
                [
                    kind,
                    f"{rows:,}",
                    f"{ours:.2f}",
                    f"{theirs:.2f}",
                    f"{ours / theirs:.2f}×",
                    f"{peak:.0f}",
                ]
            )
    header = ["Cells", "Rows", "snugfit, s", "pandas, s", "Ratio", "snugfit's peak RSS, MB"]
    print_table(f"A CSV of {WIDE_COLUMNS:,} columns, to a store or a frame", header, table)

"""Claims with an exposure and weights: snugfit's fit and standard errors beside glum's.

python -m benchmarks.pricing snugfit|tight|glum FILE MODEL OUT
"""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import process
from benchmarks.table import print_table

_LEVELS = {"region": 22, "brand": 11, "area": 6, "fuel": 2, "power": 12, "occupation": 40}
_NUMBERS = "driver_age", "vehicle_age", "bonus", "density"
_TARGETS = {"poisson": "claims", "tweedie": "amount"}


def beside_glum(folder: Path, rows: int, repeats: int) -> None:
    _policies(path := folder / "policies.parquet", rows)
    table = []
    for model in _TARGETS:
        found = {}
        for tool in ("snugfit", "tight", "glum"):
            command = sys.executable, "-m", "benchmarks.pricing", tool, path, model, folder / tool
            runs = []
            for _ in range(repeats):
                process.snugfit("cache", "--clear").checked()
                runs.append(process.run(*command).checked())
            found[tool] = json.loads((folder / tool).read_text())
            seconds = np.median([json.loads(run.stdout) for run in runs], axis=0)
            peak = statistics.median(run.peak for run in runs)
            table.append(
                [model, tool, *(f"{x:.1f}" for x in seconds[:2]), f"{seconds[2] / 1e6:.0f}"]
            )
            table[-1] += [f"{peak / 1e6:.0f}", ""]
        *ours, theirs = (np.array([found[x][name] for name in found["glum"]]) for x in found)
        for row, own in zip(table[-3:], ours, strict=False):
            row[-1] = ", ".join(f"{x:.0e}" for x in np.abs(own / theirs - 1).max(axis=0))
    header = ["Model", "Tool", "Read and fit, s", "Standard errors, s", "Peak of the fit, MB"]
    header += ["Peak, MB", "Largest relative differences: coefficient, error"]
    print_table(f"{rows:,} policies from Parquet", header, table)


def _policies(path: Path, rows: int) -> None:
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.gamma(6, 7, rows).round(1) for name in _NUMBERS})
    scores = -2 + (frame.to_numpy() - 42) @ rng.normal(0, 0.01, len(_NUMBERS))
    for name, count in _LEVELS.items():
        chances = 1 / np.arange(1, count + 1)  # the first level is the heaviest, and so the base
        codes = rng.choice(count, rows, p=chances / chances.sum())
        frame[name] = pd.Categorical.from_codes(codes, [f"{name}{k:02}" for k in range(count)])
        scores += rng.normal(0, 0.2, count)[codes]
    frame["years"], frame["weight"] = rng.uniform(0.05, 1, rows), rng.uniform(0.5, 2, rows)
    frame["claims"] = rng.poisson(frame.years * np.exp(scores))
    frame["amount"] = rng.gamma(2 * frame.claims, 500)
    frame.to_parquet(path)


def _snugfit(path: str, model: str, **tolerance: float):
    import snugfit

    others = [name for name in _TARGETS.values() if name != _TARGETS[model]]
    data = snugfit.Dataset(
        path, target=_TARGETS[model], weight="weight", exposure="years", ignore=others
    )
    options = {"alpha": 0, "memory_limit": "480MB", **tolerance}
    power = 1.5 if model == "tweedie" else 1
    fitted = snugfit.TweedieRegressor(power=power, **options).fit(data)
    yield
    summary = fitted.summary(data)
    names = (name.split("=")[-1] for name in summary.feature)
    yield dict(zip(names, zip(summary.coef, summary.robust_std_error, strict=True), strict=True))


def _glum(path: str, model: str):
    import glum
    import pandas as pd

    frame = pd.read_parquet(path)
    X, y = frame[[*_NUMBERS, *_LEVELS]], frame[_TARGETS[model]]
    given = {"sample_weight": frame.weight.to_numpy(), "offset": np.log(frame.years.to_numpy())}
    family = "tweedie (1.5)" if model == "tweedie" else model
    fitted = glum.GeneralizedLinearRegressor(family=family, alpha=0, drop_first=True).fit(
        X, y, **given
    )
    yield
    errors = fitted.std_errors(X, y, robust=True, **given)
    names = ["intercept", *(name.rstrip("]").split("[")[-1] for name in fitted.feature_names_)]
    yield dict(
        zip(names, zip([fitted.intercept_, *fitted.coef_], errors, strict=True), strict=True)
    )


def main(tool: str, path: str, model: str, out: str) -> None:
    import resource

    tools = {"snugfit": _snugfit, "tight": partial(_snugfit, tol=1e-12), "glum": _glum}
    steps, start = tools[tool](path, model), time.perf_counter()
    next(steps)
    fitted, peak = time.perf_counter(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(out).write_text(json.dumps(next(steps)))
    print([fitted - start, time.perf_counter() - fitted, peak])


if __name__ == "__main__":
    main(*sys.argv[1:])

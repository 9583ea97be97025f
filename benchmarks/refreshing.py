"""A refresh with one more day of clicks, beside a fit of all the days from their cached store."""

import json
import shutil
import statistics
from pathlib import Path

import snugfit
from benchmarks import clicks, process
from benchmarks.table import print_table

DAYS, LIMIT = 20, ("--memory-limit", "1GB", "--json")


def next_day(folder: Path, rows: int, repeats: int) -> None:
    """`rows` are those of the first 20 days."""
    days = [clicks.csv_file(folder, rows // DAYS, seed) for seed in range(DAYS + 1)]
    old, new = folder / "yesterday.model", folder / "today.model"

    def train(files: list[Path], out: Path, *options: str) -> process.Run:
        options += ("--target", "click", "-C", "0.1", *LIMIT)
        return process.snugfit("train", *files, "--out", out, *options).checked()

    def refresh(files: list[Path]) -> process.Run:
        shutil.rmtree(f"{new}.state", ignore_errors=True)
        return process.snugfit("refresh", old, *files, "--out", new, *LIMIT).checked()

    train(days[:DAYS], old, "--refreshable")
    lines = []
    for name, files in (("Add a day", days), ("Slide by a day", days[1:])):
        snugfit.clear_cache()
        parsing = train(files, folder / "cold.model")
        runs = [(train(files, folder / "cold.model"), refresh(files)) for _ in range(repeats)]
        cold, warm = (
            statistics.median(each.seconds for each in own) for own in zip(*runs, strict=True)
        )
        before, report = (json.loads(each.stdout) for each in runs[-1])
        optimum = _from_nothing(new, files, folder / "same.model")
        lines.append(
            [
                name,
                f"{warm:.1f}, {report['passes']} passes",
                f"{cold:.1f}, {before['passes']} passes",
                f"{warm / cold:.2f}",
                f"{parsing.seconds:.1f}",
                f"{runs[-1][1].peak / 1e6:.0f}",
                f"{report['gap']:.1e}",
                f"{1 - optimum / report['objective']:.1e}",
            ]
        )
    header = ["Window", "Refresh, s", "Fit from the cache, s", "Ratio", "Fit from text, s"]
    header += ["Peak RSS, MB", "Gap", "From the optimum"]
    print_table(f"{DAYS} days of {rows // DAYS:,} clicks", header, lines)


def _from_nothing(path: Path, files: list[Path], out: Path) -> float:
    """The objective of a tight fit with the same encoding, from weights of 0 and no state."""
    model = snugfit.load(path)
    model.coef_[:], model.intercept_[:] = 0, 0
    objective = snugfit.refresh(model.set_params(tol=1e-7), files, out=out).report_.objective
    shutil.rmtree(f"{out}.state")
    return objective

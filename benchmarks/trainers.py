"""Whole fine-tuning runs at 60% of the memory that they add, each in a fresh process."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from benchmarks import process
from benchmarks.table import print_table

SHARE, MB = 0.6, 10**6
SIZES = {"sentences": {"rows": 32}, "lightning": {"tokens": 224}}


def run(kind: str, folder: Path, limit: int = 0, resume: bool = False, **settings) -> dict:
    """With its logs, its plan's words, and its memory when loaded, at the peak and as predicted."""
    given = json.dumps([kind, str(folder), limit, resume, settings])
    ran = process.run(sys.executable, "-m", "benchmarks.trainers", given).checked()
    peaks = re.findall(r"Predicted peak: ([\d.]+)(.)B", ran.stderr)
    predicted = max((float(n) * {"M": 1e6, "G": 1e9}[unit] for n, unit in peaks), default=0)
    found = {"peak": ran.peak, "predicted": predicted, "words": ran.stderr}
    return json.loads(ran.stdout.splitlines()[-1]) | found


def compare(kind: str, folder: Path, **settings) -> tuple[int, list[dict], list[dict]]:
    """The limit, the plain run and its resumed one, and the same two under the limit."""

    def both(limit: int) -> list[dict]:
        found = [run(kind, folder, limit, resume, **settings) for resume in (False, True)]
        shutil.rmtree(folder)
        return found

    loaded, peak = (plain := both(0))[0]["loaded"], plain[0]["peak"]
    return (limit := int(loaded + SHARE * (peak - loaded))), plain, both(limit)


def difference(found: dict, expected: dict) -> float:
    """The largest among the logged values, as a share of the value where that is above 1."""
    assert found["logs"] and found["logs"].keys() == expected["logs"].keys()
    pairs = ((value, expected["logs"][name]) for name, value in found["logs"].items())
    return max(abs(ours - theirs) / max(1, abs(theirs)) for ours, theirs in pairs)


def whole_runs(folder: Path, _rows: int, _repeats: int) -> None:
    from benchmarks.fine_tunes import KINDS

    rows = []
    for kind in os.environ.get("BENCHMARK_TRAINERS", ",".join(KINDS)).split(","):
        for dropout in (False, True):
            settings = SIZES.get(kind, {}) | {"dropout": dropout}
            limit, plain, others = compare(kind, folder / kind, **settings)
            sizes = plain[0]["loaded"], plain[0]["peak"], limit, *(each["peak"] for each in others)
            cells = [
                f"{size // MB}" + " OVER" * (k > 2 and size > limit) for k, size in enumerate(sizes)
            ]
            apart = (f"{difference(*pair):.0e}" for pair in zip(others, plain, strict=True))
            error = f"{others[0]['predicted'] / others[0]['peak'] - 1:+.1%}"
            rows.append([kind, "on" if dropout else "off", *cells, *apart, error])
            print(others[0]["words"], *rows[-1], sep=" | ", file=sys.stderr)
    header = ["Trainer", "Dropout", "Loaded", "Plain", "Limit", "Limited", "Resumed"]
    header += ["Logs apart", "Resumed", "Prediction"]
    print_table("Peak RSS in MB", header, rows)


def _main(kind: str, folder: str, limit: int, resume: bool, settings: dict) -> None:
    from benchmarks.fine_tunes import FineTune
    from snugfit.memory import meter

    tune = FineTune(kind, Path(folder), **settings)
    loaded = meter.resident()
    if limit:
        import snugfit.nn

        snugfit.nn.limit(tune.target, limit, same_masks=tune.dropout)
    tune.train(resume)
    print(f"\n{json.dumps({'loaded': loaded, 'logs': tune.logs()})}")


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))

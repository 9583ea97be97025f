"""Least squares on NIST's Statistical Reference Datasets, from Debian's gretl-data."""

import re
from pathlib import Path

import numpy as np

import snugfit
from benchmarks.table import print_table

FOLDER = Path("/usr/share/gretl/data/nist")
DEGREES = {"Longley": 1, "Norris": 1, "Pontius": 2}


def correct_digits(name: str) -> float:
    """Of the worst coefficient of `Ridge(alpha=0)`."""
    head, data = (FOLDER / f"{name}.dat").read_text().rsplit("Data:", 1)
    certified = np.array(re.findall(r"^\s+B\d+\s+(-?\d\S+)", head, re.MULTILINE), float)
    table = np.loadtxt(data.splitlines()[1:])
    X = np.hstack([table[:, 1:] ** power for power in range(1, DEGREES[name] + 1)])
    model = snugfit.Ridge(alpha=0).fit(X, table[:, 0])
    return -np.log10(np.abs(np.append(model.intercept_, model.coef_) / certified - 1).max())


def digits(_folder: Path, _rows: int, _repeats: int) -> None:
    rows = [[name, f"{correct_digits(name):.1f}"] for name in DEGREES]
    print_table("Ridge(alpha=0) against NIST's certified values", ["Set", "Correct digits"], rows)

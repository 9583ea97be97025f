"""Peak memory of reading a Parquet file that is one huge row group."""

import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

from benchmarks import clicks, process
from benchmarks.race import LIMIT
from benchmarks.table import print_table

_SCANNER = """
import sys, pyarrow.dataset
for batch in pyarrow.dataset.dataset(sys.argv[1]).to_batches(batch_size=10_000):
    pass
"""


def from_csv(csv: Path, out: Path, *, one_row_group: bool = False) -> Path:
    """The click log, at PyArrow's default settings."""
    strings = {f"c{k}": pyarrow.string() for k in range(clicks.CARDINALITIES.size)}
    options = pyarrow.csv.ConvertOptions(column_types=strings)
    table = pyarrow.csv.read_csv(csv, convert_options=options)
    pyarrow.parquet.write_table(
        table, out, row_group_size=table.num_rows if one_row_group else None
    )
    return out


def huge_row_group(folder: Path, rows: int, _repeats: int) -> None:
    path = from_csv(clicks.csv_file(folder, rows), folder / "clicks.parquet", one_row_group=True)
    options = ["--target", "click", "--memory-limit", LIMIT, "--out", folder / "clicks.store"]
    runs = {
        "PyArrow's dataset scanner, only reading": process.run(
            sys.executable, "-c", _SCANNER, path
        ),
        f"snugfit convert under {LIMIT}": process.snugfit("convert", path, *options),
    }
    table = [[name, f"{run.checked().peak / 1e6:.0f}"] for name, run in runs.items()]
    print_table(f"{rows:,} clicks in one Parquet row group", ["Reader", "Peak RSS, MB"], table)

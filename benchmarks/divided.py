"""A model that no plan fits into one process, in two."""

import json
import sys
from pathlib import Path

from benchmarks import process
from benchmarks.table import print_table

MB = 10**6
LIMIT = 900 * MB


def in_two_processes(module: str, *arguments: object) -> str:
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        2,
    ]
    return process.run(*torchrun, "-m", module, *arguments).checked().stdout


def steps(limit: int, way: str) -> list[dict]:
    """What each process found."""
    if way == "alone":
        ran = process.run(sys.executable, "-m", "benchmarks.divided_steps", limit)
        return [json.loads(ran.checked().stdout)]
    lines = in_two_processes("benchmarks.divided_steps", limit, way).splitlines()
    return list(map(json.loads, lines))


def in_two(_folder: Path, _rows: int, _repeats: int) -> None:
    (plain,), table = steps(10 * LIMIT, "alone"), []
    for way, limit in [("alone", LIMIT), ("ddp", 2 * LIMIT), ("fsdp", LIMIT), ("pipeline", LIMIT)]:
        for found in steps(limit, way):
            print(found["words"], file=sys.stderr)
            row = [way, f"{limit // MB}", f"{found['peak'] // MB}"]
            if "needed" in found:
                table.append([*row, f"refused: {found['needed'] // MB}", ""])
                continue
            error = found["losses"][-1] / plain["losses"][-1] - 1
            table.append([*row, f"{found['predicted'] // MB}", f"{error:.0e}"])
    header = ["Way", "Limit, MB", "Peak RSS", "Predicted", "Third loss, from plain"]
    print_table(f"The plain step takes {plain['peak'] // MB}MB", header, table)

"""The click log cut to 8 fields, generated straight into a store and fitted under 1GB.

It has 500 times `--rows`, which is a billion by default, or as many as the disk has room for.
"""

import json
import mmap
import os
import shutil
import time
from pathlib import Path

import numpy as np

from benchmarks import clicks, process
from benchmarks.table import print_table
from snugfit.data.labels import LabelCounts
from snugfit.data.rows import Rows
from snugfit.data.source import Block
from snugfit.data.store.writer import StoreWriter, encode_blocks
from snugfit.runtime.files import write_atomically
from snugfit.runtime.threads import ordered_map, thread_count

FIELDS, TIMES = 8, 500
ROW_BYTES = 4 * FIELDS + 4 + 8  # in the store, and for its dual
_READ, _READS = 2**22, 500


def write_store(path: Path, rows: int) -> None:
    log = clicks.Log(np.geomspace(4, 2_000_000, FIELDS))

    def encoded(start: int):
        X, y, _ = log.draw(np.random.default_rng(start), min(clicks.BATCH_ROWS, rows - start))
        return encode_blocks(Block(Rows(X.indptr, X.indices, None), y), float16=False), y

    with write_atomically(path) as file:
        writer, census = StoreWriter(file), LabelCounts()
        for blocks, y in ordered_map(
            encoded, range(0, rows, clicks.BATCH_ROWS), thread_count(None)
        ):
            census.add(y.astype(float), lambda _: "the generated log")
            for block in blocks:
                writer.append(block)
        writer.finish(dense=False, columns=clicks.COLUMNS, labels=census)


def disk_speed(path: Path) -> float:
    """Bytes a second, for large reads in order that bypass the page cache."""
    descriptor, start = os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    with mmap.mmap(-1, _READ) as aligned:
        done = sum(os.readv(descriptor, [aligned]) for _ in range(_READS))
    os.close(descriptor)
    return done / (time.perf_counter() - start)


def under_a_gigabyte(folder: Path, rows: int, _repeats: int) -> None:
    store = folder / f"clicks-{(rows := TIMES * rows)}.store"
    if not store.exists():
        if (most := int(0.9 * shutil.disk_usage(folder).free / ROW_BYTES)) < rows:
            print(f"The disk has room for only {most:,} of the {rows:,} rows.")
        write_store(store, min(rows, most))
    speed = disk_speed(store)
    with store.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    options = ["-C", 0.1, "--tol", 1e-3, "--memory-limit", "1GB", "--out", folder / "m", "--json"]
    ran = process.snugfit("train", store, *options, env={"SNUGFIT_CACHE_DIR": folder}).checked()
    report = json.loads(ran.stdout)
    figures = {
        "Rows": f"{report['rows']:,}",
        "Store, GB": f"{store.stat().st_size / 1e9:.1f}",
        "Minutes": f"{ran.seconds / 60:.1f}",
        "Passes": f"{report['passes']}",
        "Gap": f"{report['gap']:.1e}",
        "Peak RSS, MB": f"{ran.peak / 1e6:.0f}",
        "Read, MB/s": f"{report['bytes_moved']['disk_to_memory'] / ran.seconds / 1e6:.0f}",
        "From the disk, with the duals": f"{ran.bytes_from_disk / ran.seconds / 1e6:.0f}",
        "The disk's speed": f"{speed / 1e6:.0f}",
    }
    print_table("8 fields, C = 0.1, under 1GB", list(figures), [list(figures.values())])

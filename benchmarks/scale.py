"""Ten times the rows under the same limit, with a warm and a cold page cache."""

import json
import os
import shutil
import statistics
import threading
from contextlib import suppress
from pathlib import Path

from benchmarks import clicks, process
from benchmarks.contenders import C
from benchmarks.race import LIMIT
from benchmarks.table import print_table

EVICT_EVERY_SECONDS = 0.5


def _evict(paths: list[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _train(text: Path, *, cold: bool) -> process.Run:
    """Cold: the text starts on disk, and the store is evicted all through the run."""
    scratch = text.parent / "fresh"
    shutil.rmtree(scratch, ignore_errors=True)
    finished = threading.Event()

    def keep_evicting() -> None:
        while cold and not finished.wait(EVICT_EVERY_SECONDS):
            _evict(list(scratch.glob("stores/*")))

    if cold:
        _evict([text])
    else:
        process.run("wc", "-l", text)
    os.sync()
    evictor = threading.Thread(target=keep_evicting)
    evictor.start()
    try:
        options = [
            "-C",
            C,
            "--memory-limit",
            LIMIT,
            "--out",
            text.parent / "clicks.model",
            "--json",
        ]
        return process.snugfit(
            "train", text, *options, env={"SNUGFIT_CACHE_DIR": scratch}
        ).checked()
    finally:
        finished.set()
        evictor.join()


def tenfold(folder: Path, rows: int, repeats: int) -> None:
    cases = [(count, cold) for cold in (False, True) for count in (rows, 10 * rows)]
    texts = {count: clicks.libsvm_file(folder, count) for count, _ in cases}
    _train(texts[rows], cold=False)  # so that the kernels are compiled
    runs: dict[tuple[int, bool], list[process.Run]] = {case: [] for case in cases}
    for _ in range(repeats):
        for count, cold in cases:
            runs[count, cold].append(_train(texts[count], cold=cold))
    seconds = {case: statistics.median(run.seconds for run in runs[case]) for case in cases}
    table = []
    for count, cold in cases:
        last = runs[count, cold][-1]
        report = json.loads(last.stdout)
        table.append(
            [
                f"{count:,}",
                "cold" if cold else "warm",
                f"{seconds[count, cold]:.1f}",
                f"{seconds[count, cold] / seconds[rows, False]:.1f}×",
                f"{report['passes']}",
                f"{report['gap']:.1e}",
                f"{max(run.peak for run in runs[count, cold]) / 1e6:.0f}",
                f"{last.bytes_from_disk / 1e9:.1f}",
            ]
        )
    header = ["Rows", "Page cache", "Seconds", "Ratio", "Passes", "Gap", "Peak RSS, MB", "Disk, GB"]
    print_table(f"From text under {LIMIT}, process start to exit", header, table)

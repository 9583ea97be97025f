"""Each hot path of a fit from text, on one thread, beside the bare work that bounds it."""

import itertools
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numba
import numpy as np

from benchmarks import clicks
from benchmarks.table import print_table
from snugfit import Dataset, LogisticRegression
from snugfit.data.chunks import CHUNK_BYTES, read_pieces, whole_rows
from snugfit.data.inputs import InputFile
from snugfit.data.libsvm.parser import ParseBuffers, parse
from snugfit.data.opening import open_source
from snugfit.data.products import score_rows
from snugfit.data.rows import Rows
from snugfit.data.source import MAX_INDEX
from snugfit.data.windows import Window, WindowShape, shuffled
from snugfit.execution.footprint import WINDOW_BYTES
from snugfit.runtime.job import start_job
from snugfit.runtime.progress import Progress


@numba.njit(fastmath=True)
def _gather(indices, table):
    total = 0.0
    for index in indices:
        total += table[index]
    return total


@numba.njit
def _increment(indices, table):
    for index in indices:
        table[index] += 1e-9


def _read_whole(path: Path) -> None:
    buffer = bytearray(CHUNK_BYTES)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _a_pass(X, y) -> float:
    """The seconds of a fit's fastest pass."""
    ends = []
    with mock.patch.object(Progress, "passed", lambda *_: ends.append(time.perf_counter())):
        LogisticRegression(C=0.1, n_jobs=1, random_state=0).fit(X, y)
    return min(later - earlier for earlier, later in itertools.pairwise(ends))


def _paths(text: Path, source, job, repeats: int) -> dict:
    """The seconds of each path, and of its bare work."""
    scratch, rng = ParseBuffers.for_text(2 * CHUNK_BYTES + 1), np.random.default_rng(0)
    shape, blocks = WindowShape.within(source, WINDOW_BYTES, 0), source.block_rows.size
    window, groups = (
        Window(source, shape, np.sign),
        shuffled(blocks, -(-blocks // shape.blocks), rng),
    )
    X, y = clicks.matrix(source.rows)
    rows = Rows(X.indptr.astype(np.uint64), X.indices.astype(np.uint32), None)
    weights = rng.random(X.shape[1])

    def best(work: Callable[[], object]) -> float:
        return min(timeit.repeat(work, number=1, repeat=repeats + 1))

    def parse_all() -> None:
        file = InputFile(text, text.name)
        for chunk in whole_rows(read_pieces(file, CHUNK_BYTES)):
            parse(np.frombuffer(chunk.text, np.uint8), MAX_INDEX, scratch)

    gathering = best(lambda: _gather(rows.indices, weights))
    return {
        ("Parsing text", "Reading it from the page cache"): (
            best(parse_all),
            best(lambda: _read_whole(text)),
        ),
        ("Filling windows, with checksums", "Reading the store from the page cache"): (
            best(lambda: [window.fill(group) for group in groups]),
            best(lambda: _read_whole(source.path)),
        ),
        ("Scoring rows", "Summing the same weights"): (
            best(lambda: score_rows(rows, y.size, weights, 0.0)),
            gathering,
        ),
        (
            "A whole pass of dual ascent, in memory",
            "Summing the same weights, then adding to them",
        ): (
            _a_pass(X, y),
            gathering + best(lambda: _increment(rows.indices, weights)),
        ),
    }


def beside_their_limits(folder: Path, rows: int, repeats: int) -> None:
    text, table = clicks.libsvm_file(folder, rows), []
    with start_job() as job, open_source(Dataset(text), None, job) as source:
        for (path, limit), pair in _paths(text, source, job, repeats).items():
            ours, bare = (1e9 / rows * seconds for seconds in pair)
            table.append([path, f"{ours:.0f}", limit, f"{bare:.0f}", f"{ours / bare:.1f}×"])
    print_table("Nanoseconds a row", ["Path", "Time", "Bare work", "Time", "Ratio"], table)

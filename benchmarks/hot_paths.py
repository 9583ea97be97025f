"""Each hot path of a fit from text, on one thread, beside the bare work that bounds it."""

import timeit
from pathlib import Path

import numba
import numpy as np

from benchmarks import clicks
from benchmarks.table import print_table
from snugfit import Dataset
from snugfit.data.chunks import CHUNK_BYTES, read_pieces, whole_rows
from snugfit.data.inputs import InputFile
from snugfit.data.libsvm.parser import Parsed, parse
from snugfit.data.opening import open_source
from snugfit.data.rows import Rows, score_rows
from snugfit.data.source import MAX_INDEX
from snugfit.data.windows import Window, WindowShape, deal
from snugfit.linear.backends.ascent import Batch, Live, ascend
from snugfit.linear.objective.logistic import Logistic
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.dual.working_set import ROW_BYTES
from snugfit.linear.solvers.plan import WINDOW_BYTES
from snugfit.runtime.job import start_job


@numba.njit(fastmath=True)
def _gather(indices, table):
    total = 0.0
    for index in indices:
        total += table[index]
    return total


@numba.njit
def _increment(indices, table):
    for index in indices:
        table[index, 0] += 1e-9


def _read_whole(path: Path) -> None:
    buffer = bytearray(CHUNK_BYTES)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _paths(text: Path, source, job) -> dict:
    scratch, rng = Parsed.for_text(2 * CHUNK_BYTES + 1), np.random.default_rng(0)
    shape = WindowShape.within(source, WINDOW_BYTES, ROW_BYTES)
    window, hands = Window(source, shape, np.sign), deal(source.block_rows.size, shape.blocks, rng)
    X, y = clicks.matrix(source.rows)
    rows = Rows(X.indptr.astype(np.uint64), X.indices.astype(np.uint32), None)
    batch = Batch(rows, 2.0 * y - 1, np.ones(y.size), np.zeros(y.size))
    windows = np.array_split(np.arange(y.size), len(hands))
    order = np.concatenate([rng.permutation(each) for each in windows])
    weights, table = rng.random(X.shape[1]), np.tile([0.0, 1.0], (X.shape[1], 1))
    problem, live = Problem(Logistic(), 0.1, False), Live(table.reshape(-1), (0.0, 0.0))

    def parse_all() -> None:
        file = InputFile(text, text.name)
        for chunk in whole_rows(file, read_pieces(file, CHUNK_BYTES), job.budget):
            parse(np.frombuffer(chunk.text, np.uint8), MAX_INDEX, scratch)

    return {
        ("Parsing text", "Reading it from the page cache"): (parse_all, lambda: _read_whole(text)),
        ("Filling windows, with checksums", "Reading the store from the page cache"): (
            lambda: [window.fill(hand) for hand in hands],
            lambda: _read_whole(source.path),
        ),
        ("Scoring rows", "Summing the same weights"): (
            lambda: score_rows(rows, weights, 0.0, np.empty(y.size)),
            lambda: _gather(rows.indices, weights),
        ),
        ("Updating, in shuffled order", "Adding to the same weights, in the file's order"): (
            lambda: ascend(problem, batch, order, live, 0.0),
            lambda: _increment(rows.indices, table),
        ),
    }


def beside_their_limits(folder: Path, rows: int, repeats: int) -> None:
    text, table = clicks.libsvm_file(folder, rows), []
    with start_job() as job, open_source(Dataset(text), None, job) as source:
        for (path, limit), pair in _paths(text, source, job).items():
            ours, bare = (
                1e9 / rows * min(timeit.repeat(f, number=1, repeat=repeats + 1)) for f in pair
            )
            table.append([path, f"{ours:.0f}", limit, f"{bare:.0f}", f"{ours / bare:.1f}×"])
    print_table("Nanoseconds a row", ["Path", "Time", "Bare work", "Time", "Ratio"], table)

"""A generated click log: 39 heavy-tailed categorical fields, hashed to 2**20 columns.

python -m benchmarks.clicks ROWS FILE [SEED]
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np
import scipy.sparse
import scipy.special

COLUMNS = 2**20
CARDINALITIES = np.geomspace(4, 2_000_000, 39)
POSITIVE_SHARE = 0.25
BATCH_ROWS = 50_000

Batch = tuple[scipy.sparse.csr_matrix, np.ndarray, np.ndarray]  # features, labels and raw values


def _values(rng: np.random.Generator, rows: int, cardinalities: np.ndarray) -> np.ndarray:
    """For each row and field, a well-mixed 64-bit key of the field and its value."""
    ranks = (cardinalities ** (rng.random((rows, cardinalities.size)) ** 1.6)).astype(np.uint64)
    keys = ranks + (np.arange(cardinalities.size, dtype=np.uint64) << np.uint64(32))
    for _ in range(2):
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def _features(values: np.ndarray) -> scipy.sparse.csr_matrix:
    columns = np.sort((values >> np.uint64(44)).astype(np.int32), axis=1)
    distinct = np.diff(columns, axis=1, prepend=-1) > 0  # two fields may hash alike
    offsets = np.concatenate([[0], distinct.sum(axis=1).cumsum()])
    return scipy.sparse.csr_matrix(
        (np.ones(offsets[-1]), columns[distinct], offsets), shape=(len(values), COLUMNS)
    )


class Log:
    """The true model, which every seed draws from."""

    def __init__(self, cardinalities: np.ndarray = CARDINALITIES) -> None:
        truth = np.random.default_rng(2**32)
        self._cardinalities, self._weights = cardinalities, truth.normal(0, 0.35, COLUMNS)
        scores = _features(_values(truth, BATCH_ROWS, cardinalities)) @ self._weights
        self._bias = -np.quantile(scores + truth.logistic(size=BATCH_ROWS), 1 - POSITIVE_SHARE)

    def draw(self, rng: np.random.Generator, rows: int) -> Batch:
        X = _features(values := _values(rng, rows, self._cardinalities))
        clicked = rng.random(rows) < scipy.special.expit(X @ self._weights + self._bias)
        return X, clicked.astype(np.int8), values


def batches(rows: int, seed: int = 0) -> Iterator[Batch]:
    log, rng = Log(), np.random.default_rng(seed)
    return (log.draw(rng, min(BATCH_ROWS, rows - start)) for start in range(0, rows, BATCH_ROWS))


def matrix(rows: int, seed: int = 0) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    features, labels, _ = zip(*batches(rows, seed), strict=True)
    return scipy.sparse.vstack(features, format="csr"), np.concatenate(labels)


@numba.njit
def _libsvm_text(offsets: np.ndarray, columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Lines such as `1 17:1 52:1`, one-based. Built backwards, as digits come last first."""
    text = np.empty(10 * columns.size + 2 * labels.size, np.uint8)
    at = text.size
    for row in range(labels.size - 1, -1, -1):
        at -= 1
        text[at] = ord("\n")
        for k in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            text[at - 1], text[at - 2] = ord("1"), ord(":")
            at -= 3
            index = columns[k] + 1
            while index:
                text[at] = ord("0") + index % 10
                index //= 10
                at -= 1
            text[at] = ord(" ")
        at -= 1
        text[at] = ord("0") + labels[row]
    return text[at:]


def write_libsvm(path: Path, rows: int, seed: int = 0) -> None:
    unfinished = path.with_name(path.name + ".partial")
    with unfinished.open("wb") as file:
        for X, y, _ in batches(rows, seed):
            file.write(_libsvm_text(X.indptr, X.indices, y).data)
    unfinished.replace(path)


def libsvm_file(folder: Path, rows: int) -> Path:
    """The log of this many rows in `folder`, written unless it is there."""
    path = folder / f"clicks-{rows}.svm"
    if not path.exists():
        write_libsvm(path, rows)
    return path


def csv_file(folder: Path, rows: int, seed: int = 0) -> Path:
    """The same log before hashing, each value as eight hexadecimal digits, as Criteo has them."""
    path = folder / f"clicks-{rows}-{seed}.csv"
    if not path.exists():
        with (unfinished := path.with_suffix(".partial")).open("wb") as file:
            file.write(
                ",".join(["click", *(f"c{k}" for k in range(CARDINALITIES.size))]).encode() + b"\n"
            )
            for _, y, values in batches(rows, seed):
                digits = (values >> np.uint64(32)).astype(">u4").tobytes().hex(",", 4) + ","
                cells = np.frombuffer(digits.encode(), np.uint8).reshape(y.size, -1)[:, :-1]
                marks = [np.full(y.size, ord(mark), np.uint8) for mark in ",\n"]
                file.write(
                    np.column_stack(
                        [(y + ord("0")).astype(np.uint8), marks[0], cells, marks[1]]
                    ).data
                )
        unfinished.replace(path)
    return path


if __name__ == "__main__":
    write_libsvm(Path(sys.argv[2]), int(sys.argv[1]), *map(int, sys.argv[3:]))

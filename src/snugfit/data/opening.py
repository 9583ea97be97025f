"""From what the user passes, a `Dataset` or arrays, to a source of blocks or a store."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from snugfit.data import cache
from snugfit.data.dataset import Dataset, files_of
from snugfit.data.labels import MAX_DISTINCT
from snugfit.data.libsvm.convert import convert_libsvm
from snugfit.data.source import Source
from snugfit.data.store.reader import Store, is_store
from snugfit.data.store.writer import EncodedBlock, StoreWriter
from snugfit.errors import InputError
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.files import PathLike, check_writable, write_atomically
from snugfit.runtime.job import Job, start_job


@contextmanager
def open_source(X: Any, y: Any, job: Job, *, labelled: bool = True) -> Iterator[Source]:
    if labelled and y is None and not isinstance(X, Dataset):
        raise InputError(
            "y is missing. Pass arrays as X and y, and files as snugfit.Dataset(path)."
        )
    source = _open_dataset(X, y, job) if isinstance(X, Dataset) else _open_arrays(X, y, job)
    with closing(source):
        yield source


def convert(
    X: Any,
    y: Any = None,
    *,
    out: PathLike,
    memory_limit: LimitSetting = "auto",
    n_jobs: int | None = None,
) -> Dataset:
    """Write a `Dataset`, or the arrays `X` and `y`, to the store `out`, and return that."""
    with start_job(memory_limit, n_jobs) as job:
        write_store(X, y, out, job)
    return Dataset(out, zero_based=getattr(X, "zero_based", None))


def write_store(X: Any, y: Any, out: PathLike, job: Job) -> None:
    if not isinstance(X, Dataset):
        check_writable(out)
        with open_source(X, y, job, labelled=False) as source, write_atomically(out) as file:
            _write_arrays(source, file, job)
        return
    paths = _checked_files(X, y)
    check_writable(out, inputs=paths)
    if is_store(paths[0]):
        raise InputError(f"{paths[0]} is a store already. Use it as it is.")
    with write_atomically(out) as file:
        _parse(paths, job, file)


def _open_arrays(X: Any, y: Any, job: Job) -> Source:
    from snugfit.data.arrays import open_arrays  # SciPy's sparse module is slow to import

    return open_arrays(X, y, job)


def _checked_files(data: Dataset, y: Any) -> list[Path]:
    if y is not None:
        raise InputError("A Dataset holds its own labels. Leave y out.")
    paths = files_of(data)
    if paths[1:] and (store := next(filter(is_store, paths), None)):
        raise InputError(
            f"{store} is a store, which cannot be joined with other files. "
            "Convert all the text files into one store."
        )
    return paths


def _open_dataset(data: Dataset, y: Any, job: Job) -> Store:
    paths = _checked_files(data, y)
    if is_store(paths[0]):
        store = Store(paths[0])
    else:
        store = cache.cached_store(paths, partial(_parse, paths, job), job.progress)
        store.name = _name(paths)
    if store.libsvm_has_index_0 is not None:
        if store.libsvm_has_index_0 and data.zero_based is False:
            store.close()
            raise InputError(
                f"{store.name} has the index 0, so it is not one-based. Drop the option."
            )
        store.count_from(0 if store.libsvm_has_index_0 or data.zero_based else 1)
        store.first_index_stated = data.zero_based is not None
    return store


def _name(paths: list[Path]) -> str:
    return f"{paths[0]} (and {len(paths) - 1} more)" if paths[1:] else str(paths[0])


def _parse(paths: list[Path], job: Job, out: BinaryIO) -> None:
    stamp = cache.settled_stamp(paths)
    job.progress.stage(f"Reading {_name(paths)}")
    convert_libsvm(paths, out, job)
    cache.require_unchanged(paths, stamp)


def _write_arrays(source: Source, out: BinaryIO, job: Job) -> None:
    known = sorted(source.labels.counts)
    # Labels that float64 does not hold, such as words, are stored by their place in a list.
    named = any(isinstance(label, bool | str) or abs(label) > 2**53 for label in known)
    if named and source.labels.overflowed:
        raise InputError(f"y has more than {MAX_DISTINCT} distinct labels that are not numbers.")
    writer = StoreWriter(out)
    with job.budget.reserve(2 * source.read_bytes, "writing a store"):
        for number in range(source.block_rows.size):
            block = source.read(number)
            if named and block.labels is not None:
                block = block._replace(labels=np.searchsorted(known, block.labels))
            writer.append(EncodedBlock.of(block))
    writer.finish(
        dense=source.layout.dense,
        columns=source.features,
        labels=source.labels,
        label_names=known if named else None,
    )

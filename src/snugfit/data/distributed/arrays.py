"""Dask arrays, and frames of numbers. Each partition goes to the disk of the worker that has it."""

import math
from typing import Any

import dask
import dask.array
import numpy as np

from snugfit.data import cache
from snugfit.data.arrays import open_arrays
from snugfit.data.converting import write_arrays
from snugfit.data.dataset import is_dask
from snugfit.data.distributed.cluster import Submission
from snugfit.data.distributed.files import whole_partition
from snugfit.data.distributed.partitions import Partition
from snugfit.data.distributed.source import PartitionLoader
from snugfit.data.store.writer import StoreWriter
from snugfit.errors import InputError
from snugfit.runtime.job import Job


def of_arrays(X: Any, y: Any, weights: Any) -> PartitionLoader:
    if X.ndim != 2:
        raise InputError(f"X has {X.ndim} dimensions, and needs two: rows and columns.")
    if isinstance(X, dask.array.Array) and X.numblocks[1] > 1:
        X = X.rechunk({1: -1})
    beside = [_aligned(X, each, name) for each, name in ((y, "y"), (weights, "sample_weight"))]
    inputs = zip(_partitions(X), *beside, strict=True)
    return PartitionLoader(_store, [Submission(None, (), x) for x in inputs], "Partition {}: ")


def _partitions(collection: Any) -> list[Any]:
    found = collection.to_delayed(optimize_graph=False)  # or X and y would each read their source
    return found if isinstance(found, list) else list(found.ravel())


def _known_lengths(collection: Any) -> tuple[int, ...] | None:
    lengths: Any = collection.chunks[0] if isinstance(collection, dask.array.Array) else (math.nan,)
    return None if math.isnan(sum(lengths)) else lengths


def _aligned(X: Any, values: Any, name: str) -> list[Any]:
    """The partitions of `values`, cut as those of X are."""
    count, lengths = X.npartitions, _known_lengths(X)
    if values is None or not np.ndim(values):
        return [values] * count
    if is_dask(values):
        own = _known_lengths(values)
        if values.npartitions == count and (not (own and lengths) or own == lengths):
            return _partitions(values)
        values = values if own else _with_lengths(values)
    lengths = lengths or dask.compute(*(dask.delayed(_length)(each) for each in _partitions(X)))
    if len(values) != sum(lengths):
        raise InputError(f"{name} has {len(values)} rows, and X has {sum(lengths)}.")
    values = dask.array.asarray(values if is_dask(values) else np.asarray(values))
    return _partitions(values.rechunk((lengths, *values.shape[1:])))


def _with_lengths(values: Any) -> Any:
    if isinstance(values, dask.array.Array):
        return values.copy().compute_chunk_sizes()
    return values.to_dask_array(lengths=True)


def _length(partition: Any) -> int:
    return int(partition.shape[0])


def _store(X: Any, y: Any, weights: Any, job: Job) -> Partition:
    source = open_arrays(X, y, weights, job)
    store = cache.add([], None, lambda out: write_arrays(source, StoreWriter(out), job), job)
    return whole_partition(store)

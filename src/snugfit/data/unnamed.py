"""A dense array as a table, whose columns have a model's names, or else x0, x1 and so on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from snugfit.data.dataset import Dataset, is_dask, is_frame, is_stream
from snugfit.data.encoding.schema import Encoding
from snugfit.data.tensors import is_on_a_gpu
from snugfit.memory import mapped
from snugfit.memory.arrays import Array

_CELLS_AT_ONCE = 250_000


def is_dense_array(X: Any) -> bool:
    others = isinstance(X, Dataset) or is_frame(X) or is_stream(X) or is_dask(X) or is_on_a_gpu(X)
    return not (others or hasattr(X, "tocsr"))


def as_unnamed(X: Any, encoding: Encoding) -> Any:
    """A frame as an array, if its names differ and the encoding was learned from an array."""
    has_names = encoding.columns != _names(len(encoding.fields)) or not encoding.takes_arrays
    if (
        has_names
        or not is_frame(X)
        or is_dask(X)
        or set(encoding.columns) <= set(map(str, getattr(X, "column_names", X.columns)))
    ):
        return X
    return np.asarray(X)


def as_table(X: Array, encoding: Encoding | None) -> Dataset:
    return Dataset(partial(_batches, X, encoding.columns if encoding else _names(X.shape[1])))


def _names(count: int) -> list[str]:
    return [f"x{k}" for k in range(count)]


def _batches(X: Array, names: list[str]) -> Iterator[Any]:
    import pyarrow

    step = max(1, _CELLS_AT_ONCE // X.shape[1])
    for start in range(0, len(X), step):
        columns = np.ascontiguousarray(mapped.read(X[start : start + step]).T, float)
        yield pyarrow.table(list(columns), names)

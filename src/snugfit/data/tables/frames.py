"""pandas, Polars, Arrow and Dask tables, a slice at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from snugfit.data.tables.cells import Group, places_by_type
from snugfit.data.tables.reader import (
    BATCH_BYTES,
    LazyBatch,
    TableReader,
    bytes_of,
    grouped,
    numbered,
    without_saved_index,
)
from snugfit.runtime.job import Job

_FETCHED_BYTES = 4 * BATCH_BYTES


def names_of(frame: Any) -> list[str]:
    names = frame.column_names if isinstance(frame, pa.Table | pa.RecordBatch) else frame.columns
    return without_saved_index(names)


class FrameReader(TableReader):
    """Reads a pandas, Polars or Arrow table that is in memory."""

    def __init__(self, frame: Any, name: str = "The frame", first_row: int = 0) -> None:
        self._frame, self.name, self._first_row = frame, name, first_row
        self.columns = names_of(frame)

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        """Yield batches of these columns, which may come in any order."""
        frame, done, total = self._frame, 0, len(self._frame)
        if isinstance(frame, pa.RecordBatch):
            yield from self.split_arrow_batch(frame.select(columns), self._first_row, 1.0)
            return
        take = partial(_of_pandas if hasattr(frame, "iloc") else _of_arrow, frame, columns)
        for groups, rows, size in self.slices(take, total, len(columns)):
            read = partial(_batch, groups, self.name, self._first_row + done, rows)
            done += rows
            yield LazyBatch(read, done / total, size)


# Numbers that are in groups already, and the other columns with their places.
_Slice = tuple[list[Group], dict[int, Any]]


def _batch(some: _Slice, name: str, first_row: int, rows: int) -> Any:
    groups, others = some
    places = list(others)
    arrays = [x.combine_chunks() if isinstance(x, pa.ChunkedArray) else x for x in others.values()]
    for own, cells in grouped(arrays, places_by_type([each.type for each in arrays])):
        groups = [*groups, ([places[k] for k in own], cells)]
    return numbered(groups, name, first_row, rows)


def _of_arrow(frame: Any, columns: list[int], start: int, rows: int) -> tuple[_Slice, int]:
    some = frame.slice(start, rows)
    some = some.select(columns) if isinstance(some, pa.Table) else some[:, columns].to_arrow()
    return ([], dict(enumerate(some.columns))), sum(map(_bytes_of, some.columns))


def _of_pandas(frame: Any, columns: list[int], start: int, rows: int) -> tuple[_Slice, int]:
    some, groups, others = frame.iloc[start : start + rows].iloc[:, columns], [], {}
    kinds = [x if isinstance(x, np.dtype) and x.kind in "biuf" else object for x in some.dtypes]
    for places in places_by_type(kinds):
        if kinds[places[0]] is object:
            others = {place: _as_arrow(some.iloc[:, place]) for place in places}
        else:
            numbers = some.iloc[:, places].to_numpy().ravel("F")
            groups.append((places, pa.array(numbers, from_pandas=True)))
    size = 8 * rows * (len(columns) - len(others)) + sum(map(_bytes_of, others.values()))
    return (groups, others), size


def _as_arrow(series: Any) -> Any:
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    # An object column may mix numbers and words, as a text file's may. Periods and
    # intervals are of that kind too, and Arrow would take them for their storage.
    kind = getattr(series.dtype, "categories", series).dtype
    as_text = kind.kind in "Oc" and not kind.name.startswith(("str", "large_str"))
    return pa.array(series.astype("string") if as_text else series)


def _bytes_of(cells: Any) -> int:
    return sum(map(bytes_of, cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]))


class DaskFrameReader(FrameReader):
    """Reads a Dask frame by fetching a few rows at a time to this process."""

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        count = self._frame.npartitions
        for number, partition in enumerate(self._frame.to_delayed()):
            partition = partition.persist()
            rows, _ = partition.shape.compute()
            size = partition.memory_usage(deep=True).sum().compute()
            step = max(1, rows * _FETCHED_BYTES // max(1, int(size)))
            for start in range(0, rows, step):
                some = partition.iloc[start : start + step].compute()
                reader = FrameReader(some, partition_name(number), start)
                for lazy in reader.lazy_batches(columns, job):
                    yield lazy._replace(share_done=(number + start / rows) / count)


def partition_name(number: int) -> str:
    return f"The frame, partition {number}"

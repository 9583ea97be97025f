"""pandas, Polars, Arrow and Dask tables, a slice at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from snugfit.data.tables.part import BATCH_BYTES, Cells, Part, Piece, Slice, bytes_of, numbered
from snugfit.errors import InputError
from snugfit.memory.budget import Budget

_FETCHED_BYTES = 2 * BATCH_BYTES


class FramePart(Part):
    def __init__(self, frame: Any, name: str = "The frame", first_row: int = 0) -> None:
        if not hasattr(frame, "__len__"):
            raise InputError(
                "The frame is lazy. Collect it, or write it to Parquet and pass the path."
            )
        self._frame, self.name, self._first_row = frame, name, first_row
        names = (
            frame.column_names if isinstance(frame, pa.Table | pa.RecordBatch) else frame.columns
        )
        self.columns = [str(name).strip() for name in names]

    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        def take(start: int, rows: int) -> Slice:
            cells = [self._slice(column, start, rows) for column in columns]
            return cells, sum(map(bytes_of, cells))

        done, total = 0, len(self._frame)
        for size, cells in self.slices(take, total):
            ready = functools.partial(numbered, self.name, self._first_row + done, cells, size)
            done += size
            yield Piece(ready, done / total)

    def _slice(self, column: int, start: int, rows: int) -> Cells:
        if hasattr(self._frame, "iloc"):
            series = self._frame.iloc[start : start + rows, column]
            if hasattr(series, "sparse"):
                series = series.sparse.to_dense()
            # An object column may mix numbers and words, as a text file's may. Periods and
            # intervals are of that kind too, and Arrow would take them for their storage.
            kind = getattr(series.dtype, "categories", series).dtype
            as_text = kind.kind in "Oc" and not kind.name.startswith(("str", "large_str"))
            cells = pa.array(series.astype("string") if as_text else series)
        elif hasattr(self._frame, "to_series"):
            cells = self._frame.to_series(column).slice(start, rows).to_arrow()
        else:
            cells = self._frame.column(column).slice(start, rows)
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


class DaskFramePart(FramePart):
    """Brought to this process a few rows at a time."""

    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        count = self._frame.npartitions
        for number, partition in enumerate(self._frame.to_delayed()):
            partition = partition.persist()
            rows, _ = partition.shape.compute()
            size = partition.memory_usage(deep=True).sum().compute()
            step = max(1, rows * _FETCHED_BYTES // max(1, int(size)))
            for start in range(0, rows, step):
                some = partition.iloc[start : start + step].compute()
                for piece in FramePart(some, partition_name(number), start).pieces(columns, budget):
                    yield piece._replace(share_done=(number + start / rows) / count)


def partition_name(number: int) -> str:
    return f"The frame, partition {number}"

"""pandas, Polars and Arrow tables in memory, a slice at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from snugfit.data.tables.part import Cells, Part, Piece, batch_rows, numbered
from snugfit.errors import InputError
from snugfit.memory.budget import Budget

_FIRST_ROWS = 256


class FramePart(Part):
    name = "The frame"

    def __init__(self, frame: Any) -> None:
        if not hasattr(frame, "__len__"):
            raise InputError(
                "The frame is lazy. Collect it, or write it to Parquet and pass the path."
            )
        self._frame = frame
        names = (
            frame.column_names if isinstance(frame, pa.Table | pa.RecordBatch) else frame.columns
        )
        self.columns = [str(name).strip() for name in names]

    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        total, start, rows = len(self._frame), 0, _FIRST_ROWS
        while start < total:
            cells = [self._slice(column, start, rows) for column in columns]
            size = min(rows, total - start)
            yield Piece(
                functools.partial(numbered, self.name, start, cells, size), (start + size) / total
            )
            # Slices grow by steps, each sized by the last, since rows may get longer.
            start += size
            rows = min(
                4 * rows, batch_rows(len(columns), sum(each.nbytes for each in cells) / size)
            )

    def _slice(self, column: int, start: int, rows: int) -> Cells:
        if hasattr(self._frame, "iloc"):
            series = self._frame.iloc[start : start + rows, column]
            if hasattr(series, "sparse"):
                series = series.sparse.to_dense()
            # An object column may mix numbers and words, as a text file's may.
            mixed = (
                getattr(series.dtype, "categories", series).dtype == object
                or series.dtype.kind == "c"
            )
            cells = pa.array(series.astype("string") if mixed else series)
        elif hasattr(self._frame, "to_series"):
            cells = self._frame.to_series(column).slice(start, rows).to_arrow()
        else:
            cells = self._frame.column(column).slice(start, rows)
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells

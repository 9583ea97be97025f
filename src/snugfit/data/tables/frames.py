"""pandas, Polars and Arrow tables in memory, a slice at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from snugfit.data.tables.part import Cells, Part, Piece, batch_rows, numbered
from snugfit.errors import InputError
from snugfit.memory.budget import Budget

_PROBE_ROWS = 256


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
        total = len(self._frame)
        probe = sum(self._slice(column, 0, _PROBE_ROWS).nbytes for column in columns)
        rows = batch_rows(len(columns), probe / max(1, min(total, _PROBE_ROWS)))
        for start in range(0, total, rows):
            cells, size = (
                [self._slice(column, start, rows) for column in columns],
                min(rows, total - start),
            )
            yield Piece(
                functools.partial(numbered, self.name, start, cells, size), (start + size) / total
            )

    def _slice(self, column: int, start: int, rows: int) -> Cells:
        if hasattr(self._frame, "iloc"):
            series = self._frame.iloc[start : start + rows, column]
            # An object column may mix numbers and words, as a text file's may.
            cells = pa.array(series.astype("string") if series.dtype == object else series)
        elif hasattr(self._frame, "to_series"):
            cells = self._frame.to_series(column).slice(start, rows).to_arrow()
        else:
            cells = self._frame.column(column).slice(start, rows)
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells

"""Which inputs are read without a job: records of any number, and small frames and matrices."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from snugfit.data.encoding import drift
from snugfit.data.matrices import SparseRows
from snugfit.data.names import quoted
from snugfit.data.records.encoder import RecordEncoder, as_rows, renamed
from snugfit.data.records.fields import Record
from snugfit.data.trained import TrainingSchema
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.messages import warn

# Up to these sizes a job would take longer than the work, which needs less than a limit's margin.
MOST_NUMBERS, MOST_CELLS = 65_536, 4096
_ENTRIES_AT_ONCE = 16_384

Pieces = Iterator[SparseRows]


def as_records(X: Any) -> Sequence[Record] | None:
    if isinstance(X, Mapping) and not hasattr(X, "tocsr"):
        return [X]
    return X if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping) else None


class SmallReader:
    """Turns small inputs into a model's features without starting a job. Threads may share it."""

    def __init__(self, trained: TrainingSchema, column_names: list[str] | None) -> None:
        self._trained, self._names = trained, column_names

    @functools.cached_property
    def _encoder(self) -> RecordEncoder:
        assert self._trained.encoding is not None
        return RecordEncoder(self._trained.encoding, self._trained.expansion)

    def read(self, X: Any, weights: Array | None) -> Array | Pieces | None:
        """A dense matrix, or sparse rows in pieces. `weights` are for a table's `DriftCounts`.

        None leaves X to a job, which also says what is wrong with it.
        """
        records = None if type(X) is np.ndarray else as_records(X)
        if not (encoding := self._trained.encoding):
            return self._matrix(X) if records is None else self._plain_records(records)
        if records is not None:
            return self._encoded(records, weights)
        if encoding.takes_arrays and (matrix := _numbers(X, len(encoding.fields))) is not None:
            records = [dict(zip(encoding.columns, row, strict=True)) for row in matrix.tolist()]
        else:
            records = self._of_frame(X)
        try:
            is_small = records and len(records) * self._row_cells <= MOST_CELLS
            return iter(list(self._encoded(records or [], weights))) if is_small else None
        except InputError:
            return None

    @functools.cached_property
    def _row_cells(self) -> int:
        encoding, expansion = self._trained.encoding, self._trained.expansion
        added = expansion.row_entries if expansion else 0
        return added + (len(encoding.fields) if encoding else 0)

    def _encoded(self, records: Sequence[Record], weights: Array | None) -> Pieces:
        encoder, encoding, counts = self._encoder, self._trained.encoding, None
        if encoding and len(records) >= drift.LEAST_ROWS:
            counts = drift.DriftCounts(encoding, weights)
        step = 1 + _ENTRIES_AT_ONCE // self._row_cells
        for start in range(0, len(records), step):
            some = enumerate(records[start : start + step], start)
            rows = [encoder.stored(_checked(record, row), row) for row, record in some]
            if counts:
                counts.add(as_rows(rows))
            for entries in rows if encoder.expander else ():
                encoder.expander.expand(entries)  # type: ignore[union-attr]
            yield as_rows(rows)
        if encoding and counts:
            for warning in drift.warnings_of(counts.findings(encoding), encoding):
                warn(warning)

    def _of_frame(self, X: Any) -> list[Record] | None:
        if not _is_small_frame(X, MOST_CELLS):
            return None
        names = list(map(str, _names_of(X)))
        if len(set(names)) < len(names):
            return None
        if hasattr(X, "iloc"):
            rows = X.to_numpy(object).tolist()
        else:
            rows = X.rows() if hasattr(X, "rows") else [x.values() for x in X.to_pylist()]
        records: list[Record] = [dict(zip(names, row, strict=True)) for row in rows]
        try:
            records = [self._encoder.by_its_names(record, 0) for record in records]
        except InputError:
            return None
        # Arrow spells a fraction or a time otherwise than Python, and a category is its spelling.
        spelled = (record[name] for name in self._encoder.spelled for record in records)
        return records if all(map(_has_one_spelling, spelled)) else None

    def _matrix(self, X: Any) -> Array | Pieces | None:
        features = self._trained.features
        if _is_small_frame(X, MOST_NUMBERS):
            is_named_alike = self._names in (None, _names_of(X))
            return _numbers(np.asarray(X), features) if is_named_alike else None
        if type(X) is np.ndarray or getattr(X, "format", None) != "csr":
            return _numbers(X, features)
        if X.shape[1:] != (features,) or not 0 < X.shape[0] + X.data.size <= MOST_NUMBERS:
            return None
        rows = SparseRows(X.indptr, X.indices, X.data)
        is_valid = (
            rows.size > 0
            and rows.offsets[0] == 0
            and rows.offsets[-1] == rows.indices.size
            and (rows.offsets[1:] >= rows.offsets[:-1]).all()
            and 0 <= rows.indices.min(initial=0) <= rows.indices.max(initial=0) < features
        )
        return iter([rows]) if is_valid and _is_finite(rows.values) else None

    def _plain_records(self, records: Sequence[Record]) -> Array:
        if self._trained.first_index is not None:
            raise InputError(
                "The model was trained on LIBSVM, so its columns have no names. "
                "Pass a sparse matrix."
            )
        names = self._names or [f"x{k}" for k in range(self._trained.features)]
        matrix = np.empty((len(records), len(names)))
        for row, record in enumerate(records):
            if not all(map(_checked(record, row).__contains__, names)):
                record = renamed(record, names, row)
            for column, name in enumerate(names):
                try:
                    matrix[row, column] = number = float(record[name])
                except (TypeError, ValueError, OverflowError):
                    number = np.nan
                if number - number != 0:
                    raise InputError(
                        f"Row {row}: column {quoted(name)} holds {quoted(str(record[name]))}, and "
                        "a model that was trained on an array needs a finite number. Fill it in."
                    )
        return matrix


def _checked(record: Any, row: int) -> Record:
    if type(record) is not dict and not isinstance(record, Mapping):
        raise InputError(f"Row {row} is a {type(record).__name__}, among dicts. Make it one too.")
    return record


def _is_small_frame(X: Any, most: int) -> bool:
    library = type(X).__module__.partition(".")[0]
    if library not in ("pandas", "polars", "pyarrow") or not hasattr(type(X), "shape"):
        return False
    return len(X.shape) == 2 and 0 < X.shape[0] * X.shape[1] <= most


def _names_of(frame: Any) -> list[Any]:
    """Its type is asked, since pandas gives each column as an attribute."""
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def _has_one_spelling(value: Any) -> bool:
    if isinstance(value, float):
        return value != value or (value.is_integer() and abs(value) < 2**24)
    return value is None or isinstance(value, str | int) or type(value).__name__ == "NAType"


def _numbers(X: Any, columns: int) -> Array | None:
    if isinstance(X, list | tuple) and 0 < len(X) * columns <= MOST_NUMBERS:
        is_even = all(isinstance(row, list | tuple | np.ndarray) for row in X)
        try:
            X = np.asarray(X) if is_even else None
        except ValueError:
            return None
    is_small = type(X) is np.ndarray and X.shape[1:] == (columns,) and 0 < X.size <= MOST_NUMBERS
    return X if is_small and _is_finite(X) else None


def _is_finite(values: Array) -> bool:
    return values.dtype.kind in "biuf" and values.itemsize <= 8 and bool(np.isfinite(values).all())

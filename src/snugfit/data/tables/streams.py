"""Streams: sources that yield their rows in order, in batches, and are never held whole."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.dataset import is_frame, library_of
from snugfit.data.iterators import read_once
from snugfit.data.names import Header, quoted
from snugfit.data.tables.frames import FrameReader, names_of
from snugfit.data.tables.reader import BATCH_BYTES, LazyBatch, TableReader, without_saved_index
from snugfit.errors import InputError, MemoryLimitError
from snugfit.memory import pages
from snugfit.runtime.job import Job

NAME = "The stream"
_ASSUMED_CELL_BYTES = 16
_BATCHES_BUFFERED = 8  # by the library that makes the stream

# A source's columns, and what yields frames that have at least some of them, so many rows each.
_Opened = tuple[list[str], Callable[[list[int], int], Iterable[Any]]]


class StreamReader(TableReader):
    """Reads a stream, such as a DuckDB relation, a Polars LazyFrame or a generator of frames."""

    name = NAME

    def __init__(self, source: Any) -> None:
        try:
            source = source() if callable(source) else source
            opener = _of_any if is_frame(source) else _OPENERS.get(library_of(source), _of_any)
            names, self._frames = opener(source)
        except (InputError, MemoryLimitError):
            raise
        except Exception as error:  # each library has its own kinds
            raise InputError(f"{NAME} cannot be read: {error}") from error
        self.columns = without_saved_index(names)

    def reader_bytes(self, columns: list[int]) -> int:
        return _BATCHES_BUFFERED * BATCH_BYTES

    def lazy_batches(self, columns: list[int], job: Job) -> Iterator[LazyBatch]:
        wanted, done = [self.columns[column] for column in columns], 0
        rows = self.batch_rows(len(columns), _ASSUMED_CELL_BYTES * len(columns))
        places, order = columns, self.columns
        try:
            for frame in self._frames(columns, rows):
                reader = FrameReader(_checked(frame), NAME, done)
                if reader.columns != order:
                    places, order = self._places(reader.columns, wanted, done), reader.columns
                for lazy in reader.lazy_batches(places, job):
                    yield lazy._replace(share_done=0.0)
                done += len(frame)
                del frame, reader  # before the next is made
        except (InputError, MemoryLimitError):
            raise
        except Exception as error:
            raise InputError(f"{NAME} broke off after {done:,} rows: {error}") from error

    def _places(self, names: list[str], wanted: list[str], done: int) -> list[int]:
        header, known = Header(names, f"{NAME}, from row {done + 1},"), Header(self.columns, NAME)
        for name in filter(None, names):
            if known.find(name) is None:
                raise InputError(
                    f"{NAME} has the column {quoted(name)} from row {done + 1} on, and not before. "
                    "Give all its frames the same columns."
                )
        for name in wanted:
            if header.find(name) is None:
                raise header.absent(name, "which its first rows have")
        return [header.find(name) or 0 for name in wanted]


def _checked(frame: Any) -> Any:
    if not is_frame(frame) or not hasattr(frame, "__len__"):
        raise InputError(
            f"{NAME} yields {type(frame).__name__}. It must yield pandas, Polars or Arrow tables."
        )
    return frame


def _of_any(source: Any) -> _Opened:
    if hasattr(source, "fetch_record_batch") and not hasattr(source, "__arrow_c_stream__"):
        source = source.fetch_record_batch()  # a database's cursor
    if hasattr(source, "__arrow_c_stream__") and not is_frame(source):
        is_reader = isinstance(source, pa.RecordBatchReader)
        reader = source if is_reader else pa.RecordBatchReader.from_stream(source)
        return reader.schema.names, lambda *_: read_once(reader)
    frames = read_once(iter([source] if is_frame(source) else source))
    if not (first := list(itertools.islice(frames, 1))):
        raise InputError(f"{NAME} yields nothing. If it can be read only once, make it anew.")
    return names_of(_checked(first[0])), lambda *_: _after(first, frames)


def _after(first: list[Any], frames: Iterator[Any]) -> Iterator[Any]:
    yield first.pop()  # so that it is not held to the end
    yield from frames


def _of_duckdb(relation: Any) -> _Opened:
    """Open a relation in small batches. Its own stream has a million rows in each."""
    if not hasattr(relation, "project"):
        return _of_any(relation.to_arrow_reader(BATCH_BYTES // 2**10))

    def frames(columns: list[int], rows: int) -> Any:
        return relation.project(", ".join(f"#{k + 1}" for k in columns)).to_arrow_reader(rows)

    return relation.columns, frames


def _of_polars(lazy: Any) -> _Opened:
    if not hasattr(lazy, "collect_batches"):
        return _of_any(lazy)
    import polars

    def frames(columns: list[int], rows: int) -> Any:
        return lazy.select(polars.nth(columns)).collect_batches(chunk_size=rows)

    return lazy.collect_schema().names(), frames


def _of_pyarrow(dataset: Any) -> _Opened:
    if not hasattr(dataset, "scanner"):
        return _of_any(dataset.to_reader() if hasattr(dataset, "to_reader") else dataset)
    import pyarrow.dataset

    options = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}
    if isinstance(getattr(dataset, "format", None), pyarrow.dataset.ParquetFileFormat):
        options["fragment_scan_options"] = pyarrow.dataset.ParquetFragmentScanOptions(
            use_buffered_stream=True, pre_buffer=False
        )

    def frames(columns: list[int], rows: int) -> Any:
        names = [dataset.schema.names[column] for column in columns]
        return dataset.to_batches(columns=names, batch_size=rows, **options)

    return dataset.schema.names, frames


def _of_hugging_face(dataset: Any) -> _Opened:
    if isinstance(dataset, dict):
        raise InputError(f"The dataset has the splits {', '.join(dataset)}. Pass one of them.")
    features = getattr(dataset, "features", None) or {}
    classes = {name: pa.array(x.names) for name, x in features.items() if hasattr(x, "int2str")}
    if not hasattr(dataset, "cache_files"):  # an IterableDataset
        tables = dataset.with_format("arrow").iter(BATCH_BYTES // 2**10)
        return _of_any(_with_class_names(each, classes) for each in tables)
    shown, files = dataset.format, [each["filename"] for each in dataset.cache_files]
    if shown["type"] == "custom":
        raise InputError("The dataset has a transform, which snugfit would not apply. Use its map.")
    names = [
        x for x in dataset.column_names if shown["output_all_columns"] or x in shown["columns"]
    ]

    def frames(columns: list[int], rows: int) -> Iterator[Any]:
        some = dataset.select_columns([names[column] for column in columns])
        for table in some.with_format("arrow").iter(rows):
            yield _with_class_names(table, classes)
            pages.drop_files(files)

    return names, frames


def _with_class_names(table: Any, classes: dict[str, Any]) -> Any:
    """Name a ClassLabel's codes, which differ between datasets. Its -1 becomes a null."""
    for place, name in enumerate(table.column_names):
        if name in classes:
            codes = table.column(place).combine_chunks()
            codes = pc.if_else(pc.less(codes, 0), None, codes)
            named = pa.DictionaryArray.from_arrays(codes, classes[name])
            table = table.set_column(place, name, named)
    return table


_OPENERS: dict[str, Callable[[Any], _Opened]] = {
    "_duckdb": _of_duckdb,
    "duckdb": _of_duckdb,
    "polars": _of_polars,
    "pyarrow": _of_pyarrow,
    "datasets": _of_hugging_face,
}

"""The registry of file formats: which reader a file needs, and what importing that takes."""

import importlib.util
import math
import re
import sys
from contextlib import suppress
from typing import Literal, NamedTuple

from snugfit.data.dataset import Dataset, files_of, is_dask, is_frame
from snugfit.data.inputs import InputFile
from snugfit.errors import InputError
from snugfit.memory.limits import MB

STORE_MAGIC = b"\x89SNUGFIT"
TABLE_SUFFIXES = {".csv", ".tsv", ".psv", ".tab"}
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}  # by the suffix of a compressed file
HEAD_BYTES = 64  # the longest that a format's magic may be
# Measured growth of resident memory, rounded up.
_PYARROW_BYTES, _PANDAS_BYTES = 56 * MB, 48 * MB
_TYPICAL_READER_BYTES = 72 * MB
_TYPICAL_COMPRESSION = 4
_TYPICAL_CELL_BYTES = 6  # as text


class FileFormat(NamedTuple):
    """A kind of data file: how it is recognised, and the `TableReader` that reads it."""

    reader: str  # as "module:Class", so that PyArrow is imported only to read a table
    magic: bytes | tuple[bytes, ...] = ()  # what such a file starts with
    suffix: str | None = None  # in lower case, for a format that has no magic bytes
    # What the reader needs of a file behind a URL. A "local" one is downloaded first.
    access: Literal["local", "seekable", "sequential"] = "local"


STORE = FileFormat("", STORE_MAGIC)  # encoded already, and so no table
TEXT = FileFormat("snugfit.data.tables.delimited:DelimitedReader", access="sequential")
FORMATS = [
    STORE,
    FileFormat("snugfit.data.tables.parquet:ParquetReader", b"PAR1", access="seekable"),
    FileFormat("snugfit.data.tables.arrow_files:ArrowReader", (b"ARROW1", b"\xff\xff\xff\xff")),
]


def format_of(file: InputFile) -> FileFormat:
    """The first of `FORMATS` that the file matches. Any other is text: delimited, or LIBSVM."""
    head, suffixes = file.head(HEAD_BYTES), file.suffixes
    if TABLE_SUFFIXES & {*suffixes[-1:]} and not re.search(rb"[\0-\x08\x0e-\x1f]", head):
        return TEXT  # though its first column's name may start like a magic, as PAR1 does
    return next((x for x in FORMATS if head.startswith(x.magic) or x.suffix in suffixes), TEXT)


def is_store(files: list[InputFile]) -> bool:
    store = next((file for file in files if format_of(file) is STORE), None)
    if store and files[1:]:
        raise InputError(
            f"{store} is a store, which cannot be joined with other files. "
            "Convert all the original files into one store."
        )
    return store is not None


def is_table(data: Dataset) -> bool:
    """Whether `data` is a table. Text is LIBSVM, unless its name or the options say otherwise."""
    files = files_of(data)
    return not is_store(files) and (
        not files
        or data.target is not None
        or data.separator is not None
        or any(format_of(f) is not TEXT or TABLE_SUFFIXES & {*f.suffixes} for f in files)
    )


def codec_of(file: InputFile) -> str | None:
    return CODECS.get("".join(file.suffixes[-1:]))


def text_bytes(files: list[InputFile]) -> float:
    """About the size of these files as plain text. Infinite if only reading would tell."""

    def of(file: InputFile) -> int:
        is_plain = format_of(file) is TEXT and not codec_of(file)
        return file.size * (1 if is_plain else _TYPICAL_COMPRESSION)

    return sum(map(of, files)) if files and all(file.is_local for file in files) else math.inf


def table_bytes(data: Dataset) -> float:
    """As `text_bytes`, for files or a frame."""
    if is_frame(data.source) and not is_dask(data.source):
        return float(_TYPICAL_CELL_BYTES * math.prod(data.source.shape))
    return text_bytes(files_of(data))


def arrow_import_bytes() -> int:
    """The memory that importing PyArrow will take. It imports pandas too, if that is installed."""
    size = _PYARROW_BYTES * ("pyarrow.compute" not in sys.modules)
    with suppress(ModuleNotFoundError):  # as the command arranges
        if "pandas" not in sys.modules and importlib.util.find_spec("pandas"):
            size += _PANDAS_BYTES
    return size


def reader_bytes(data: object) -> int:
    """Roughly what reading `data` takes beyond plain LIBSVM, for the advice in an early refusal."""
    if not isinstance(data, Dataset):
        return 0
    if is_table(data):
        return arrow_import_bytes() + _TYPICAL_READER_BYTES
    return _PYARROW_BYTES * any(CODECS.keys() & {*f.suffixes} for f in files_of(data))

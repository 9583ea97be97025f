"""Which reader a `Dataset` needs, and the memory that importing that reader takes."""

import importlib.util
import sys
from contextlib import suppress
from enum import Enum, auto

from snugfit.data.dataset import Dataset, files_of
from snugfit.data.inputs import InputFile
from snugfit.errors import InputError
from snugfit.memory.limits import MB

STORE_MAGIC = b"\x89SNUGFIT"
TABLE_SUFFIXES = {".csv", ".tsv", ".psv", ".tab"}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".zst"}
# Measured growth of resident memory, rounded up.
_PYARROW_BYTES, _PANDAS_BYTES = 56 * MB, 48 * MB
_TYPICAL_READER_BYTES = 72 * MB


class Format(Enum):
    STORE = auto()
    PARQUET = auto()
    ARROW = auto()
    TEXT = auto()


_MAGICS = {
    STORE_MAGIC: Format.STORE,
    b"PAR1": Format.PARQUET,
    b"ARROW1": Format.ARROW,
    b"\xff\xff\xff\xff": Format.ARROW,  # the stream format
}


def format_of(file: InputFile) -> Format:
    head = file.head(8)
    return next((found for magic, found in _MAGICS.items() if head.startswith(magic)), Format.TEXT)


def is_store(files: list[InputFile]) -> bool:
    store = next((file for file in files if format_of(file) is Format.STORE), None)
    if store and files[1:]:
        raise InputError(
            f"{store} is a store, which cannot be joined with other files. "
            "Convert all the original files into one store."
        )
    return store is not None


def is_table(data: Dataset) -> bool:
    """Text is LIBSVM, unless its name or the need for a target says otherwise."""
    files = files_of(data)
    return not is_store(files) and (
        not files
        or data.target is not None
        or data.separator is not None
        or any(format_of(f) is not Format.TEXT or TABLE_SUFFIXES & {*f.suffixes} for f in files)
    )


def arrow_import_bytes() -> int:
    """PyArrow imports pandas too, as soon as it converts a value, wherever that is installed."""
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
    return _PYARROW_BYTES * any(_COMPRESSED_SUFFIXES & {*f.suffixes} for f in files_of(data))

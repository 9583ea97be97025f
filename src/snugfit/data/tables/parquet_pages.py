"""The sizes of a Parquet column's pages, which tell how long its rows are before they are read.

PyArrow does not show page headers. They are Thrift structures, in its compact protocol.
"""

from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.memory.arrays import Array

_BOOLEANS, _INTEGERS, _BINARY, _STRUCTURE = (1, 2), (4, 5, 6), 8, 12
# The numbers of the fields, and of the encodings, in parquet.thrift.
_UNPACKED, _PACKED, _DATA, _DICTIONARY, _DATA_V2, _VALUES = 2, 3, 5, 7, 8, 1
_ENCODING = {_DATA: 2, _DATA_V2: 4}
_CODED = (2, 8)
_CODECS = {"UNCOMPRESSED": "", "LZ4": "lz4_raw"} | {
    x: x for x in ("SNAPPY", "GZIP", "ZSTD", "BROTLI")
}
_LARGEST_UNPACKED = 2 * 2**20  # here, where no room is reserved


class Pages(NamedTuple):
    """The page sizes of one column of strings in one row group."""

    rows: Array  # of each page
    sizes: Array  # of each page, unpacked
    is_coded: Array  # whether each page holds codes into the dictionary
    entries: int  # of the dictionary
    dictionary_bytes: int
    longest_entry: int

    @property
    def largest(self) -> int:
        return int(self.sizes.max(initial=self.dictionary_bytes))


def extent(chunk: Any) -> range:
    """Where a column chunk lies in its file."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def pages_of(file: BinaryIO, chunk: Any) -> Pages:
    pages, entries, dictionary_bytes, longest = [], 0, 0, 0
    at, end = (where := extent(chunk)).start, where.stop
    try:
        while at < end:
            file.seek(at)
            header = _structure(file)
            at, size = file.tell() + header[_PACKED], header[_UNPACKED]
            if _DICTIONARY in header:
                entries, dictionary_bytes = header[_DICTIONARY][_VALUES], size
                longest = _longest_entry(file, header, chunk.compression)
            for kind in header.keys() & _ENCODING:
                pages.append((header[kind][_VALUES], size, header[kind][_ENCODING[kind]] in _CODED))
        rows, sizes, is_coded = np.array(pages, np.int64).reshape(-1, 3).T
    except (IndexError, KeyError, TypeError, OverflowError, RecursionError):
        raise OSError(f"A page header of {chunk.path_in_schema} is damaged.") from None
    return Pages(rows, sizes, is_coded > 0, entries, dictionary_bytes, longest)


def _longest_entry(file: BinaryIO, header: dict[int, Any], codec: str) -> int:
    """A bound on the length of a dictionary page's entries.

    Each entry follows its length, which has a zero byte. Text has none.
    """
    size = header[_UNPACKED]
    bound = size - 4 * header[_DICTIONARY][_VALUES]
    if codec not in _CODECS or max(size, header[_PACKED]) > _LARGEST_UNPACKED:
        return bound
    page = file.read(header[_PACKED])
    try:
        page = pa.decompress(page, size, _CODECS[codec]) if _CODECS[codec] else page
    except OSError:  # Hadoop frames LZ4 in its own way
        return bound
    zeros = np.flatnonzero(np.frombuffer(page, np.uint8) == 0)
    return int(np.diff(zeros, append=size).max(initial=0))


def _structure(file: BinaryIO) -> dict[int, Any]:
    """Read a Thrift structure: its integers and inner structures, by their fields' numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := file.read(1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _varint(file) // 2
        if kind in _INTEGERS:
            fields[number] = _varint(file) // 2  # zigzag, and none that is used is negative
        elif kind == _STRUCTURE:
            fields[number] = _structure(file)
        elif kind == _BINARY:
            file.seek(_varint(file) % 2**32, 1)
        elif kind not in _BOOLEANS:
            raise KeyError(kind)
    return fields


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value

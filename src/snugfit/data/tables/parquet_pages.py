"""The sizes of a Parquet column's pages, which tell how long its rows are before they are read.

PyArrow does not show page headers. They are Thrift structures, in its compact protocol.
"""

from typing import Any, BinaryIO, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

_BOOLEANS, _INTEGERS, _BINARY, _STRUCTURE = (1, 2), (4, 5, 6), 8, 12
# The numbers of the fields, and of the encodings, in parquet.thrift.
_UNPACKED, _PACKED, _DATA, _DICTIONARY, _DATA_V2, _VALUES = 2, 3, 5, 7, 8, 1
_ENCODING = {_DATA: 2, _DATA_V2: 4}
_CODED = (2, 8)


class Pages(NamedTuple):
    """Of one column of strings in one row group."""

    rows: Array  # 0, and then the rows up to the end of each page
    sizes: Array  # the bytes that those rows take once they are decoded
    largest: int  # page, unpacked
    entries: int  # of its dictionary, if all its values are codes into that. Otherwise 0
    entry_bytes: float


def extent(chunk: Any) -> range:
    """Where a column chunk lies in its file."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def pages_of(file: BinaryIO, chunk: Any) -> Pages:
    rows, sizes, largest, entries, entry_bytes = [0], [0.0], 0, 0, 0.0
    at, end = (where := extent(chunk)).start, where.stop
    try:
        while at < end:
            file.seek(at)
            header = _structure(file)
            at, size = file.tell() + abs(header[_PACKED]), header[_UNPACKED]
            largest = max(largest, size)
            if _DICTIONARY in header:
                entries = header[_DICTIONARY][_VALUES]
                entry_bytes = size / max(1, entries)
            for kind in header.keys() & _ENCODING:
                rows.append(header[kind][_VALUES])
                is_coded = header[kind][_ENCODING[kind]] in _CODED
                sizes.append(rows[-1] * entry_bytes if is_coded else size)
                entries *= is_coded
    except (IndexError, KeyError, TypeError, RecursionError):
        raise OSError(f"A page header of {chunk.path_in_schema} is damaged.") from None
    return Pages(np.cumsum(rows), np.cumsum(sizes), largest, entries, entry_bytes)


def _structure(file: BinaryIO) -> dict[int, Any]:
    """Its integers and structures, by their fields' numbers."""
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

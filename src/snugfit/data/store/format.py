"""The bytes of a store: header, blocks, index, description, trailer."""

import struct
from typing import Any

import numpy as np

from snugfit.data.rows import Rows
from snugfit.data.source import Block, Runs
from snugfit.memory.arrays import Array

VERSION = 4
HEADER = struct.Struct("<8sQ")  # magic, version
TRAILER = struct.Struct("<QQQ")  # where the index starts, blocks, checksum from there to here

# A block's arrays, in order. Its record gives the type of each, as a place in TYPES.
SECTIONS = ("offsets", "indices", "values", "labels", "weights", "split_keys")
TYPES = (None, *map(np.dtype, ("<u1", "<i1", "<u2", "<u4", "<f4", "<f8", "<u8", "<f2")))
ALIGNMENT = 8


def record_type(version: int) -> np.dtype[Any]:
    """The type of one block's record in the index."""
    sizes = [("start", "<u8"), ("checksum", "<u8"), ("entries", "<u8"), ("rows", "<u4")]
    return np.dtype([*sizes, ("types", "u1", len(SECTIONS) - (version < 3))])


RECORD = record_type(VERSION)


def upgraded(index: Array) -> Array:
    """An index of any version, as one of `RECORD`s."""
    if index.dtype == RECORD:
        return index
    padded = np.pad(index.view(np.uint8).reshape(index.size, -1), ((0, 0), (0, 1)))
    return padded.view(RECORD).ravel()


def _narrowest(array: Array, candidates: tuple[str, ...]) -> Array:
    """`array` in the first type that loses nothing, or else in the last."""
    with np.errstate(invalid="ignore", over="ignore"):
        for candidate in candidates[:-1]:
            narrow = array.astype(candidate)
            if np.array_equal(narrow, array):
                return narrow
    return np.ascontiguousarray(array, candidates[-1])


def _unsigned(array: Array) -> Array:
    return np.ascontiguousarray(array, np.min_scalar_type(max(2**8, int(array.max(initial=0)))))


def encode(block: Block) -> tuple[bytes, list[int]]:
    """The block's bytes, in the narrowest types that hold it exactly, and those types."""
    offsets, indices, values = block.rows
    if indices is not None and values is not None and (values == 1).all():
        values = None
    _, labels, weights, keys = block
    is_half = values is not None and values.dtype == np.float16
    value_types = ("<u1", "<f2") if is_half else ("<u1", "<f4", "<f8")
    sections = (
        None if indices is None else _unsigned(offsets),
        None if indices is None else _unsigned(indices),
        None if values is None else _narrowest(values, value_types),
        None if labels is None else _narrowest(labels, ("<i1", "<u2", "<f4", "<f8")),
        None if weights is None else _narrowest(weights, ("<u1", "<f4", "<f8")),
        None if keys is None else _narrowest(keys, ("<u4", "<f8")),
    )
    parts: list[Any] = []
    for section in sections:
        if section is not None:
            parts += [section.data, bytes(-section.nbytes % ALIGNMENT)]
    return b"".join(parts), [0 if s is None else 1 + TYPES[1:].index(s.dtype) for s in sections]


def estimated_bytes(rows: int, entries: int, features: int, value_bytes: int) -> int:
    """About what `encode` makes of a table's rows, if each value takes `value_bytes`."""
    offset_bytes, label_bytes, index_bytes = 2, 1, 2 if features <= 2**16 else 4
    return (offset_bytes + label_bytes) * rows + (index_bytes + value_bytes) * entries


def decode(payload: Any, rows: int, entries: int, types: list[int]) -> Block:
    """The block that `encode` wrote, as views into `payload`."""
    sections: list[Array | None] = []
    at = 0
    for count, code in zip((rows + 1, entries, entries, rows, rows, rows), types, strict=True):
        section = np.frombuffer(payload, TYPES[code], count, at) if code else None
        sections.append(section)
        if section is not None:
            at += section.nbytes + -section.nbytes % ALIGNMENT
    offsets, indices, values, *others = sections
    if offsets is None:
        offsets = np.arange(rows + 1) * (entries // rows)
    return Block(Rows(offsets, indices, values), *others)


def sections(payload: Array, places: Array, records: Array) -> Runs:
    """Locate the arrays of valid blocks of the same types, which start at `places` in `payload`."""
    rows, entries = records["rows"].astype(np.int64), records["entries"].astype(np.int64)
    kinds = [TYPES[code] for code in records["types"][0].tolist()]
    widths = np.array([[0 if kind is None else kind.itemsize] for kind in kinds])
    sizes = -(-widths * [rows + 1, entries, entries, rows, rows, rows] // ALIGNMENT) * ALIGNMENT
    arrays = tuple(None if kind is None else payload.view(kind) for kind in kinds)
    return Runs(arrays, (places + sizes.cumsum(axis=0) - sizes) // np.maximum(widths, 1))

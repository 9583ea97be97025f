"""Cells of any type as clean text, and as the keys of categories and words."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding.keys import MISSING, Tokens, hash_texts, hash_words
from snugfit.data.encoding.schema import CellRules
from snugfit.data.tables.part import Cells
from snugfit.memory.arrays import Array

DEFAULT_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"]


def buffers(texts: Any) -> tuple[Array, Array]:
    """The offsets and the bytes of a string array."""
    _, offsets, data = texts.buffers()
    views = (
        np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset),
        np.frombuffer(data or b"", np.uint8),
    )
    for view in views:
        view.flags.writeable = False  # always, so that each kernel has one signature
    return views


def _bytes_of(texts: Any) -> Array:
    offsets, data = buffers(texts)
    return data[offsets[0] : offsets[-1]]


def holds(texts: Any, character: str) -> bool:
    return bool((_bytes_of(texts) == ord(character)).any())


def as_strings(cells: Cells) -> Any:
    if pa.types.is_dictionary(cells.type) and pa.types.is_string_view(cells.type.value_type):
        return cells.dictionary.cast(pa.string()).take(cells.indices)  # Arrow has no such cast
    return cells if cells.type == pa.string() else cells.cast(pa.string())


def trimmed(cells: Cells) -> Any:
    """Strings without padding or nulls, in one Unicode form."""
    texts = as_strings(cells)
    texts = texts.fill_null("") if texts.null_count else texts
    if buffers(texts)[0][0]:  # a slice, on which Arrow's ascii_lower can return broken offsets
        texts = pa.concat_arrays([texts])
    data = _bytes_of(texts)
    if data.max(initial=0) >= 128:
        return pc.utf8_trim_whitespace(pc.utf8_normalize(texts, "NFKC"))
    return pc.ascii_trim_whitespace(texts) if data.min(initial=255) <= ord(" ") else texts


def _lowered(texts: Any) -> Any:
    is_ascii = _bytes_of(texts).max(initial=0) < 128
    return pc.ascii_lower(texts) if is_ascii else pc.utf8_lower(texts)


def _keys(texts: Any, missing: Array, longest_missing: int) -> Array:
    keys = np.empty(len(texts), np.uint64)
    hash_texts(*buffers(texts), missing, longest_missing, keys)
    return keys


@functools.lru_cache(maxsize=8)
def _markers(missing: tuple[str, ...]) -> tuple[Array, int]:
    texts = _without_point_zero(_lowered(trimmed(pa.array(missing, pa.string()))))
    return _keys(texts, np.empty(0, np.uint64), -1), max(len(each.encode()) for each in missing)


def _without_point_zero(texts: Any) -> Any:
    """A column of whole numbers with holes is often saved as 3.0, and elsewhere as 3."""
    if holds(texts, ".") and pc.any(pc.ends_with(texts, "0")).as_py():
        return pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0+$", r"\1")
    return texts


def _folded_keys(texts: Any, rules: CellRules) -> Array:
    return _keys(_without_point_zero(_lowered(texts)), *_markers(tuple(rules.missing)))


def with_nulls(cells: Cells, rules: CellRules) -> Any:
    """Trimmed strings, with null for each spelling of a missing value."""
    texts = trimmed(cells)
    holes = _keys(_lowered(texts), *_markers(tuple(rules.missing))) == MISSING
    return pc.if_else(holes, None, texts) if holes.any() else texts


def categories(cells: Cells, rules: CellRules) -> Tokens:
    if pa.types.is_floating(cells.type):
        cells = _whole_as_integers(cells)
    texts = trimmed(cells)
    keys = _folded_keys(texts, rules)
    if rules.keep_case:
        exact = _keys(_without_point_zero(texts), np.empty(0, np.uint64), -1)
        keys = np.where(keys == MISSING, keys, exact)
    return Tokens(keys, lambda row: texts[row].as_py())


def _whole_as_integers(floats: Cells) -> Cells:
    """As text, Arrow would write the id 12345678901 as 1.2345678901e+10."""
    numbers = floats.cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = (np.abs(numbers) < 2**63) & (numbers == np.rint(numbers))
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64))
    return pc.if_else(whole, integers.cast(pa.string()), floats.cast(pa.string()))


def words(cells: Cells, rules: CellRules) -> Tokens:
    """Words in lower case. A row without text gets the one key MISSING."""
    texts = _lowered(with_nulls(cells, rules).fill_null(""))
    if _bytes_of(texts).max(initial=0) >= 128:  # the kernel takes all such bytes for letters
        texts = pc.replace_substring_regex(texts, r"[\pP\pZ]", " ")
    offsets, data = buffers(texts)
    most = (int(offsets[-1] - offsets[0]) + len(texts)) // 2 + len(texts)
    keys, rows, spans = (
        np.empty(most, np.uint64),
        np.empty(most, np.int32),
        np.empty((most, 2), np.int32),
    )
    count = hash_words(offsets, data, keys, rows, spans)
    holes = np.flatnonzero(np.diff(offsets) == 0)
    end = count + holes.size
    keys[count:end], rows[count:end] = MISSING, holes
    return Tokens(keys[:end], lambda k: data[slice(*spans[k])].tobytes().decode(), rows[:end])

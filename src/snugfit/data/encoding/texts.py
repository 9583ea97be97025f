"""Cells of any type as clean text, and as the keys of categories and words."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding.hashing import NOT_ASCII, hash_texts, hash_words
from snugfit.data.encoding.keys import MISSING, is_missing
from snugfit.data.encoding.schema import CellRules
from snugfit.data.tables.cells import Cells, Texts, as_strings, as_texts, bytes_in
from snugfit.memory.arrays import Array

_AS_IT_IS = np.arange(256, dtype=np.uint64)
_ASCII = np.where(_AS_IT_IS < 128, _AS_IT_IS, np.uint64(256))
_LOWER_ASCII = np.append(np.frombuffer(bytes(range(128)).lower(), np.uint8), _ASCII[128:])
_NO_MARKERS = np.empty((2, 0), np.uint64), 0


def _is_ascii(strings: Any) -> bool:
    return bool(bytes_in(as_texts(strings)).max(initial=0) < 128)


def trimmed(cells: Cells, *, as_written: bool = False) -> Any:
    """Strings without padding or nulls, in one Unicode form unless they stay `as_written`."""
    texts = as_strings(cells)
    texts = texts.fill_null("") if texts.null_count else texts
    if not _is_ascii(texts):
        return pc.utf8_trim_whitespace(texts if as_written else pc.utf8_normalize(texts, "NFKC"))
    is_padded = bytes_in(as_texts(texts)).min(initial=255) <= ord(" ")
    return pc.ascii_trim_whitespace(texts) if is_padded else texts


def _keys(texts: Texts, markers: tuple[Array, int], *, lower: bool = True) -> Array:
    keys = np.empty(len(texts), np.uint64)
    if hash_texts(texts.arrays, _LOWER_ASCII if lower else _ASCII, *markers, keys):
        others = np.flatnonzero(keys == NOT_ASCII)
        coded = as_strings(texts.take(others)).dictionary_encode()
        normal = trimmed(coded.dictionary)
        normal = as_texts(pc.utf8_lower(normal) if lower else normal)
        hash_texts(normal.arrays, _AS_IT_IS, *markers, entries := np.empty(len(normal), np.uint64))
        keys[others] = entries[coded.indices.to_numpy()]
    return keys


@functools.lru_cache(maxsize=8)
def _markers(missing: tuple[str, ...], literal: frozenset[str]) -> tuple[Array, int]:
    keys = keys_of(list(missing))
    kept = np.array([each in literal for each in missing], bool)
    longest = max(len(each.encode()) for each in trimmed(pa.array(missing)).to_pylist())
    return np.array([keys, kept * (keys - np.uint64(1))]), longest


def keys_of(words: list[str], *, keep_case: bool = False) -> Array:
    return _keys(as_texts(pa.array(words, pa.string())), _NO_MARKERS, lower=not keep_case)


def exact_keys(texts: Texts) -> Array:
    """The keys of texts that are normalised already."""
    hash_texts(texts.arrays, _AS_IT_IS, *_NO_MARKERS, keys := np.empty(len(texts), np.uint64))
    return keys


def categories(cells: Cells, rules: CellRules, literal: frozenset[str] = frozenset()) -> Array:
    """The cells' keys. Of the words for a missing value, `literal` ones keep a key of their own."""
    if pa.types.is_dictionary(cells.type) and len(cells.dictionary) <= len(cells):
        entries = _of_texts(as_texts(cells.dictionary), rules, literal)
        codes = cells.indices.fill_null(entries.size) if cells.null_count else cells.indices
        return np.append(entries, np.uint64(MISSING)).take(codes.to_numpy())
    return _of_texts(as_texts(as_levels(cells)), rules, literal)


def _of_texts(texts: Texts, rules: CellRules, literal: frozenset[str]) -> Array:
    keys = _keys(texts, _markers(tuple(rules.missing), literal))
    if rules.keep_case:
        return np.where(is_missing(keys), keys, _keys(texts, _NO_MARKERS, lower=False))
    return keys


def as_levels(cells: Cells) -> Cells:
    """Floats as text, with whole ones as integers. Arrow would write an id as 1.2345678901e+10."""
    if not pa.types.is_floating(cells.type):
        return cells
    numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = (np.abs(numbers) < 2**63) & (numbers == np.rint(numbers))
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64))
    others = pc.if_else(np.isnan(numbers), None, cells.cast(pa.string()))
    return pc.if_else(whole, integers.cast(pa.string()), others)


def present(cells: Cells, rules: CellRules) -> tuple[Array, Any]:
    """The places of the cells that are not missing, and those as trimmed strings."""
    texts = as_texts(cells)
    places = np.flatnonzero(_keys(texts, _markers(tuple(rules.missing), frozenset())))
    return places, trimmed(texts if places.size == len(texts) else texts.take(places))


def words(cells: Cells, rules: CellRules) -> tuple[Array, Array, Texts]:
    """The key, the cell and the text of each word, in lower case. A null has the key MISSING."""
    places, strings = present(cells, rules)
    if _is_ascii(strings):
        strings = pc.ascii_lower(strings)
    else:  # the kernel takes all such bytes for letters
        strings = pc.replace_substring_regex(pc.utf8_lower(strings), r"[\pP\pZ]", " ")
    found, (starts, ends) = as_texts(strings), np.zeros((2, len(cells)), np.uint32)
    starts[places], ends[places] = found.starts, found.ends
    texts = Texts(found.data, starts, ends).arrays
    count = hash_words(texts, np.empty(0, np.uint64), np.empty((3, 0), np.uint32))
    hash_words(texts, keys := np.empty(count, np.uint64), spans := np.empty((3, count), np.uint32))
    return keys, spans[0], Texts(found.data, spans[1], spans[2])

"""Strings grouped by pattern, so that those which differ only in digits are matched once."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.data.tables.cells import as_texts, bytes_in, strings_of
from snugfit.memory.arrays import Array

_ZERO, _ONE, _A = map(np.uint8, b"01a")


class DigitPatterns(NamedTuple):
    """Some strings as their distinct patterns, each string's pattern, and their digits."""

    patterns: list[str]  # in the order of their first cells
    codes: Array  # each cell's pattern
    digits: Array  # of all the cells, as bytes


def digit_patterns(strings: Any) -> DigitPatterns:
    """Group strings by pattern, which has 1 for each digit: $2,048.50 gives $1,011.11.

    It keeps a leading zero, which marks a code, and what may be part of a unit, as in mg/24h.
    """
    texts = as_texts(strings)
    data, offsets = bytes_in(texts), np.append(texts.starts, texts.ends[-1:])
    if not data.size:
        return DigitPatterns([""][: len(texts)], np.zeros(len(texts), np.int32), data)
    offsets -= offsets[0]
    before = np.append(_ZERO, data)
    before[offsets] = 0
    before, is_digit = before[:-1], data - _ZERO < 10
    follows_letter = ((before | 32) - _A < 26) | (before >= 128)
    is_kept = ((data == _ZERO) & (before - _ZERO >= 10)) | (follows_letter & (before < 128))
    slashes = np.flatnonzero((follows_letter | (before == ord("_"))) & (data == ord("/")))
    is_kept[np.minimum(slashes[:, np.newaxis] + (1, 2, 3), data.size - 1)] = True
    coded = strings_of(offsets, data - (is_digit & ~is_kept) * (data - _ONE)).dictionary_encode()
    return DigitPatterns(coded.dictionary.to_pylist(), coded.indices.to_numpy(), data[is_digit])

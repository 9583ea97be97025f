"""Categories and words as 64-bit keys. Models hold such keys, so the hashes must never change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import shared_formula

# A text's key is odd. An even one is a missing value: 0, or the key of a word for that, less 1.
MISSING = 0
OF_CHARACTERS = np.uint64(2)  # this bit tells a run of those from words, in a text that has both

FNV_START, FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE, _HALF = np.uint64(1), np.uint64(32)


class Tokens(NamedTuple):
    """The 64-bit keys of the categories or words of some fields, one field's after another's."""

    keys: Array
    fields: Array  # their numbers
    bounds: Array  # where each field's keys start, and then where the last end
    rows: Array | None = None  # of each key. None: each field has one key a row

    @staticmethod
    def of_matrix(keys: Array, fields: Array) -> "Tokens":
        return Tokens(keys.ravel(), fields, np.arange(fields.size + 1) * keys.shape[1])


Names = Callable[[Array], Any]  # the texts behind some keys, by their places, as Arrow strings


def is_missing(keys: Array) -> Array:
    return keys & _ONE == 0


@shared_formula
def scrambled(numbers: Any) -> Any:
    """Hash unsigned 64-bit numbers into keys: every bit well mixed, and never MISSING."""
    mixed = (numbers ^ (numbers >> _HALF)) * GOLDEN
    mixed = (mixed ^ (mixed >> _HALF)) * GOLDEN
    return (mixed ^ (mixed >> _HALF)) | _ONE


def combined(keys: list[Array]) -> Array:
    """One key for each row's combination."""
    result = np.zeros(keys[0].size, np.uint64)
    for each in keys:
        result = scrambled(result * FNV_PRIME + each)
    return result


def places_among(known: list[int], keys: Array) -> Array:
    """Each key's place in a short list, or -1."""
    listed = np.array([*known, MISSING], np.uint64)
    order = listed.argsort()
    places = order.take(listed.searchsorted(keys, sorter=order), mode="clip")
    return np.where((listed[places] == keys) & (places < len(known)), places, -1)

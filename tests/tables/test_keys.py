"""Saved models hold the keys of their levels, so each text must keep its key."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from snugfit.data.encoding import texts
from snugfit.data.encoding.schema import CellRules

MASK = 2**64 - 1
ALPHABETS = ["0123456789abcdef", "@AZ[`az{!/~\x7f", "-0003.. \t", "aB \x01é"]


def by_hand(text, keep_case):
    """FNV-1a, and then a mixer."""
    text = unicodedata.normalize("NFKC", text).strip(" \t")
    if text.lower() in ("", "a"):
        return 0
    text = re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text if keep_case else text.lower())
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 & MASK
    for _ in range(2):
        state = (state ^ state >> 32) * 0x9E3779B97F4A7C15 & MASK
    return state ^ state >> 32 | 1


@pytest.mark.parametrize("keep_case", [False, True])
@pytest.mark.parametrize("count, longest", [(1, 3), (2, 8), (700, 4), (700, 17), (700, 60)])
def test_a_text_has_the_same_key_whatever_lies_beside_it(count, longest, keep_case):
    rng = np.random.default_rng(count + longest)
    cells = [
        "".join(rng.choice(list(rng.choice(ALPHABETS)), rng.integers(longest + 1)))
        for _ in range(count)
    ]
    keys = texts.categories(pa.array(cells), CellRules(["", "a"], keep_case))
    assert keys.tolist() == [by_hand(cell, keep_case) for cell in cells]

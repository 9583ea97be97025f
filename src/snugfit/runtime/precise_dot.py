"""Dot products with more precision than float64 has, on any system."""

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.memory.system import IS_FORCED

# On Windows and on Apple silicon, C's long double is only a float64.
_HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > 52 and not IS_FORCED
_ENTRIES_AT_ONCE = 2**14


def precise_dot(vector: Array, matrix: Array) -> tuple[Array, Array]:
    """`vector @ matrix` rounded to float64, and what that rounding has lost."""
    if not _HAS_LONG_DOUBLE:
        return compensated_dot(vector, matrix)
    total = np.einsum("i,ij", vector, matrix, dtype=np.longdouble)
    return (rounded := total.astype(float)), (total - rounded).astype(float)


def compensated_dot(vector: Array, matrix: Array) -> tuple[Array, Array]:
    """As `precise_dot`, in float64 alone.

    Each product is split into a multiple of one coarse unit, and the rest. The multiples add up
    without any rounding, and the rests are so small that theirs does not matter.
    """
    step = max(1, _ENTRIES_AT_ONCE // max(1, matrix.shape[1]))
    parts = [slice(at, at + step) for at in range(0, vector.size, step)]
    parts = [part for part in parts if vector[part].any()]
    bound, coarse, rest = np.zeros((3, matrix.shape[1]))
    for part in parts:
        bound += np.abs(vector[part]) @ np.abs(matrix[part])
    offset = np.ldexp(4.0, np.frexp(bound)[1])
    for part in parts:
        products, errors = _exact_products(vector[part, None], matrix[part])
        multiples = (products + offset) - offset
        coarse += multiples.sum(0)
        rest += ((products - multiples) + errors).sum(0)
    rounded = coarse + rest
    taken = rounded - coarse
    return rounded, (coarse - (rounded - taken)) + (rest - taken)


def _exact_products(a: Array, b: Array) -> tuple[Array, Array]:
    """`a * b` and its rounding error, by Dekker's method."""
    (a_high, a_low), (b_high, b_low), products = _halves(a), _halves(b), a * b
    return products, a_high * b_high - products + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(values: Array) -> tuple[Array, Array]:
    """Two numbers of at most 26 bits each, whose sum is the value."""
    scaled = values * (2.0**27 + 1)
    return (high := scaled - (scaled - values)), values - high

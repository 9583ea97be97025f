"""Functions that are NumPy's on arrays, and that a kernel can vectorise on single numbers.

A kernel that calls the C library's exp or log takes one number at a time, at seven times the cost.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from snugfit.runtime.formulas import in_kernels, shared_formula

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 32 bits
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ARTANH_SERIES = tuple(1 / k for k in range(21, 1, -2))
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))


def _standing_for(function: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    return lambda compiled: in_kernels(lambda *arguments: function(*arguments), lambda *_: compiled)


@_standing_for(np.where)
def where(condition: Any, chosen: Any, other: Any) -> Any:
    return chosen if condition else other


@_standing_for(np.exp)
def exp(x: Any) -> Any:
    held = -750.0 if x < -750 else 750.0 if x > 750 else x
    power = np.floor(held / math.log(2) + 0.5)
    rest, half = held - power * _LN2_HIGH - power * _LN2_LOW, np.int64(power) >> 1
    # In two factors, so that underflow and overflow come by themselves.
    return _polynomial(_EXP_SERIES, rest) * _two_to(half) * _two_to(np.int64(power) - half)


@_standing_for(np.log)
def log(x: Any) -> Any:
    """In a kernel, `x` must be positive, finite and not denormal."""
    power = (np.float64(x).view(np.int64) - _ROOT_HALF) >> 52
    near_1 = np.int64(np.float64(x).view(np.int64) - (power << 52)).view(np.float64)
    ratio = (near_1 - 1) / (near_1 + 1)
    tail = 2 * ratio * ratio * ratio * _polynomial(_ARTANH_SERIES, ratio * ratio)
    return power * _LN2_HIGH + (2 * ratio + (tail + power * _LN2_LOW)) + (x - x)  # keeps a NaN


@_standing_for(np.log1p)
def log1p(x: Any) -> Any:
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded


@shared_formula
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@shared_formula
def _two_to(power: Any) -> Any:
    return np.int64((power + 1023) << 52).view(np.float64)

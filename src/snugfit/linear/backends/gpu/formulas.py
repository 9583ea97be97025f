"""A loss's own formulas, compiled for the device.

They are written in NumPy, so that a loss's file needs no Triton. A formula has no branch, no power
and no call of a method. It may use the loss's fields, the names in `_FUNCTIONS`, the functions of
`np` that Triton has by that name, and other functions that keep to the same rules.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl

from snugfit.linear.objective import proximal, ramp
from snugfit.linear.objective.loss import RowLoss

_METHODS = ("value", "dual_value", "step", "slopes")
_IF_NOT_SMOOTH = ("ramps", "slack")


class Formulas:
    """A kernel's constant. It has a loss's fields, and its methods, which take it as `self`."""

    def __init__(self, loss: Any, dtype: torch.dtype) -> None:
        names = _METHODS + _IF_NOT_SMOOTH * (not loss.is_smooth)
        functions = {name: getattr(type(loss), name) for name in names}
        functions |= {
            each.__name__: each for each in (ramp.smoothed_ramp, proximal.primal_dual_terms)
        }
        compiled = {name: _compiled(each, dtype) for name, each in functions.items()}
        compiled["primal_value"] = compiled.pop("value")  # a name that Triton's constants have
        vars(self).update(loss._asdict(), **compiled)
        # Triton's cache knows a constant by this alone. Interpreted functions have no key.
        keys = [getattr(each, "cache_key", "") for each in compiled.values()]
        digest = hashlib.sha256(repr((loss, dtype, keys)).encode()).hexdigest()
        self._name = f"{type(loss).__name__}_{digest[:16]}"

    def __repr__(self) -> str:
        return self._name


@functools.lru_cache(typed=True)
def formulas_of(loss: RowLoss, dtype: torch.dtype) -> Formulas:
    return Formulas(loss, dtype)


# Triton's own maximum would round a plain number to float32, and drop a NaN.


@triton.jit
def maximum(first, second):
    return tl.where(first - second < 0, second, first)


@triton.jit
def minimum(first, second):
    return tl.where(first - second > 0, second, first)


@triton.jit
def clip(value, low, high):
    raised = tl.where(value - low < 0, low, value)
    return tl.where(raised - high > 0, high, raised)


@triton.jit
def shrink(value, low, high):
    return value - clip(value, low, high)


@triton.jit
def where(condition, chosen, other):
    return tl.where(condition, chosen, other)


@triton.jit
def exp(x):
    return tl.exp(x)


@triton.jit
def log(x):
    return tl.log(x)


@triton.jit
def log1p(x):
    rounded = 1 + x
    return tl.log(rounded) + (x - (rounded - 1)) / rounded


@triton.jit
def expm1(x):
    """Near 0, the error of the exponential cancels against that of its logarithm."""
    power = tl.exp(x)
    near_0 = tl.where(power == 1, x, (power - 1) * x / tl.log(power))
    return tl.where(tl.abs(x) < 0.5, near_0, power - 1)


@triton.jit
def square(x):
    return x * x


@triton.jit
def ones_like(x):
    return tl.full(x.shape, 1, x.dtype)


@triton.jit
def slopes(duals, curvature, smoothed=None):
    return duals, curvature, duals if smoothed is None else smoothed


_FUNCTIONS = {
    each.fn.__name__: each
    for each in (maximum, minimum, clip, shrink, where, exp, log, log1p, expm1, square, ones_like)
} | {"max": maximum, "min": minimum, "Slopes": slopes}
_NUMPY = ModuleType("numpy")
# Looked up at each use, since Triton's interpreter replaces the functions of `tl` as it runs.
vars(_NUMPY).update(
    {name: each for name, each in _FUNCTIONS.items() if name not in ("exp", "log", "where")},
    __getattr__=lambda name: getattr(tl, name),
)


@functools.cache
def _compiled(formula: Callable[..., Any], dtype: torch.dtype) -> Any:
    """The same code, whose global names stand for Triton's."""
    names = {"__name__": formula.__module__, "tl": tl, "Array": tl.tensor}
    for name in formula.__code__.co_names:
        found = formula.__globals__.get(name)
        if isinstance(found, float):
            names[name] = tl.constexpr(torch.finfo(dtype).tiny if name == "TINY" else found)
        elif inspect.isfunction(found) and name not in _FUNCTIONS:
            names[name] = _compiled(found, dtype)
    copy = FunctionType(formula.__code__, names | _FUNCTIONS | {"np": _NUMPY, "math": _NUMPY})
    copy.__qualname__ = formula.__qualname__  # which tells two losses' methods apart
    return triton.jit(copy)

"""Plain functions that kernels can call too. Defining one does not import Numba."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = Callable[..., Callable[..., Any]]  # from the types of a call's arguments to what it runs

_formulas: list[tuple[Callable[..., Any], Choice]] = []
_compilers: list[Callable[[Callable[..., Any], Choice], object]] = []


def add_compiler(declare: Callable[[Callable[..., Any], Choice], object]) -> None:
    """`declare` is told of every formula so far, and of each one to come."""
    _compilers.append(declare)
    for formula in _formulas.copy():
        declare(*formula)


def in_kernels(function: Function, choose: Choice) -> Function:
    """Let kernels call `function`. They run, just as it is written, `choose(*argument_types)`."""
    _formulas.append((function, choose))
    for declare in _compilers:
        declare(function, choose)
    return function


def shared_formula(function: Function) -> Function:
    """A plain function, for arrays and for a GPU's compiler, that kernels can call too."""
    return in_kernels(function, lambda *_: function)


def compiled_method(name: str) -> Callable[..., Any]:
    """For kernels to call a named tuple's method. Choosing by type keeps them in the disk cache."""
    return in_kernels(
        lambda owner, *numbers: getattr(owner, name)(*numbers),
        lambda owner, *_: getattr(owner.instance_class, name),
    )


@shared_formula
def shrink(value: float, low: float, high: float) -> float:
    """How far `value` lies beyond the range from `low` to `high`."""
    return value - min(max(value, low), high)

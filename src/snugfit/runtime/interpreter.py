"""Running a kernel's source in Python, for a job that is over sooner than compiling would be.

Only an `exact_kernel` is run so. NumPy's scalars then give the bits that compiled code would.
"""

import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.cpython.unsafe.numbers import trailing_zeros

# Compiling takes as long as interpreting about a megabyte of input, but is done only once.
MOST_BYTES = 2**18
_MOST_SECONDS = 4.0  # in all, after which a process with many small jobs compiles too

_python_forms: dict[int, Callable[..., Any]] = {}
_namespaces: dict[int, dict[str, Any]] = {}


class _Mode:
    is_on = False
    seconds = 0.0


def choose(input_bytes: float) -> None:
    """From now on, interpret the kernels that are not compiled yet, if the input is small."""
    _Mode.is_on = input_bytes <= MOST_BYTES and _Mode.seconds < _MOST_SECONDS


def is_on() -> bool:
    return _Mode.is_on


def in_python(compiled: Any, function: Callable[..., Any]) -> None:
    """Interpreted kernels call `function` for `compiled`, which Python cannot run, or slowly."""
    _python_forms[id(compiled)] = function


def interpreted(kernel: Any) -> Callable[..., Any]:
    function = _python_form(kernel)

    def run(*arguments: Any) -> Any:
        start = time.thread_time()
        with np.errstate(all="ignore"):  # hashes overflow on purpose
            result = function(*arguments)
        _Mode.seconds += time.thread_time() - start
        return result

    return run


def _python_form(value: Any) -> Any:
    if id(value) in _python_forms or not isinstance(value, Dispatcher):
        return _python_forms.get(id(value), value)
    source = value.py_func
    if id(source.__globals__) not in _namespaces:
        namespace = _namespaces[id(source.__globals__)] = {}
        namespace.update({name: _python_form(x) for name, x in source.__globals__.items()})
    return types.FunctionType(source.__code__, _namespaces[id(source.__globals__)])


def _trailing_zeros(bits: Any) -> Any:
    return np.uint64((int(bits) & -int(bits)).bit_length() - 1 if bits else 64)


in_python(trailing_zeros, _trailing_zeros)

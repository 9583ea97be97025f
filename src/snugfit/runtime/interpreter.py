"""Running a kernel's source in Python, for a job that is over sooner than compiling would be.

Only an `exact_kernel` is run so. NumPy's scalars then give the bits that compiled code would, so
a job can change from one to the other at any call.
"""

import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.cpython.unsafe.numbers import trailing_zeros

from snugfit.errors import MemoryLimitError
from snugfit.memory.system import at_fork

# Compiling takes as long as interpreting about a megabyte of input, but is done only once.
MOST_BYTES = 2**18
MOST_SECONDS = 3.0  # in a process, after which little input has proved to be much work

_python_forms: dict[int, Callable[..., Any]] = {}
_namespaces: dict[int, dict[str, Any]] = {}
# For each running job that interprets: what asks its limit for room to compile a kernel.
_jobs: dict[object, Callable[[bool], None]] = {}
at_fork(after_in_child=_jobs.clear)  # the jobs stay with the parent


class _Interpreted:
    seconds = 0.0
    refused_at = 0.0  # those seconds, when a limit last had no room to compile


class _Loading(threading.local):
    interprets: bool | None = None  # None: this thread is not loading kernels


_loading = _Loading()


@contextmanager
def loading(job: object, input_bytes: float, allow: Callable[[bool], None]) -> Iterator[None]:
    """If the input is small, the kernels that this block calls are left to be interpreted."""
    before = _loading.interprets
    _loading.interprets = input_bytes <= MOST_BYTES
    if _loading.interprets:
        _jobs[job] = allow
    try:
        yield
    finally:
        _loading.interprets = before


def forget(job: object) -> None:
    _jobs.pop(job, None)


def interprets(is_large: bool) -> bool:
    """Whether to interpret this call of a kernel that is neither compiled nor in the cache."""
    if _loading.interprets is False:
        return False
    # While a job loads its kernels it has reserved no buffers, so there may be room again.
    since = 0.0 if _loading.interprets else _Interpreted.refused_at
    if _Interpreted.seconds - since >= MOST_SECONDS:
        try:
            for allow in list(_jobs.values()):
                allow(is_large)
            return False
        except MemoryLimitError:
            _Interpreted.refused_at = _Interpreted.seconds
    return bool(_jobs)


def in_python(compiled: Any, function: Callable[..., Any]) -> None:
    """Interpreted kernels call `function` for `compiled`, which Python cannot run, or slowly."""
    _python_forms[id(compiled)] = function


def interpreted(kernel: Any) -> Callable[..., Any]:
    function = _python_form(kernel)

    def run(*arguments: Any) -> Any:
        start = time.thread_time()
        with np.errstate(all="ignore"):  # hashes overflow on purpose
            result = function(*arguments)
        _Interpreted.seconds += time.thread_time() - start
        return result

    return run


def _python_form(value: Any) -> Any:
    if id(value) in _python_forms or not isinstance(value, Dispatcher):
        return _python_forms.get(id(value), value)
    source = value.py_func
    if id(source.__globals__) not in _namespaces:
        namespace = _namespaces[id(source.__globals__)] = {}  # now, as its functions refer to it
        namespace.update({name: _python_form(x) for name, x in source.__globals__.items()})
    return types.FunctionType(source.__code__, _namespaces[id(source.__globals__)])


def _trailing_zeros(bits: Any) -> Any:
    return np.uint64((int(bits) & -int(bits)).bit_length() - 1 if bits else 64)


in_python(trailing_zeros, _trailing_zeros)

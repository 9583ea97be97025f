"""Threads that run one function side by side, and a barrier at which their kernels meet."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from snugfit.memory.arrays import Array
from snugfit.memory.system import YIELD_FUNCTION, usable_cores
from snugfit.runtime.kernels import inlined

# A barrier is an array: how many threads meet there, how long they spin, how many have arrived,
# whether it is broken, and then a lock for each thread. These are CPython's, which need no GIL.
_SIZE, _PATIENCE, _ARRIVED, _BROKEN, _LOCKS = 0, 1, 8, 16, 24  # what changes has its own cache line
# About 2 ms. A virtual machine can take a tenth of that to wake a thread that has gone to sleep.
_SPINS = 6000

_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_yield_core = types.ExternalFunction(YIELD_FUNCTION, types.intc())


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyThread_{name}_lock", ctypes.pythonapi))


_allocate_lock = _python("allocate", ctypes.c_void_p)
_acquire_lock = _python("acquire", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release_lock = _python("release", None, ctypes.c_void_p)
_free_lock = _python("free", None, ctypes.c_void_p)


class _StoppedError(Exception):
    """Another thread of the team has failed."""


class Team:
    """The calling thread is number 0."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.barrier = np.zeros(_LOCKS + size, np.intp)
        # A pool each, since one pool may queue work while a thread only looks idle.
        self._helpers = [ThreadPoolExecutor(1, "snugfit") for _ in range(size - 1)]
        self._errors: list[BaseException] = []
        self._stopping = threading.Lock()

    def close(self) -> None:
        for helper in self._helpers:
            helper.shutdown()

    def run(self, work: Callable[[int], None], most: int) -> None:
        """`work(thread)` on up to `most` threads. The first error stops them all, and is raised."""
        threads, self._errors = max(1, min(self.size, most)), []
        self.barrier[:] = 0
        self.barrier[[_SIZE, _PATIENCE]] = threads, _SPINS * (threads <= usable_cores())
        for thread in range(threads):
            self.barrier[_LOCKS + thread] = lock = _allocate_lock()
            _acquire_lock(lock, 0)
        futures = []
        try:
            for thread in range(1, threads):
                futures.append(self._helpers[thread - 1].submit(self._guarded, work, thread))
            self._guarded(work, 0)
            wait(futures)
        except BaseException as error:
            self._stop(error)
            wait(futures)
        for lock in self.barrier[_LOCKS:][:threads].tolist():
            _free_lock(lock)
        if self._errors:
            raise self._errors.pop()

    def check(self) -> None:
        """Leave the work if another thread has failed."""
        if self._errors:
            raise _StoppedError

    def _guarded(self, work: Callable[[int], None], thread: int) -> None:
        try:
            work(thread)
        except BaseException as error:
            self._stop(error)

    def _stop(self, error: BaseException) -> None:
        with self._stopping:
            if not self._errors:
                self._errors.append(error)
                self.barrier[_BROKEN] = 1
                for lock in self.barrier[_LOCKS:][: self.barrier[_SIZE]].tolist():
                    _release_lock(lock)


@intrinsic
def _fetch_and_add(_context: Any, array: Any, _index: Any, _amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "seq_cst")

    return types.intp(array, types.intp, types.intp), generate


@inlined
def team_size(barrier: Array) -> int:
    return barrier[_SIZE]


@inlined
def meet(barrier: Array, thread: int) -> bool:
    """Wait until all the team's threads are here. False if one of them has failed."""
    size = barrier[_SIZE]
    if _fetch_and_add(barrier, _BROKEN, 0):
        return False
    if _fetch_and_add(barrier, _ARRIVED, 1) == size - 1:
        _fetch_and_add(barrier, _ARRIVED, -size)
        for other in range(size):
            if other != thread:
                _release(barrier[_LOCKS + other])
    else:
        spins = 0
        while not _acquire(barrier[_LOCKS + thread], np.intc(spins == barrier[_PATIENCE])):
            spins += 1
            _yield_core()  # to the thread that is awaited, if other programs have the cores
    return not _fetch_and_add(barrier, _BROKEN, 0)

"""Locks that a fork waits for. A child has only the forking thread, so none may be left held."""

import concurrent.futures.thread  # noqa: F401  # a fork must take its lock after ours
import functools
import sys
import threading
from inspect import isclass
from typing import Any

from snugfit.memory.system import at_fork

loading_lock = threading.RLock()  # held while kernels load, or a job imports a module
settings_lock = threading.RLock()  # held while a setting of the whole process changes

_locks: list[Any] = [loading_lock, settings_lock]  # in the order in which they nest
_held: list[Any] = []


def wait_for_compiler(lock: Any) -> None:
    """Numba is imported late, and so its lock is added late."""
    _locks.insert(1, lock)


def _acquire() -> None:
    for lock in _locks:
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    held, _held[:] = _held[::-1], []
    for lock in held:
        lock.release()


def _unlock_cached_properties() -> None:
    modules = (
        module
        for name, module in sys.modules.copy().items()
        if name.startswith("snugfit.") and module
    )
    classes = {each for module in modules for each in vars(module).values() if isclass(each)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
if sys.version_info < (3, 12):  # where all the instances of a class share a cached property's lock
    at_fork(after_in_child=_unlock_cached_properties)

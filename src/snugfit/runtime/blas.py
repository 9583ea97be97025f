"""BLAS on one thread while a fit runs: snugfit's own threads share out the work."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  # its BLAS must be loaded to be found
from threadpoolctl import ThreadpoolController

BUFFER_BYTES = 6 * 10**6  # that BLAS touches for each thread that calls it

_lock = threading.Lock()
_restore = ExitStack()
_users = 0
_controller = functools.cache(ThreadpoolController)


@contextmanager
def serial_blas() -> Iterator[None]:
    """The setting is the whole process's, so the last of the running jobs restores it."""
    global _users
    with _lock:
        if not _users:
            # threadpoolctl lets only the thread that set a limit lift it, so one is kept for that.
            keeper, limit = _restore.enter_context(ThreadPoolExecutor(1, "snugfit")), ExitStack()
            keeper.submit(_limit, limit).result()
            _restore.callback(lambda: keeper.submit(limit.close).result())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _limit(stack: ExitStack) -> None:
    stack.enter_context(_controller().limit(limits=1, user_api="blas"))

"""Settings of the whole process, which several jobs may want at once."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


def shared_setting(
    setting: Callable[[], Iterator[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """As `contextmanager`, but only the first user sets it, and only the last restores it."""
    lock, restore, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    @functools.wraps(setting)
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                restore.enter_context(contextmanager(setting)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    restore.close()

    return use

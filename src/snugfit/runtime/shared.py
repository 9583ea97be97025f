"""Settings of the whole process, which several jobs may want at once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from snugfit.memory.system import at_fork
from snugfit.runtime.forks import settings_lock


def shared_setting(
    setting: Callable[[], Iterator[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """As `contextmanager`, but only the first user sets it, and only the last restores it.

    A forked child restores it at once, since its users stay behind in the parent.
    """
    restore, users = ExitStack(), set[object]()

    @contextmanager
    @functools.wraps(setting)
    def use() -> Iterator[None]:
        with settings_lock:
            if not users:
                restore.enter_context(contextmanager(setting)())
            users.add(user := object())
        try:
            yield
        finally:
            with settings_lock:
                users.discard(user)
                if not users:
                    restore.close()

    at_fork(after_in_child=users.clear)
    at_fork(after_in_child=restore.close)
    return use

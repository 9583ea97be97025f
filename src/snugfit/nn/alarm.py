"""A line on stderr as soon as the process passes its limit, since it may be killed soon after."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from snugfit.memory.limits import format_size
from snugfit.memory.meter import resident
from snugfit.runtime.messages import say

_SECONDS = 0.05
_latest: list[tuple[Callable[[], object], int, str]] = []  # one at most


def set_alarm(owner: object, limit: int, phase: str) -> None:
    """It lasts until the next, or as long as its `owner`."""
    _latest[:] = [(weakref.ref(owner), limit, phase)]
    _start_thread(os.getpid())


def clear_alarm(owner: object) -> None:
    _latest[:] = [each for each in _latest if each[0]() is not owner]


@functools.cache
def _start_thread(_process: int) -> None:
    threading.Thread(target=_watch, args=[resident()], name="snugfit-alarm", daemon=True).start()


def _watch(now: int) -> None:
    told = set[tuple[int, str]]()
    while True:
        time.sleep(_SECONDS)
        with suppress(OSError):  # such as too many open files
            before, now = now, resident()
            for owner, limit, phase in _latest.copy():
                if before <= limit < now and (limit, phase) not in told and owner() is not None:
                    told.add((limit, phase))
                    say(f"In {phase}, memory has just passed the limit of {format_size(limit)}.")

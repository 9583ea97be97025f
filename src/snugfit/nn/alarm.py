"""A line on stderr as soon as the process passes its limit, since it may be killed soon after."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable

from snugfit.memory.limits import format_size
from snugfit.memory.meter import resident
from snugfit.runtime.messages import say

_SECONDS = 0.05


class _Alarm:
    def __init__(self, limit: int, phase: Callable[[], str | None]) -> None:
        self._limit, self._phase = limit, weakref.WeakMethod(phase)
        self._was_over, self._told = resident() > limit, set[str]()

    def look(self) -> None:
        if not ((method := self._phase()) and (phase := method())):
            return
        is_over = resident() > self._limit
        if is_over and not self._was_over and phase not in self._told:
            self._told.add(phase)
            say(f"In {phase}, memory has just passed the limit of {format_size(self._limit)}.")
        self._was_over = is_over


_latest: list[_Alarm] = []


def set_alarm(limit: int, phase: Callable[[], str | None]) -> None:
    """In place of any other. `phase` is a method that names what is under way, or returns None."""
    _latest[:] = [_Alarm(limit, phase)]
    _start_thread(os.getpid())


@functools.cache
def _start_thread(_process: int) -> None:
    def watch() -> None:
        while True:
            time.sleep(_SECONDS)
            _latest[0].look()

    threading.Thread(target=watch, name="snugfit-alarm", daemon=True).start()

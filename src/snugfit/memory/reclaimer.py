"""Dropping the pages of shared mappings while other code reads through them."""

import threading
from collections.abc import Callable, Sized

from snugfit.memory import meter
from snugfit.memory.limits import MB

_SECONDS, _GROWTH = 0.002, 8 * MB


class Reclaimer:
    """A thread that calls `reclaim` whenever resident memory has grown. It starts out paused."""

    def __init__(self, reclaim: Callable[[], None], mappings: Sized) -> None:
        """`reclaim` drops the pages of `mappings`. The thread ends once there are none."""
        self._reclaim, self._mappings = reclaim, mappings
        self._paused, self._lock = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def resume(self) -> None:
        with self._lock:
            if not (self._thread and self._thread.is_alive()):  # a forked child has lost it
                self._paused.clear()
                self._thread = threading.Thread(target=self._watch, daemon=True)
                self._thread.start()

    def pause(self) -> None:
        self._paused.set()
        if thread := self._thread:
            thread.join()

    def _watch(self) -> None:
        least = meter.resident()
        while not self._paused.wait(_SECONDS):
            with self._lock:
                if not self._mappings:
                    self._thread = None
                    return
            least = min(least, now := meter.resident())
            if now > least + _GROWTH:
                self._reclaim()
                least = meter.resident()

"""Dropping the pages of shared mappings while other code reads through them."""

import threading
from collections.abc import Callable

from snugfit.memory import meter
from snugfit.memory.limits import MB

_SECONDS, _GROWTH = 0.004, 8 * MB


class Sweeper:
    """A thread that calls `sweep` whenever resident memory has grown."""

    def __init__(self, sweep: Callable[[], bool]) -> None:
        """`sweep` says whether there is anything left to watch."""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(sweep,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self, sweep: Callable[[], bool]) -> None:
        least = meter.resident()
        while not self._stopped.wait(_SECONDS):
            least = min(least, now := meter.resident())
            if now > least + _GROWTH:
                if not sweep():
                    return
                least = meter.resident()

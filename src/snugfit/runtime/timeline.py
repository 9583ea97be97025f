"""Where a job's time went, and how much memory it held meanwhile."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.memory import meter

MOST_SAMPLES = 200


class Timeline:
    """Used by the job's own thread only."""

    def __init__(self) -> None:
        self._start = self._since = time.perf_counter()
        self._phase, self._is_whole = "other", False
        self._seconds: dict[str, float] = defaultdict(float)
        self._interval = 0.02
        self.memory = [(0.0, meter.resident())]  # seconds and bytes

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    @contextmanager
    def phase(self, name: str, *, whole: bool = False) -> Iterator[None]:
        """Time in this block counts for `name`, and not for the phase around it.

        If it is `whole`, so does the time of the phases within it.
        """
        outer, was_whole = self._switch(self._phase if self._is_whole else name), self._is_whole
        self._is_whole |= whole
        try:
            yield
        finally:
            self._is_whole = was_whole
            self._switch(outer)

    def seconds_by_phase(self) -> dict[str, float]:
        self._switch(self._phase)
        return dict(self._seconds)

    def sample(self) -> None:
        if self.elapsed >= self.memory[-1][0] + self._interval:
            self.memory.append((round(self.elapsed, 3), meter.resident()))
        if len(self.memory) > MOST_SAMPLES:
            pairs = (self.memory[k : k + 2] for k in range(0, len(self.memory), 2))
            self.memory = [max(pair, key=lambda sample: sample[1]) for pair in pairs]
            self._interval *= 2

    def _switch(self, name: str) -> str:
        now, outer = time.perf_counter(), self._phase
        self._seconds[outer] += now - self._since
        self._phase, self._since = name, now
        return outer

"""Room under a limit, shared out among the jobs of one process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from snugfit.errors import MemoryLimitError
from snugfit.memory import heap, meter, system
from snugfit.memory.limits import MB, Limit, format_size

MARGIN = 8 * MB  # for what nobody reserves: interpreter objects, stacks, library pages
RUN_TO_RUN = 4 * MB  # how much more the same program may hold on its next run
# glibc cannot return freed memory that lies at the end of a thread's heap, and chance decides how
# much does. Reading a table has left up to this much there, on 2 to 16 threads.
_MOST_UNRETURNED = 32 * MB
ORDINARY_PROCESS = 320 * MB  # imports and freshly compiled kernels stay below this

_accounts = threading.Condition()  # guards all budgets, and wakes the jobs that wait for room
_open_budgets: set["Budget"] = set()


def _start_afresh() -> None:
    """A forked child has neither the parent's jobs nor the thread that may hold the lock."""
    global _accounts
    _accounts = threading.Condition()
    _open_budgets.clear()


system.at_fork(after_in_child=_start_afresh)


class Budget:
    """One job's account. Whatever is large is reserved here before it is allocated.

    Room is the limit less measured resident memory less open reservations. A reservation that
    is already in use thus counts twice, so a job makes one for each of its stages.
    """

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.largest_least = 0  # the largest `least` of any reservation so far
        self.last_resort: Callable[[], None] | None = None  # frees memory, once, before a refusal
        self._reserved = 0
        self._waiting = False

    def __enter__(self) -> Self:
        with _accounts:
            _open_budgets.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _accounts:
            _open_budgets.discard(self)
            _accounts.notify_all()

    def require(self, size: int, purpose: str, *, later: int = 0, wait: bool = True) -> int:
        """Return the room left, which is at least `size`, or refuse the job.

        If jobs in other threads take up the room, `wait` for them. `later` is what further
        stages will need; it only raises the limit that a refusal suggests.
        """
        with _accounts:
            while (room := self._room()) < size:
                meter.return_freed_memory()
                if (room := self._room()) >= size:
                    break
                if self._try_last_resort():
                    continue
                if not wait or all(other is self or other._waiting for other in _open_budgets):
                    raise self._refusal(size - room + later, purpose)
                self._waiting = True
                try:
                    _accounts.wait()
                finally:
                    self._waiting = False
            return room

    @contextmanager
    def awaiting_others(self) -> Iterator[None]:
        """Mark this job as blocked on other jobs, so that none of them waits for its room."""
        with _accounts:
            self._waiting = True
            _accounts.notify_all()
        try:
            yield
        finally:
            self._waiting = False

    @contextmanager
    def reserve(self, least: int, purpose: str, *, most: int = 0, later: int = 0) -> Iterator[int]:
        """Hold at least `least` bytes, and up to `most` if there is room. Yields the amount."""
        with _accounts:
            if (room := self._room()) < max(least, most):
                meter.return_freed_memory()
                # An earlier reservation that is in use counts twice, so room can be below 0.
                room = self.require(least, purpose, later=later) if least else max(0, self._room())
            granted = min(room, max(least, most))
            self._reserved += granted
            self.largest_least = max(self.largest_least, least)
        try:
            yield granted
        finally:
            with _accounts:
                self._reserved -= granted
                _accounts.notify_all()

    def confirm(self, purpose: str, *, later: int, coming: int = 0, step: int = 0) -> None:
        """For a stage that allocates as it goes, to call between steps of up to `step` bytes.

        Freed memory piles up in malloc, so this returns it once the limit is near. It refuses the
        job if what cannot be sized in advance has grown into the limit's margin, or would with
        the `coming` bytes.
        """
        ceiling = self._ceiling() - MARGIN - coming
        if meter.resident() > ceiling - step:
            meter.return_freed_memory()
            while (excess := meter.resident() - ceiling) > 0:
                if not self._try_last_resort():
                    raise self._refusal(excess + later, purpose)

    def tidy(self) -> None:
        """Return the freed memory that has piled up in malloc, once that reaches the margin."""
        if meter.resident() > self._ceiling() - MARGIN:
            meter.return_freed_memory()

    def nominal_room(self, known_bytes: int) -> int:
        """A cautious guess at the room left beside `known_bytes`, from the stated limit alone.

        Measured memory differs from run to run, so sizes that shape a result come from this.
        """
        if self.limit.above is not None:
            return max(0, self.limit.ceiling - self.limit.above) // 2
        rest = max(0, self.limit.ceiling - known_bytes)
        return max(rest - ORDINARY_PROCESS, rest // 16)

    def _try_last_resort(self) -> bool:
        free, self.last_resort = self.last_resort, None
        if free:
            free()
        return bool(free)

    def _ceiling(self) -> int:
        """Each limit is on the whole process, so the lowest of the running jobs' binds them all."""
        running = [budget for budget in _open_budgets.copy() if not budget._waiting]
        return min(budget.limit.ceiling for budget in (self, *running))

    def _room(self) -> int:
        reserved = sum(budget._reserved for budget in {self, *_open_budgets})
        return self._ceiling() - MARGIN - meter.resident() - reserved

    def _refusal(self, shortfall: int, purpose: str) -> MemoryLimitError:
        variation = max(RUN_TO_RUN, min(heap.used_and_free()[1], _MOST_UNRETURNED))
        needed = self._ceiling() + shortfall + variation
        advice = format_size(needed)
        if self.limit.above is not None:
            advice += f" (+{format_size(needed - self.limit.above)})"
        return MemoryLimitError(
            f"The memory limit of {format_size(self._ceiling())} is too small for {purpose}: "
            f"the process already holds {format_size(meter.resident())}. "
            f"Raise the limit to {advice} or more.",
            needed,
        )

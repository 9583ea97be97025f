"""A bounded pool of buffers that threads reuse."""

import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Buffer = TypeVar("Buffer")


class Pool(Generic[Buffer]):
    """At most `size` buffers, each made when first needed. `take` waits while all are out."""

    def __init__(self, make: Callable[[], Buffer], size: int) -> None:
        self._make = make
        # Last in, first out: the buffer most likely to be in the CPU's cache goes out next.
        self._idle: queue.LifoQueue[Buffer | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def take(self) -> Buffer:
        buffer = self._idle.get()
        try:
            return self._make() if buffer is None else buffer
        except BaseException:
            self._idle.put(None)
            raise

    def give_back(self, buffer: Buffer) -> None:
        self._idle.put(buffer)

    @contextmanager
    def borrow(self) -> Iterator[Buffer]:
        buffer = self.take()
        try:
            yield buffer
        finally:
            self.give_back(buffer)

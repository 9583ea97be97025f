"""Running work ahead on helper threads, with results in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from snugfit.errors import InputError
from snugfit.memory.system import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count(n_jobs: int | None) -> int:
    """Threads for `n_jobs`: None and -1 are all cores, -2 all but one, and so on."""
    if n_jobs == 0:
        raise InputError("The number of threads is 0. Give 1 or more, or -1 for all cores.")
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    return max(1, usable_cores() + 1 + (n_jobs or -1))


def in_flight(threads: int) -> int:
    """How many items `ordered_map` holds at once, the one being consumed included."""
    return 1 if threads == 1 else threads + 2


def threads_within(room: int, cost: Callable[[int], int], most: int) -> int:
    """The most threads whose `cost` in bytes fits `room`, and at least one."""
    return max((threads for threads in range(2, most + 1) if cost(threads) <= room), default=1)


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result]:
    """Yield `work(item)` in order, on `threads` threads of which the caller's is one.

    Rather than wait for a result, the caller takes over work that no helper has begun.
    Close the generator to stop the helpers at once.
    """
    if threads == 1:
        yield from map(work, items)
        return
    upcoming = iter(items)
    pending: deque[tuple[Item, Future[Result]]] = deque()
    helpers = ThreadPoolExecutor(threads - 1, "snugfit")
    try:
        while True:
            for item in itertools.islice(upcoming, in_flight(threads) - len(pending)):
                pending.append((item, helpers.submit(work, item)))
            if not pending:
                return
            for place in range(len(pending)):
                if pending[0][1].done():
                    break
                item, future = pending[place]
                if future.cancel():
                    pending[place] = (item, _run_here(work, item))
            yield pending.popleft()[1].result()
    finally:
        helpers.shutdown(cancel_futures=True)


def read_ahead(items: Generator[Item], threads: int) -> Generator[Item]:
    """Yield the items. Given several `threads`, a helper makes each while the last is in use."""
    if threads == 1:
        yield from items
        return
    running = threading.RLock()  # after a Ctrl-C, the helper may not have been waited for

    def make() -> list[Item]:
        with running:
            return list(itertools.islice(items, 1))

    try:
        with ThreadPoolExecutor(1, "snugfit") as helper:
            upcoming = helper.submit(make)
            while made := upcoming.result():
                upcoming = helper.submit(make)
                yield made.pop()
    finally:
        with running:
            items.close()


def _run_here(work: Callable[[Item], Result], item: Item) -> Future[Result]:
    future: Future[Result] = Future()
    try:
        future.set_result(work(item))
    except Exception as error:  # raised in its turn, so that the first fault is the one reported
        future.set_exception(error)
    return future

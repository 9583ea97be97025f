"""How soon a peer reaches an objective. Each try runs in a forked process, which can be stopped."""

import math
import multiprocessing
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

_CLOSE_ENOUGH = 1.15  # between an effort that falls short and one that arrives


class Try(NamedTuple):
    seconds: float
    arrived: bool


def soonest(
    fit: Callable[[int], object], arrived: Callable[[object], bool], patience: float
) -> Try:
    """The least effort that arrives, or else one that does not and takes over `patience`."""
    tries: dict[int, Try] = {}
    short, enough, effort = 0, math.inf, 1
    while True:
        tries[effort] = last = _try(fit, effort, arrived, 1.5 * patience)
        if last.arrived or last.seconds == math.inf:
            enough = effort
        elif last.seconds > patience:
            return tries[enough] if tries.get(enough, last).arrived else last
        else:
            short = effort
        if enough <= max(short + 1, short * _CLOSE_ENOUGH) or effort > 10**5:
            return tries.get(enough, last)._replace(
                seconds=min(tries.get(enough, last).seconds, 1.5 * patience)
            )
        if enough < math.inf:
            effort = (short + enough) // 2
        else:
            first = tries[1].seconds
            pace = (
                (last.seconds - first) / (effort - 1)
                if last.seconds > 1.3 * first
                else first / 8 / effort
            )
            effort = max(
                effort + 1, min(int(effort + (1.1 * patience - last.seconds) / pace), 10 * effort)
            )


def _try(
    fit: Callable[[int], object], effort: int, arrived: Callable[[object], bool], most: float
) -> Try:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        warnings.simplefilter("ignore")  # each peer is stopped early on purpose
        start = time.perf_counter()
        fitted = fit(effort)
        sender.send(time.perf_counter() - start)
        sender.send(bool(arrived(fitted)))

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        return (
            Try(receiver.recv(), receiver.recv())
            if receiver.poll(most + 0.2)
            else Try(math.inf, False)
        )
    finally:
        child.kill()
        child.join()

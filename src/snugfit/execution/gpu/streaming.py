"""Rows that a GPU does not hold: they stream through it, or the host works on them."""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

from snugfit.data.windows import Window, in_order, shuffled
from snugfit.execution.gpu.bus import Bus
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.rows import Visit
from snugfit.execution.shard import Shard
from snugfit.runtime.threads import Result

OnHost = Callable[[Iterator[Window]], Result]

_TRIAL_PERIOD = 16  # windows, of which one goes the slower way to see whether it still is


class Balancer:
    """Whether a thread is done with a window sooner by working on it, or by sending it."""

    def __init__(self) -> None:
        self.seconds_per_row = {True: 0.0, False: 0.0}  # by whether it was on the host
        self._windows = itertools.count(1)

    def is_for_the_host(self, bus: Bus) -> bool:
        is_faster = self.seconds_per_row[True] <= self.seconds_per_row[False]
        return bus.is_busy() or is_faster != (next(self._windows) % _TRIAL_PERIOD == 0)


def visit_all(
    shard: Shard, visit: Visit, on_host: OnHost[Result] | None = None, *, exact: bool
) -> list[Result]:
    """Visit the rows that are held, and `stream` the others."""
    gpu = gpu_of(shard)
    if gpu.held and (gpu.holds_exact_values or not exact):
        visit(gpu.held, gpu.held_rows)
    return stream(shard, visit, on_host, exact=exact)


def stream(
    shard: Shard,
    visit: Visit,
    on_host: OnHost[Result] | None = None,
    *,
    exact: bool = False,
    seed: int | None = None,
) -> list[Result]:
    """Visit the rows that are not held, or all if they must be more `exact` than those.

    Each thread hands its windows to `on_host` instead, for as long as that is faster, and the
    results of that are returned. A `seed` draws each window from all over the shard.
    """
    gpu, results = gpu_of(shard), list[Result]()
    if not (blocks := gpu.blocks_to_stream(exact=exact)).size:
        return results
    groups = in_order(blocks.size, shard.window_blocks)
    if seed is not None:
        groups = shuffled(blocks.size, len(groups), np.random.default_rng(seed))
    balancer = shard.state.setdefault((Balancer, exact), Balancer())

    def for_the_host(windows: Iterator[Window]) -> Iterator[Window]:
        for window in windows:
            start, stays = time.perf_counter(), bool(on_host and balancer.is_for_the_host(gpu.bus))
            if stays:
                yield window
            else:
                gpu.send(window, visit, exact=exact)
            if on_host:
                balancer.seconds_per_row[stays] = (time.perf_counter() - start) / window.count

    def work(windows: Iterator[Window]) -> None:
        gpu.device.select()
        own = for_the_host(windows)
        if (first := next(own, None)) and on_host:
            results.append(on_host(itertools.chain([first], own)))

    shard.share_out([blocks[each] for each in groups if each.size], work)
    return results

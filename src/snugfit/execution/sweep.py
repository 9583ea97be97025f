"""A pass that updates a model in batches, each of whose rows step against the same weights.

The blocks are drawn into rounds, from all over each shard. A round is in memory at once, divided
among the threads, and each of its batches takes some rows from every one of its blocks. None of
that depends on the threads, and every batch has rows of every shard.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from snugfit.data.windows import Window, shuffled
from snugfit.execution.shard import Shard
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel
from snugfit.runtime.team import meet

_LEAST_ENTRIES = 4000  # in a thread's share of a batch. Fewer take less time than the barriers


class Share(NamedTuple):
    """One thread's rows in the batches of one round."""

    barrier: Array  # for `meet`
    thread: int
    first_batch: int
    order: Array  # places in the thread's window, batch by batch
    bounds: Array  # of each batch in `order`


class Stepper(Protocol):
    """One model's side of a sweep. All the threads call each method at the same point."""

    def begin(self, barrier: Array, thread: int) -> None: ...

    def load(self, window: Window) -> Any: ...

    def advance(self, loaded: Any, share: Share, start: int, end: int) -> None:
        """Run these stages. Stage 2b sums batch b's change, and stage 2b + 1 applies it."""

    def change(self, batch: int) -> Array:
        """What stage 2b has summed. It becomes the sum over all the shards before the next."""

    def unload(self, window: Window, loaded: Any) -> None: ...


def load_sweep_kernels() -> None:
    nothing = np.empty(0, np.int64)
    _assign(np.zeros(1, np.int64), nothing, nothing, np.zeros(1, np.int64))
    _meet(np.ones(32, np.intp), 0)  # a broken barrier


def sweep(shard: Shard, steppers: list[Stepper], batches: int, seed: int, numbers: Array) -> None:
    """`batches` and the footprint's rounds are powers of two, and there are no more rounds.

    The steppers see sparse rows with each column replaced by its entry in `numbers`.
    """
    source, team, all_reduce = shard.source, shard.team, shard.source.all_reduce
    rng = np.random.default_rng([seed, int(source.first_rows[0])])
    rounds = shuffled(source.block_rows.size, shard.footprint.rounds, rng)
    keys, per_round = rng.integers(2**62, size=source.block_rows.size), batches // len(rounds)
    longest = max(map(len, rounds))
    busy = min(longest, source.entries // batches // _LEAST_ENTRIES)
    threads = max(min(team.size, busy), -(-longest // shard.window_blocks))

    @np.errstate(all="ignore")  # what overflows shows in the result
    def work(thread: int) -> None:
        for stepper in steppers:
            stepper.begin(team.barrier, thread)
        with shard.windows.borrow() as window:
            for number, blocks in enumerate(rounds):
                team.check()
                for upcoming in rounds[number + 1 : number + 2]:
                    source.prefetch(upcoming[thread::threads])
                window.fill(blocks[thread::threads], numbers)
                order, bounds = np.empty(window.count, np.int64), np.empty(per_round + 1, np.int64)
                _assign(window.bounds, keys[window.blocks], order, bounds)
                share = Share(team.barrier, thread, number * per_round, order, bounds)
                for stepper in steppers:
                    loaded = stepper.load(window)
                    run_round(stepper, loaded, share)
                    team.check()
                    stepper.unload(window, loaded)
                if thread == 0:
                    shard.job.advance((number + 1) / len(rounds))

    def run_round(stepper: Stepper, loaded: Any, share: Share) -> None:
        stage, end = 2 * share.first_batch, 2 * (share.first_batch + per_round)
        for batch in range(share.first_batch, end // 2) if all_reduce else ():
            stepper.advance(loaded, share, stage, stage := 2 * batch + 1)
            if _meet(team.barrier, share.thread) and share.thread == 0:
                all_reduce(stepper.change(batch))  # type: ignore[misc]
            _meet(team.barrier, share.thread)
            team.check()
        stepper.advance(loaded, share, stage, end)

    with shard.job.timeline.phase("solving"):
        team.run(work, threads)


@kernel
def _meet(barrier: Array, thread: int) -> bool:
    return meet(barrier, thread)


@kernel
def _assign(block_bounds: Array, keys: Array, order: Array, bounds: Array) -> None:
    """A block's rows go to the batches in turn, in an order that its key draws."""
    batches, count = bounds.size - 1, 0
    for batch in range(batches):
        bounds[batch] = count
        for block in range(keys.size):
            first = (((keys[block] >> 31) | 1) * batch + keys[block]) & (batches - 1)
            for row in range(block_bounds[block] + first, block_bounds[block + 1], batches):
                order[count] = row
                count += 1
    bounds[batches] = count

"""Sorting more keys than fit in memory."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.memory.spill import SpilledVector

LEAST_READ = 64  # keys read from a run at a time, however many runs there are


def sorted_pieces(
    pieces: Iterable[Array], count: int, capacity: int, spill_dir: Path, dtype: Any = np.uint64
) -> Iterator[Array]:
    """Yield the `count` keys of `pieces` in ascending order, holding about `capacity` at once."""
    runs, words = _sorted_runs(pieces, min(count, capacity), dtype), np.dtype(dtype).itemsize // 8
    if count <= capacity:
        yield from runs
        return
    with closing(SpilledVector(words * count, spill_dir)) as spilled:
        for number, run in enumerate(runs):
            spilled.write(words * number * capacity, run)
        del run
        yield from _merged(spilled, count, capacity, dtype)


def _sorted_runs(pieces: Iterable[Array], length: int, dtype: Any) -> Iterator[Array]:
    run, filled = np.empty(length, dtype), 0
    for piece in pieces:
        while piece.size:
            taken = min(piece.size, length - filled)
            run[filled : filled + taken] = piece[:taken]
            piece, filled = piece[taken:], filled + taken
            if filled == length:
                run.sort()
                yield run
                filled = 0
    if filled:
        run[:filled].sort()
        yield run[:filled]


def _merged(spilled: SpilledVector, count: int, run_length: int, dtype: Any) -> Iterator[Array]:
    next_key = np.arange(0, count, run_length)
    ends = np.minimum(next_key + run_length, count)
    head_length = max(LEAST_READ, run_length // (4 * ends.size))
    heads = [np.empty(0, dtype) for _ in ends]
    while True:
        for run, head in enumerate(heads):
            more = np.empty(min(head_length - head.size, ends[run] - next_key[run]), dtype)
            spilled.read(more.itemsize // 8 * int(next_key[run]), more)
            next_key[run] += more.size
            heads[run] = np.concatenate([head, more])
        last_keys = [head[-1] for head in heads if head.size]
        if not last_keys:
            return
        # No unread key is below the least of these, so all keys up to it can go out.
        bound = min(last_keys)
        cuts = [np.searchsorted(head, bound, "right") for head in heads]
        piece = np.concatenate([head[:cut] for head, cut in zip(heads, cuts, strict=True)])
        heads = [head[cut:] for head, cut in zip(heads, cuts, strict=True)]
        piece.sort()
        yield piece

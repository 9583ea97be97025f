"""Held-out shares and folds. Each is a rule on the rows' split keys, and copies no data.

A row's split key is its time or its group if the `Dataset` names one, and otherwise its number.
"""

import itertools
import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.data.encoding.keys import scrambled
from snugfit.data.label_sums import Counts, label_windows
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_KEYS_KEPT = 2**17  # to find quantiles from


class Fold(NamedTuple):
    """One fold of cross-validation: functions from split keys to rows' weights on each side."""

    train: Counts
    test: Counts


def draws(keys: Array, purpose: int) -> Array:
    """Numbers from 0 to 1. Those of each purpose from 1 up are independent of a held-out share."""
    mixed = scrambled((keys + 1).astype(np.uint64))
    return (scrambled(mixed + np.uint64(2 * purpose)) >> np.uint64(11)) * 2.0**-53


def settle_share(source: Source, job: Job) -> None:
    """Find the key at which a split by time or by group falls, and count its rows."""
    if not (source.share and source.split_by):
        return
    share, source.share = source.share, None
    (source.first_held_out,) = _cuts(*_keys(source, job), [1 - share.held_out])
    source.share = share
    source.used_rows = source.reduce(_count, operator.add, job)


def folds_in(source: Source, count: int, job: Job, *, or_fewer: bool = False) -> list[Fold]:
    """The folds of cross-validation: at random, by group or by time.

    By time, each fold trains on all that came before its rows, and the last is listed first. A
    group's key is a hash, so cutting those into ranges assigns groups at random, and evenly.
    """
    if count < 2:
        raise InputError(f"Cross-validation needs 2 folds or more, not {count}.")
    if not source.split_by:
        sides = (partial(_at_random, count, k) for k in range(count))
        return [Fold(partial(side, False), partial(side, True)) for side in sides]
    (keys, rows), by_time = _keys(source, job), source.split_by == "time"
    if count + by_time > keys.size and not or_fewer:
        raise InputError(
            f"{source.name} has {keys.size} {source.split_by}s, too few for {count} folds. "
            "Use fewer."
        )
    spans = min(count + by_time, keys.size)
    bounds = [-np.inf, *_cuts(keys, rows, [k / spans for k in range(1, spans)]), np.inf]
    return [
        Fold(
            partial(_between, low, np.inf if by_time else high, False),
            partial(_between, low, high, True),
        )
        for low, high in reversed(list(itertools.pairwise(bounds[by_time:])))
    ]


def _at_random(count: int, number: int, held_out: bool, keys: Array) -> Array:
    # Scrambled twice, so that the folds are independent of a held-out share.
    mixed = scrambled(scrambled((keys + 1).astype(np.uint64))) >> np.uint64(32)
    return (mixed % np.uint64(count) == number) == held_out


def _between(low: float, high: float, inside: bool, keys: Array) -> Array:
    return ((low <= keys) & (keys < high)) == inside


def _keys(source: Source, job: Job) -> tuple[Array, Array]:
    """The distinct split keys of a sample of the rows in use, and how many rows have each."""
    work = partial(_some_keys, _KEYS_KEPT / source.rows)
    keys, rows = np.unique(source.reduce(work, np.append, job), return_counts=True)
    if keys.size < 2:
        one = "time, to the hour" if source.split_by == "time" else "group"
        raise InputError(f"{source.name} has only one {one}. Split it by another column.")
    return keys, rows


def _cuts(keys: Array, rows: Array, shares: list[float]) -> list[float]:
    """The keys before which these shares of the rows lie, as nearly as leaves no part empty."""
    before, places = rows.cumsum()[:-1] / rows.sum(), [0]
    for left, share in zip(range(len(shares), 0, -1), shares, strict=True):
        nearest = 1 + int(np.abs(before - share).argmin())
        places.append(min(max(nearest, places[-1] + 1), keys.size - left))
    return keys[places[1:]].tolist()


def _some_keys(rate: float, source: Source, job: Job) -> Array:
    found = [
        window.split_keys()[window.is_used() & (draws(window.row_numbers(), 1) < rate)]
        for window in label_windows(source, None, job)
    ]
    return np.concatenate(found)


def _count(source: Source, job: Job) -> int:
    return sum(int(each.is_used().sum()) for each in label_windows(source, None, job))

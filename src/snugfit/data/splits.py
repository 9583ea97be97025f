"""Held-out shares and folds. Each is a rule on the rows' split keys, and copies no data.

A row's split key is its time or its group if the `Dataset` names one, and otherwise its number.
"""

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

_TIMES_KEPT = 2**17  # to find quantiles from


class Fold(NamedTuple):
    train: Counts
    test: Counts


def draws(keys: Array, purpose: int) -> Array:
    """Numbers from 0 to 1. Those of each purpose from 1 up are independent of a held-out share."""
    mixed = scrambled((keys + 1).astype(np.uint64))
    return (scrambled(mixed + np.uint64(2 * purpose)) >> np.uint64(11)) * 2.0**-53


def settle_share(source: Source, job: Job) -> None:
    """Find the time at which a split falls, and count the rows of a split by time or by group."""
    if not (source.share and source.split_by):
        return
    if source.split_by == "time":
        share, source.share = source.share, None
        (source.first_held_out,) = _time_cuts(source, [1 - share.held_out], job)
        source.share = share
    source.used_rows = source.reduce(_count, operator.add, job)
    if not 0 < source.used_rows < source.rows:
        raise InputError(
            f"{source.name} has too few {source.split_by}s to split. Hold out another share."
        )


def folds_in(source: Source, count: int, job: Job) -> list[Fold]:
    """By time, each fold trains on all that came before its rows, and the last is listed first."""
    if count < 2:
        raise InputError(f"Cross-validation needs 2 folds or more, not {count}.")
    if source.split_by != "time":
        sides = (partial(_at_random, count, k) for k in range(count))
        return [Fold(partial(side, False), partial(side, True)) for side in sides]
    cuts = _time_cuts(source, [k / (count + 1) for k in range(1, count + 1)], job)
    if len(set(cuts)) < count:
        raise InputError(f"{source.name} has too few times for {count} folds. Use fewer.")
    spans = reversed(list(zip(cuts, [*cuts[1:], np.inf], strict=True)))
    return [Fold(partial(_between, -np.inf, a), partial(_between, a, b)) for a, b in spans]


def _at_random(count: int, number: int, held_out: bool, keys: Array) -> Array:
    # Scrambled twice, so that the folds are independent of a held-out share.
    mixed = scrambled(scrambled((keys + 1).astype(np.uint64))) >> np.uint64(32)
    return (mixed % np.uint64(count) == number) == held_out


def _between(low: float, high: float, keys: Array) -> Array:
    return (low <= keys) & (keys < high)


def _time_cuts(source: Source, shares: list[float], job: Job) -> list[float]:
    """The times before which these shares of the rows lie, as nearly as ties allow."""
    work = partial(_some_times, _TIMES_KEPT / source.rows)
    times, counts = np.unique(source.reduce(work, np.append, job), return_counts=True)
    if times.size < 2:
        raise InputError(f"All the rows of {source.name} have one time. Name another column.")
    before = counts.cumsum()[:-1] / counts.sum()
    return [float(times[1 + np.abs(before - share).argmin()]) for share in shares]


def _some_times(rate: float, source: Source, job: Job) -> Array:
    found = [
        window.split_keys()[window.is_used() & (draws(window.row_numbers(), 1) < rate)]
        for window in label_windows(source, None, job)
    ]
    return np.concatenate(found)


def _count(source: Source, job: Job) -> int:
    return sum(int(each.is_used().sum()) for each in label_windows(source, None, job))

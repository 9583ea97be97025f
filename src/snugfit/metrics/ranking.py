"""The area under the ROC curve, from scores that arrive sorted and in pieces."""

import math
from collections.abc import Iterable

import numpy as np

from snugfit.memory.arrays import Array

_SIGN_BIT = np.uint64(2**63)


def rank_keys(scores: Array, positive: Array) -> Array:
    """Integers that sort as the scores do. The class takes the place of a score's last bit."""
    bits = (scores + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    ordered = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    return ordered >> 1 << 1 | positive


def auc(ascending_keys: Iterable[Array]) -> float:
    """The chance that a positive row outscores a negative one, a tie counting half."""
    wins = 0.0
    negatives = positives = 0
    last_score, negatives_below_last = None, 0  # a run of ties may cross into the next piece
    for keys in ascending_keys:
        scores, positive = keys >> 1, (keys & 1).astype(bool)
        before = negatives + np.cumsum(~positive) - ~positive
        below = before[np.searchsorted(scores, scores)]
        below[scores == last_score] = negatives_below_last
        # Among ties the negatives sort first, so `before` counts them and `below` does not.
        wins += float((before + below)[positive].sum()) / 2
        last_score, negatives_below_last = scores[-1], below[-1]
        positives += int(positive.sum())
        negatives += int((~positive).sum())
    return wins / (positives * negatives) if positives and negatives else math.nan

"""The area under the ROC curve, from scores that arrive sorted and in pieces."""

import math
from collections.abc import Iterable

import numpy as np

from snugfit.memory.arrays import Array

_SIGN_BIT = np.uint64(2**63)


def rank_keys(scores: Array, positive: Array, weights: Array | None = None) -> Array:
    """Keys that sort as the scores do, and among ties put the negative rows first.

    They are integers, with the class in place of a score's last bit. With weights they are complex
    numbers, which sort by their real parts and then by their imaginary ones.
    """
    if weights is not None:
        return scores + 1j * np.where(positive, weights, -weights)
    bits = (scores + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    ordered = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    return ordered >> 1 << 1 | positive


def unpacked(keys: Array) -> tuple[Array, Array, Array]:
    """Values that sort as the scores do, and each row's weight as a negative and as a positive."""
    if keys.dtype.kind == "c":
        return keys.real, np.maximum(-keys.imag, 0), np.maximum(keys.imag, 0)
    positive = (keys & 1).astype(float)
    return keys >> 1, 1 - positive, positive


def auc(ascending_keys: Iterable[Array]) -> float:
    """The chance that a positive row outscores a negative one, a tie counting half."""
    wins = negatives = positives = 0.0
    last_score, negatives_below_last = None, 0.0  # a run of ties may cross into the next piece
    for scores, negative, positive in map(unpacked, ascending_keys):
        before = negatives + np.cumsum(negative) - negative
        below = before[np.searchsorted(scores, scores)]
        below[scores == last_score] = negatives_below_last
        # Among ties the negatives sort first, so `before` counts them and `below` does not.
        wins += float(((before + below) * positive).sum()) / 2
        last_score, negatives_below_last = scores[-1], below[-1]
        positives, negatives = positives + float(positive.sum()), negatives + float(negative.sum())
    return wins / (positives * negatives) if positives and negatives else math.nan

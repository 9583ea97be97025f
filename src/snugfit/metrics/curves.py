"""The ROC and calibration curves, gathered in bounded memory while an evaluation streams by."""

from collections.abc import Iterable, Iterator

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.metrics.ranking import unpacked

ROC_POINTS = 200
CALIBRATION_BINS = 20


class Curves:
    def __init__(self) -> None:
        # Each bin's rows, weight, predicted positives and true positives.
        self._bins = np.zeros((4, CALIBRATION_BINS))
        self._below = [(0.0, 0.0)]  # the weights of the negatives and positives under a threshold

    def add_probabilities(
        self, predicted: Array, positive: Array, weights: Array | float = 1.0
    ) -> None:
        bins = np.minimum(predicted * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        weighted = (weights * each for each in (np.ones(bins.size), predicted, positive))
        for total, terms in zip(self._bins, (None, *weighted), strict=True):
            total += np.bincount(bins, terms, CALIBRATION_BINS)

    def watch(self, ascending_keys: Iterable[Array], rows: int) -> Iterator[Array]:
        """Pass on pieces of `rank_keys`, noting thresholds spread evenly over the rows."""
        step, seen, noted, last_score = max(1, rows // ROC_POINTS), 0, 0, None
        totals = np.zeros((2, 1))
        for keys in ascending_keys:
            scores, *weights = unpacked(keys)
            changes = np.flatnonzero(np.append(scores[0] != last_score, scores[1:] != scores[:-1]))
            before = np.hstack([totals, weights]).cumsum(axis=1)
            stretches = (seen + changes) // step
            self._below += zip(
                *before[:, changes[np.diff(stretches, prepend=noted) > 0]].tolist(), strict=True
            )
            seen, noted, last_score = seen + keys.size, stretches.max(initial=noted), scores[-1]
            totals = before[:, -1:]
            yield keys
        self._below.append((totals[0].item(), totals[1].item()))

    @property
    def roc(self) -> list[tuple[float, float]]:
        """False and true positive rates, from (1, 1) down. Empty if a class is absent."""
        negatives, positives = self._below[-1]
        if not (negatives and positives):
            return []
        return [(1 - n / negatives, 1 - p / positives) for n, p in self._below]

    @property
    def calibration(self) -> list[tuple[float, float, int]]:
        """For each bin in use: the mean probability, the share of positives, and the rows."""
        return [
            (mean / weight, true / weight, int(rows))
            for rows, weight, mean, true in self._bins.T.tolist()
            if weight
        ]

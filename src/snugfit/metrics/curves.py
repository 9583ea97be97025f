"""The ROC and calibration curves, gathered in bounded memory while an evaluation streams by."""

from collections.abc import Iterable, Iterator

import numpy as np

from snugfit.memory.arrays import Array

ROC_POINTS = 200
CALIBRATION_BINS = 20


class Curves:
    def __init__(self) -> None:
        self._bins = np.zeros((3, CALIBRATION_BINS))  # rows, predicted positives, true positives
        self._below: list[tuple[int, int]] = [(0, 0)]  # negatives and positives under a threshold

    def add_probabilities(self, predicted: Array, positive: Array) -> None:
        bins = np.minimum(predicted * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        for total, weights in zip(self._bins, (None, predicted, positive), strict=True):
            total += np.bincount(bins, weights, CALIBRATION_BINS)

    def watch(self, ascending_keys: Iterable[Array], rows: int) -> Iterator[Array]:
        """Pass on pieces of `rank_keys`, noting thresholds spread evenly over the rows."""
        step, seen, positives, last_score = max(1, rows // ROC_POINTS), 0, 0, None
        for keys in ascending_keys:
            scores, positive = keys >> 1, (keys & 1).astype(bool)
            changes = np.flatnonzero(np.append(scores[0] != last_score, scores[1:] != scores[:-1]))
            before = positives + np.cumsum(positive) - positive
            stretches = (seen + changes) // step
            is_new = np.diff(stretches, prepend=sum(self._below[-1]) // step) > 0
            for at in changes[is_new].tolist():
                self._below.append((seen + at - int(before[at]), int(before[at])))
            seen, last_score = seen + keys.size, scores[-1]
            positives += int(positive.sum())
            yield keys
        self._below.append((seen - positives, positives))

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
            (mean / rows, true / rows, int(rows))
            for rows, mean, true in self._bins.T.tolist()
            if rows
        ]

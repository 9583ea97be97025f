"""Data drift: which columns of new data differ from the training data, by their encoded rows."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from snugfit.data.encoding.encoders import Hashed, OneHot, Standardised
from snugfit.data.encoding.schema import Baseline, Encoding
from snugfit.data.names import quoted
from snugfit.memory.arrays import Array

LEAST_ROWS = 20
COUNTED_ENTRIES = 500_000  # past about so many, the shares come from a sample of the rows
_AT_ONCE = 2**17
_ENTRY_BYTES = 48  # of the temporaries in `DriftCounts.add`
COUNTING_BYTES = _ENTRY_BYTES * _AT_ONCE
_LEAST_CHANGE, _STANDARD_ERRORS = 0.05, 4
_ROUNDING = 1e-3  # of a number's size, which float16 may have moved it by
_MOST_WARNINGS = 10

Finding = dict[str, Any]  # the column, what has moved, its share of the rows, and training's


class DriftCounts:
    """For each field of new data, how many rows are missing, unseen or out of range."""

    def __init__(
        self, encoding: Encoding, weights: Array | None = None, arrivals: Sequence[int] = ()
    ) -> None:
        """A hashed level whose bucket has none of the `weights` counts as unseen.

        `arrivals` has the field of each known level that a refresh has numbered after all fields.
        """
        self._arrivals = np.array(arrivals, int)
        encoders, self._starts = encoding.encoders, np.array(encoding.starts)
        self._weights, self._entries_so_far = weights, 0.0
        self._missing_features = self._starts[:-1] + [each.missing_feature for each in encoders]
        self._is_number = np.array([isinstance(each, Standardised) for each in encoders])
        self._ranges = np.array(list(map(_range_of, encoders, encoding.baselines))).T
        self.rows = self.squared_weights = 0.0  # of the sample, for its effective size
        self.entries, self.missing, self.weightless, self.outside = np.zeros((4, len(encoders)))
        self.lows, self.highs = np.full((2, len(encoders)), [[np.inf], [-np.inf]])

    def add(self, rows: tuple[Array, Any, Array | None], share: float = 1.0) -> None:
        """Up to a `share` of the rows are counted, and ever fewer of later ones, each for more."""
        offsets, indices, values = rows
        size, entries = offsets.size - 1, int(offsets[-1]) + 1
        self._entries_so_far += share * entries
        share *= min(COUNTED_ENTRIES / self._entries_so_far, _AT_ONCE / (share * entries), 1)
        taken = math.ceil(size * share)
        indices = indices[: offsets[taken]]
        values = np.ones(indices.size) if values is None else values[: indices.size]
        is_known = indices < self._starts[-1] + self._arrivals.size
        indices, values = indices[is_known], values[is_known]
        fields = self._starts.searchsorted(indices, "right") - 1
        is_later = indices >= self._starts[-1]
        fields[is_later] = self._arrivals[indices[is_later] - self._starts[-1]]

        def count(which: Array | slice) -> Array:
            return np.bincount(fields[which], minlength=self.missing.size) * (size / max(1, taken))

        self.rows += size
        self.squared_weights += size * size / max(1, taken)
        self.entries += count(slice(None))
        self.missing += count(is_null := indices == self._missing_features[fields])
        if self._weights is not None:
            self.weightless += count((self._weights[indices] == 0) & ~is_null)
        numbers = np.flatnonzero(self._is_number[fields] & ~is_null)
        own, values = fields[numbers], values[numbers]
        is_outside = (values < self._ranges[0, own]) | (values > self._ranges[1, own])
        self.outside += count(numbers[is_outside])
        np.minimum.at(self.lows, own, values)
        np.maximum.at(self.highs, own, values)

    def plus(self, other: Self) -> Self:
        for name in ("rows", "squared_weights", "entries", "missing", "weightless", "outside"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.lows = np.minimum(self.lows, other.lows)
        self.highs = np.maximum(self.highs, other.highs)
        return self

    def findings(self, encoding: Encoding) -> list[Finding]:
        """The significant drifts, the largest first."""
        found, counted = [], self.rows**2 / max(1, self.squared_weights)
        for k, (field, encoder, usual) in enumerate(
            zip(encoding.fields, encoding.encoders, encoding.baselines, strict=True)
        ):
            moves = [
                ("missing", self.missing[k], usual.missing),
                ("out of range", self.outside[k], 0),
            ]
            if isinstance(encoder, OneHot):
                moves.append(("unseen", self.rows - self.entries[k], usual.unseen))
            elif isinstance(encoder, Hashed) and not encoder.words:
                moves.append(("unseen", self.weightless[k], usual.unseen))
            for kind, count, expected in moves if self.rows >= LEAST_ROWS else ():
                share = float(count / self.rows)
                either_way = kind == "missing" and usual.rows
                change = abs(share - expected) if either_way else share - expected
                samples = (share, counted), (expected, usual.rows or COUNTED_ENTRIES)
                if change > _LEAST_CHANGE and _deviance(*samples) > _STANDARD_ERRORS**2:
                    facts = {"column": field.name, "kind": kind, "share": share}
                    facts["training_share"] = float(expected) if usual.rows else None
                    found.append((change, facts))
        return [facts for _, facts in sorted(found, key=lambda each: -each[0])]


def warnings_of(findings: list[Finding], encoding: Encoding, is_refresh: bool = False) -> list[str]:
    usual = dict(zip((field.name for field in encoding.fields), encoding.baselines, strict=True))
    found = [_warning(x, usual[x["column"]], is_refresh) for x in findings[:_MOST_WARNINGS]]
    more = len(findings) - _MOST_WARNINGS
    return found + [f"There are {more:,} smaller drifts, which `evaluate` lists."] * (more > 0)


def _warning(finding: Finding, usual: Baseline, is_refresh: bool) -> str:
    start = f"In {finding['share']:.0%} of the rows, column {quoted(finding['column'])}"
    if finding["kind"] == "unseen" and is_refresh:
        return f"{start} has a new level. Check that it is written as in the earlier files."
    if finding["kind"] == "unseen":
        return (
            f"{start} has a value that the model has not seen, which adds nothing. Check that it "
            "is written as in training, or refresh the model."
        )
    if finding["kind"] == "missing":
        before = f"{usual.missing:.0%}" if usual.rows else "less than half"
        return f"{start} is missing, against {before} in training."
    assert usual.range is not None
    low, high = usual.range
    return f"{start} lies outside its range in training, {low:.6g} to {high:.6g}. Check its unit."


def _range_of(encoder: Any, usual: Baseline) -> tuple[float, float]:
    """A number's range in training, standardised and widened for rounding."""
    if not usual.range:
        return -math.inf, math.inf
    low, high = ((each - encoder.mean) / encoder.scale for each in usual.range)
    return low - _ROUNDING * abs(low), high + _ROUNDING * abs(high)


def _deviance(*samples: tuple[float, float]) -> float:
    """The G statistic, for whether these shares, each of so many rows, come from one."""
    pooled = sum(share * rows for share, rows in samples) / sum(rows for _, rows in samples)
    return 2 * sum(
        rows * own * math.log(own / max(common, 1e-300))
        for share, rows in samples
        for own, common in ((share, pooled), (1 - share, 1 - pooled))
        if own > 0
    )

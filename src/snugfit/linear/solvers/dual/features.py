"""The features that occur, sorted into tiers by how often their weights must be updated."""

from typing import NamedTuple, Self

import numpy as np

from snugfit.execution.columns import FeatureMoments
from snugfit.linear.backends.batch_weights import TieredFeatures
from snugfit.linear.objective.penalty import pieces
from snugfit.memory.arrays import Array

# A feature waits for about so many rows between updates. From 2 to 32 take the same passes on the
# click log, and at 8 the updates are a tenth of the work.
_ROWS_PER_UPDATE = 8
SORTING_BYTES = 24  # for each feature that occurs
_FIRST = np.zeros(1, "u4")  # stands in where none does
_CHUNK = 256  # features that a thread takes at a time
_LEAST_NORM = 1e-4  # of the uncentred one. Without an intercept, a constant needs a metric too


class Occurring(NamedTuple):
    """From the most frequent to the least, by octaves. Dense features stay in their order."""

    rows: float
    columns: Array
    counts: Array
    means: Array
    norms: Array  # about those rounded means, and rounded up

    @classmethod
    @np.errstate(over="ignore")  # such a fit fails its first pass, and takes another route
    def of(cls, found: FeatureMoments, fit_intercept: bool) -> Self:
        columns = np.flatnonzero(found.counts).astype("u4") if found.counts.any() else _FIRST
        octaves = np.frexp(found.counts[columns].astype("f4"))[1].astype(np.int8)
        columns = columns[np.argsort(-octaves, kind="stable")]
        made = cls(found.rows, columns, *(np.empty(columns.size, "f4") for _ in range(3)))
        for part in pieces(columns.size):
            counts, means, norms = (each[columns[part]] for each in found[1:])
            # An intercept leaves a constant feature no weight.
            slack = 2.0**-23 * (norms > 0) if fit_intercept else _LEAST_NORM
            squares = norms * norms * (1 + 2.0**-21) + found.rows * slack**2 * means * means
            made.counts[part], made.means[part] = np.maximum(counts, 1), means
            made.norms[part] = np.sqrt(squares)
        return made

    def in_tiers(self, batches: int) -> TieredFeatures:
        last = batches.bit_length() - 1
        tiers = (last + int(np.log2(_ROWS_PER_UPDATE)) - np.frexp(self.counts)[1]).clip(0, last)
        ends = np.searchsorted(tiers, np.arange(last + 1), "right")
        starts = [np.arange(a, b, _CHUNK) for a, b in zip([0, *ends], ends, strict=False)]
        counts = [each.size for each in starts]
        chunks, numbers = np.append(np.concatenate(starts), tiers.size), np.arange(last + 1)
        return TieredFeatures(
            self.columns, self.means, self.norms, chunks, numbers.repeat(counts), np.cumsum(counts)
        )

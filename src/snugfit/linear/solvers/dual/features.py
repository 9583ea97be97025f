"""The features that occur, sorted into tiers by how often their weights must be updated."""

from typing import NamedTuple, Self

import numpy as np

from snugfit.execution.columns import Moments
from snugfit.linear.backends.batches import Features
from snugfit.memory.arrays import Array

# A feature waits for about so many rows between updates. From 2 to 32 take the same passes on the
# click log, and at 8 the updates are a tenth of the work.
_ROWS_PER_UPDATE = 8
_CHUNK = 256  # features that a thread takes at a time
_LEAST_NORM = 1e-4  # of the uncentred one. Without an intercept, a constant needs a metric too


class Occurring(NamedTuple):
    """In the order of their columns."""

    rows: float
    columns: Array
    counts: Array
    means: Array
    norms: Array  # about those rounded means, and rounded up

    @classmethod
    @np.errstate(over="ignore")  # such a fit fails its first pass, and takes another route
    def of(cls, found: Moments, fit_intercept: bool) -> Self:
        """With an intercept, a constant feature's weight is 0."""
        used = (found.norms > 0) | ((found.means != 0) & (not fit_intercept))
        columns = np.flatnonzero(used)
        means, norms = found.means[columns], found.norms[columns]
        slack = 2.0**-23 if fit_intercept else _LEAST_NORM
        norms = np.sqrt(norms * norms * (1 + 2.0**-21) + found.rows * slack**2 * means * means)
        counts = found.counts[columns]
        return cls(
            found.rows, columns.astype("u4"), *(x.astype("f4") for x in (counts, means, norms))
        )

    def in_tiers(self, batches: int) -> Features:
        last = batches.bit_length() - 1
        tiers = (np.frexp(_ROWS_PER_UPDATE * batches / self.counts)[1] - 1).clip(0, last)
        order = np.argsort(tiers := tiers.astype(np.uint8), kind="stable")
        ends = np.searchsorted(tiers[order], np.arange(last + 1), "right")
        starts = [np.arange(a, b, _CHUNK) for a, b in zip([0, *ends], ends, strict=False)]
        counts = [each.size for each in starts]
        return Features(
            *(each[order] for each in (self.columns, self.means, self.norms)),
            np.append(np.concatenate(starts), order.size),
            np.repeat(np.arange(last + 1), counts),
            np.cumsum(counts),
        )

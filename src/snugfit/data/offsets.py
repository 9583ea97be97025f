"""The offset of a generalised linear model, which is absorbed into the targets and the weights."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

if TYPE_CHECKING:
    from snugfit.data.rows import Rows


class Offset(NamedTuple):
    """A known term in each row's score, and where to find it.

    With the identity link, an offset o is taken from the target.

    With the log link, a Tweedie deviance of power p at y and exp(s + o) is exp((2 - p) o) times
    that at y exp(-o) and exp(s).
    """

    power: float | None  # None is the identity link
    entry: int = 0  # the place in each of a table's rows of the entry that holds it
    values: Array | None = None  # or else the caller's, by row

    def of(self, rows: "Rows", count: int) -> Array | float:
        return 1.0 if rows.values is None else rows.values[self.entries(rows, count)]

    def entries(self, rows: "Rows", count: int) -> Array:
        return rows.offsets[:count].astype(np.int64) + self.entry

    @np.errstate(over="ignore", invalid="ignore")  # which the labels' moments then show
    def absorb(self, offsets: Array, targets: Array, weights: Array) -> None:
        if self.power is None:
            targets -= offsets
        else:
            targets *= np.exp(-offsets)
            weights *= np.exp((2 - self.power) * offsets)

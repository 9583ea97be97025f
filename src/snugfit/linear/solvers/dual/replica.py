"""One task's state in mini-batch dual ascent. Every shard keeps an identical copy beside its rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from snugfit.execution.shard import Shard
from snugfit.linear.backends.batches import SCALARS, TABLE, TIER, Constants, Features, Model
from snugfit.linear.objective.certificate import Piece
from snugfit.linear.objective.penalty import pieces
from snugfit.memory.arrays import Array

COLUMN_BYTES, THREAD_COLUMN_BYTES = TABLE.itemsize, 8
FEATURE_BYTES = 8 + 3 * 4 + 8  # of one that occurs
VECTORS = ("frozen", "change", "correlations", "slopes", "last")  # all that a checkpoint needs


class Iterate(NamedTuple):
    """Weights, and the sums of the duals that go with them."""

    coef: Array
    intercept: float
    correlations: Array | None = None  # C Σ a x. None for duals of 0
    total: float = 0.0  # C Σ a


class Replica:
    def __init__(self, given: Constants, features: Features, columns: int, threads: int) -> None:
        self.given, self.features, count = given, features, features.columns.size
        self.model = Model(
            np.zeros(columns, TABLE),
            np.zeros((threads, columns + 1)),
            np.zeros(count),
            *np.zeros((3, count), np.float32),
            np.zeros(count + 1),
            np.zeros((features.chunk_tiers.size, 8)),
            np.zeros(threads, SCALARS),
            np.zeros((threads, features.due.size), TIER),
        )
        self.cleared = np.zeros(threads, bool)  # whose sums are at their offsets

    def move_to(self, iterate: Iterate) -> None:
        model, columns = self.model, self.features.columns
        model.scalars[:] = iterate.intercept, iterate.total, 0.0
        model.tiers["multiplier"] = 0
        if iterate.correlations is None:
            return
        for part in pieces(columns.size):
            own = columns[part]
            coef, correlations = iterate.coef[own], iterate.correlations[own]
            model.table["frozen"][own], model.table["change"][own] = coef, 0
            model.correlations[part], model.last[part] = correlations, 0
            resting = correlations.clip(self.given.low, self.given.high)
            model.slopes[part] = np.where(coef == 0, resting, np.copysign(np.inf, coef))

    def iterate(self) -> Iterate:
        table, slopes = self.model.table, self.vector("slopes")
        coef = table["frozen"] + table["change"]
        coef[~np.isinf(slopes) | (np.sign(slopes) != np.sign(coef))] = 0
        intercept, total, _ = self.model.scalars[0].tolist()
        return Iterate(coef, intercept, self.vector("correlations"), total)

    def vector(self, name: str) -> Array:
        """One of `VECTORS`, by column."""
        if name in ("frozen", "change"):
            return np.ascontiguousarray(self.model.table[name])
        values = getattr(self.model, name)
        out = np.zeros(self.model.table.size, values.dtype)
        out[self.features.columns] = values
        return out

    def set_vector(self, name: str, values: Array) -> None:
        if name in ("frozen", "change"):
            self.model.table[name] = values
        else:
            getattr(self.model, name)[:] = values[self.features.columns]

    def controls(self) -> list[Any]:
        return [self.model.scalars[0].tolist(), self.model.tiers[0].tolist()]

    def set_controls(self, scalars: list[float], tiers: list[list[float]]) -> None:
        """Those of other tiers, as under another limit, are of no use."""
        if len(tiers) == self.features.due.size:
            self.model.scalars[:], self.model.tiers[:] = tuple(scalars), list(map(tuple, tiers))
        else:
            self.model.scalars[:] = (*scalars[:2], 0.0)

    def over_pieces(
        self, shard: Shard, total: float, rounding: float, work: Callable[[Piece], float]
    ) -> list[float]:
        """For the certificate. `rounding` is that of v, for a feature whose uncentred norm is 1."""
        features, model, given = self.features, self.model, self.given

        @np.errstate(all="ignore")
        def on(part: slice) -> float:
            means, norms = features.means[part].astype(float), features.norms[part].astype(float)
            coef, centred = model.table["frozen"][features.columns[part]], model.correlations[part]
            if given.fit_intercept:
                centred = centred - total * means
            errors = rounding * (norms + math.sqrt(given.rows) * np.abs(means))
            return work(Piece(coef[:, None], centred[:, None], norms, errors[:, None]))

        return shard.map(on, list(pieces(features.columns.size)))

"""One task's state in mini-batch dual ascent. Every shard keeps a copy beside its rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from snugfit.execution.shard import Shard
from snugfit.linear.backends.batch_weights import (
    SCALARS,
    TABLE,
    TIER,
    AscentState,
    Constants,
    TieredFeatures,
)
from snugfit.linear.objective.certificate import FeatureSlice
from snugfit.linear.objective.penalty import pieces
from snugfit.memory.arrays import Array

FEATURE_BYTES, THREAD_FEATURE_BYTES = TABLE.itemsize + 8 + 4 * 4, 8
VECTORS = ("frozen", "change", "correlations", "slopes", "last", "moves")  # for a checkpoint


class Iterate(NamedTuple):
    """Weights, and the sums of the duals that go with them, in the order of `TieredFeatures`."""

    coef: Array
    intercept: float
    correlations: Array | None = None  # C Σ a x. None for duals of 0
    total: float = 0.0  # C Σ a


class Replica:
    def __init__(self, given: Constants, features: TieredFeatures, threads: int) -> None:
        self.given, self.features, count = given, features, features.columns.size
        self.model = AscentState(
            np.zeros(count, TABLE),
            np.zeros((threads, count + 1)),
            np.zeros(count),
            np.zeros(count, np.float32),
            np.zeros(count, np.float32),
            np.zeros(count, np.float32),
            np.zeros(count, np.float32),
            np.zeros((features.chunk_tiers.size, 8)),
            np.zeros(0, np.float32),
            np.zeros(threads, SCALARS),
            np.zeros((threads, features.due.size), TIER),
        )
        self.cleared = np.zeros(threads, bool)  # whose sums are at their offsets

    def on_the_host(self) -> Self:
        """Passes ask this of any replica, since a GPU's has to fetch its state first."""
        return self

    def move_to(self, iterate: Iterate) -> None:
        model, (coef, intercept, correlations, total) = self.model, iterate
        model.scalars[:], model.tiers["multiplier"] = (intercept, total, 0.0, intercept), 0
        if correlations is not None:
            coef = coef * (self.features.norms > 0)  # batches never move such a weight
            model.table["frozen"], model.table["change"] = coef, 0
            model.correlations[:], model.last[:] = correlations, 0
            np.clip(correlations, self.given.low, self.given.high, out=model.slopes)
            np.copysign(np.inf, coef, out=model.slopes, where=coef != 0)

    def defer(self, parts: Array) -> None:
        """For the next pass, as `AscentState.deferred` describes."""
        self.model = self.model._replace(deferred=parts)
        self.model.scalars["total"] -= parts[0]
        self.model.correlations[:] -= parts[1:]

    def end_pass(self) -> None:
        model = self.model
        if not model.deferred.size:
            return
        self.model = model._replace(deferred=np.zeros(0, np.float32))
        model.tiers["theta"] = 0  # they were for that pass alone
        if self.given.low == self.given.high:
            # It began about as near the optimum as its noise has left it, so midway is nearer.
            model.table["change"] /= 2
            model.scalars["intercept"] = (model.scalars["intercept"] + self.given.intercept) / 2

    def iterate(self) -> Iterate:
        intercept, total, *_ = self.model.scalars[0].tolist()
        frozen, change = self.model.table["frozen"], self.model.table["change"]
        coef = (frozen + change) * (change != -frozen.astype(np.float32))
        return Iterate(coef, intercept, self.model.correlations.copy(), total)

    def frozen(self) -> Iterate:
        return Iterate(self.model.table["frozen"].copy(), self.given.intercept)

    def freeze(self, iterate: Iterate) -> None:
        """Make these the weights to certify and to go on from, with sums that were found anew."""
        model, self.given = self.model, self.given._replace(intercept=iterate.intercept)
        model.table["frozen"], model.table["change"] = iterate.coef, 0
        model.scalars["intercept"], model.scalars["total"] = iterate.intercept, iterate.total
        model.correlations[:] = iterate.correlations

    def recentre(self, on_the_weights: bool) -> None:
        """Centre the L1 penalty on the live weights, or else on 0 again."""
        model, table = self.model, self.model.table
        # In float32, so that a weight can rest exactly on its centre.
        np.add(table["frozen"], table["change"], out=model.centres, dtype=np.float32)
        table["frozen"], table["change"], model.moves[:] = model.centres, 0, 0
        model.centres[:] *= on_the_weights

    def vector(self, name: str) -> Array:
        """A field of the model or of its table."""
        return self.model.table[name] if name in (TABLE.names or ()) else getattr(self.model, name)

    def set_vector(self, name: str, values: Array) -> None:
        self.vector(name)[:] = values

    def controls(self) -> list[Any]:
        return [self.model.scalars[0].tolist(), self.model.tiers[0].tolist()]

    def set_controls(self, scalars: list[float], tiers: list[list[float]]) -> None:
        """Those of other tiers, as under another limit, are of no use."""
        if len(tiers) == self.features.due.size:
            self.model.scalars[:], self.model.tiers[:] = tuple(scalars), list(map(tuple, tiers))
        else:
            self.model.scalars[:] = (*scalars[:2], 0.0, scalars[3])

    def over_pieces(
        self, shard: Shard, total: float, rounding: float, work: Callable[[FeatureSlice], float]
    ) -> list[float]:
        """For the certificate. `rounding` is that of v, for a feature whose uncentred norm is 1."""
        features, model, given = self.features, self.model, self.given

        @np.errstate(all="ignore")
        def on(part: slice) -> float:
            means, norms = features.means[part].astype(float), features.norms[part].astype(float)
            coef, centred = model.table["frozen"][part], model.correlations[part]
            if given.fit_intercept:
                centred = centred - total * means
            centred = centred * (norms > 0)
            errors = rounding * (norms + math.sqrt(given.rows) * np.abs(means))
            return work(FeatureSlice(coef[:, None], centred[:, None], norms, errors[:, None]))

        return shard.map(on, list(pieces(features.columns.size)))

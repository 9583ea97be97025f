"""The weights of mini-batch dual ascent, and their update after a batch.

All rows of a batch step against the same weights. A proximal term keeps them from overshooting
together. Its metric is θ h (diag(‖x_j - mean_j‖²) + n mean meanᵀ), where h is a row's curvature,
and its centre follows the weights. With v = C Σ a x and g a slope of the L1 penalty, a batch does

    (l2 + metric) Δw + Δg = Δv + (v - g - l2 w) / batches.

Features are in tiers by how often they occur, and tier t is updated after every 2ᵗ batches. So a
batch costs no more than its entries, however many features there are.
"""

from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import ONE
from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import shrink
from snugfit.runtime.kernels import exact, inlined, kernel
from snugfit.runtime.reproducible import offset_for, plus_terms
from snugfit.runtime.team import meet, team_size

# What a row reads of a feature, in one cache line: the weight that the pass certifies, the live
# weight's change from that, and the root of the weight's response to v.
TABLE = np.dtype([("frozen", "f8"), ("change", "f4"), ("response", "f4")])
# `total` is C Σ a. `multiplier` is the force of the metric's rank-one term along the mean.
# `earlier` is the intercept before the last extrapolation.
SCALARS = np.dtype([(name, "f8") for name in ("intercept", "total", "multiplier", "earlier")])
# `multiplier` is as of the tier's last update. The rest are running sums of products of its
# successive changes, in the metric.
TIER = np.dtype([(name, "f8") for name in ("theta", "multiplier", "now", "across", "before")])

# Successive changes that are this anticorrelated are an overshoot, and θ rises to stop it.
OVERSHOOT, MOST_RISE = 0.7, 8.0
SAMPLES = 64  # of changes, that the correlation is taken over
# Times a row's own response, for the rest of its batch. 1.2 swings on tf-idf, and 2 adds passes.
SAFETY = 1.5
RESTING = 0.45  # scales the response's root for a weight at 0, which a batch may or may not move
DAMPING = 4.0  # times l2. A weight whose proximal term is weaker than that needs no momentum


class TieredFeatures(NamedTuple):
    """Those that occur, from the most frequent tier to the least, cut into chunks within tiers.

    Rows are renumbered to match, which keeps the frequent ones together in the CPU's cache.
    """

    columns: Array
    means: Array
    norms: Array  # about their means. 0 keeps a weight at 0
    chunks: Array  # bounds
    chunk_tiers: Array
    due: Array  # how many chunks the tiers up to each have


class AscentState(NamedTuple):
    """One task's state."""

    table: Array
    sums: Array  # for each thread: the change of C Σ a, and then Δv. Thread 0's get the totals
    correlations: Array  # v
    slopes: Array  # g for a weight at its centre, and otherwise infinity with its side's sign
    centres: Array  # of the L1 penalty, which are 0 until it is recentred
    last: Array  # each weight's latest change
    moves: Array  # each weight's change since the last extrapolation
    partial: Array  # sums over each chunk
    # Empty, or the parts of C Σ a and of v that this pass adds evenly. They are taken out before it
    # if the rows' steps are expected to cancel them, so that the weights need not move for either.
    deferred: Array
    scalars: Array  # each thread keeps a copy of these two
    tiers: Array


class Constants(NamedTuple):
    C: float
    l2: float
    low: float  # between these, v leaves a weight at 0
    high: float
    fit_intercept: bool
    rows: float
    curvature: float  # h
    step_norm: float  # a bound on ‖C Δa‖ between two updates of a feature
    batches: int
    least_response: float = 0.0  # of a row's score to its own step
    margin: float = 0.0  # times a feature's squared norm: how far inside `low` and `high` v aims
    intercept: float = 0.0  # that the pass certifies


@inlined
def _zone(given: Constants, norm: float) -> tuple[float, float]:
    share = 1 - min(given.margin * norm * norm, 0.9)
    return share * given.low, share * given.high


@exact
def _weight(entry: Any, centre: float) -> float:
    """The live weight, less the L1 penalty's centre."""
    frozen = entry.frozen - centre
    return 0.0 if entry.change == np.float32(-frozen) else frozen + entry.change


@inlined
def _offset(given: Constants, mean: float, norm: float) -> float:
    return offset_for(given.step_norm * (norm + np.sqrt(given.rows) * abs(mean)))


@inlined
def _span(features: TieredFeatures, chunk: int) -> Any:
    return range(np.uint64(features.chunks[chunk]), np.uint64(features.chunks[chunk + 1]))


@kernel
def begin(
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    momentum: float,
    barrier: Array,
    thread: int,
) -> None:
    """Freeze the weights for a pass to certify.

    Unless `momentum` is negative, the live weights then repeat up to that share of their `moves`.
    """
    threads, tiers = team_size(barrier), model.tiers[thread]
    for chunk in range(thread, features.chunk_tiers.size, threads):
        theta = tiers[features.chunk_tiers[chunk]].theta
        for k in _span(features, chunk):
            entry, slope, centre = model.table[k], model.slopes[k], model.centres[k]
            mean, norm = np.float64(features.means[k]), np.float64(features.norms[k])
            if norm == 0:
                continue
            weight, proximal = _weight(entry, centre), theta * given.curvature * norm * norm
            low, high = _zone(given, norm)
            model.moves[k] += centre + weight - entry.frozen
            entry.frozen, new = centre + weight, weight
            if momentum >= 0:
                new += momentum * model.moves[k] * proximal / (proximal + DAMPING * given.l2)
                if low < high and weight * new <= 0:  # an L1 penalty stops a weight at 0
                    new = 0.0
                model.moves[k] = 0
            model.slopes[k] = new * np.inf if new else min(max(slope, low), high)
            entry.change = new - weight
            # Rows are not centred, so a feature's square counts only as far as it varies.
            root = norm / np.sqrt((norm * norm + given.rows * mean * mean) * (proximal + given.l2))
            entry.response = root * (RESTING if (weight == 0) & (low < high) else 1.0)
    meet(barrier, thread)


@kernel
def clear_sums(given: Constants, features: TieredFeatures, sums: Array) -> None:
    for k in range(features.columns.size):
        sums[k + 1] = _offset(given, features.means[k], features.norms[k])
    sums[0] = _offset(given, 1.0, 0.0)


@inlined
def _take(sums: Array, place: Any, offset: float, threads: int) -> None:
    total = plus_terms(0.0, sums[0, place], offset)
    for other in range(1, threads):
        total, sums[other, place] = plus_terms(total, sums[other, place], offset), offset
    sums[0, place] = total


@inlined
def collect(
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    top: int,
    threads: int,
    thread: int,
) -> None:
    """Total all the threads' sums of this thread's chunks."""
    if thread == 0:
        _take(model.sums, 0, _offset(given, 1.0, 0.0), threads)
    for chunk in range(thread, features.due[top], threads):
        for k in _span(features, chunk):
            offset = _offset(given, features.means[k], features.norms[k])
            _take(model.sums, k + ONE, offset, threads)


@inlined
def update(
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    top: int,
    barrier: Array,
    thread: int,
) -> bool:
    """Move the weights of the tiers up to `top` by the totals. False if the team has stopped."""
    _force(given, features, model, top, team_size(barrier), thread)
    if not meet(barrier, thread):
        return False
    along = _along_mean(given, features, model, top, thread)
    _apply(given, features, model, along, top, team_size(barrier), thread)
    if not meet(barrier, thread):
        return False
    _adapt(given, features, model, along, top, thread)
    return True


@inlined
def _force(
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    top: int,
    threads: int,
    thread: int,
) -> None:
    """Turn the totals into (l2 + diagonal) w + g as it would be, were the multiplier to stay."""
    totals = model.sums[0, 1:]
    if thread == 0:
        model.partial[0, 6], model.sums[0, 0] = model.sums[0, 0], _offset(given, 1.0, 0.0)
        model.partial[0, 6] += model.deferred[0] / given.batches if model.deferred.size else 0.0
    for chunk in range(thread, features.due[top], threads):
        number = features.chunk_tiers[chunk]
        tier, pace = model.tiers[thread, number], (1 << number) / given.batches
        lag, moved, yielding = model.scalars[thread].multiplier - tier.multiplier, 0.0, 0.0
        scale = tier.theta * given.curvature
        for k in _span(features, chunk):
            mean, norm = np.float64(features.means[k]), np.float64(features.norms[k])
            proximal, (low, high) = scale * norm * norm, _zone(given, norm)
            weight = _weight(model.table[k], model.centres[k])
            slope, change = min(max(model.slopes[k], low), high), totals[k]
            change += pace * model.deferred[k + ONE] if model.deferred.size else 0.0
            model.correlations[k] = correlation = model.correlations[k] + change
            force = correlation - slope - given.l2 * weight
            level = weight * (proximal + given.l2) + slope + change + pace * force - mean * lag
            totals[k] = level
            if not given.fit_intercept:
                beyond, rate = shrink(level, low, high), _rate(proximal + given.l2, norm)
                moved += mean * (beyond * rate - weight)
                yielding += mean * mean * rate * ((beyond != 0) | (weight != 0) | (low == high))
        model.partial[chunk, 0], model.partial[chunk, 1] = moved, yielding


@inlined
def _rate(curvature: float, norm: float) -> float:
    return 1 / curvature if norm > 0 else 0.0


@inlined
def _along_mean(
    given: Constants, features: TieredFeatures, model: AscentState, top: int, thread: int
) -> Any:
    """The multiplier's change, and the rank-one term's weight."""
    scalars = model.scalars[thread]
    proximal = model.tiers[thread, 0].theta * given.curvature * given.rows
    scalars.total += model.partial[0, 6]
    if given.fit_intercept:
        return model.partial[0, 6] + scalars.total / given.batches, proximal
    moved = yielding = 0.0
    for chunk in range(features.due[top]):
        moved, yielding = moved + model.partial[chunk, 0], yielding + model.partial[chunk, 1]
    return proximal * moved / (1 + proximal * yielding), proximal


@inlined
def _apply(
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    along: tuple[float, float],
    top: int,
    threads: int,
    thread: int,
) -> None:
    totals = model.sums[0, 1:]
    for chunk in range(thread, features.due[top], threads):
        scale = model.tiers[thread, features.chunk_tiers[chunk]].theta * given.curvature
        moved = now = across = before = 0.0
        for k in _span(features, chunk):
            mean, norm = np.float64(features.means[k]), np.float64(features.norms[k])
            curvature, (low, high) = scale * norm * norm + given.l2, _zone(given, norm)
            entry, level = model.table[k], totals[k] - mean * along[0]
            centre, last = model.centres[k], model.last[k]
            old = _weight(entry, centre)
            new = shrink(level, low, high) * _rate(curvature, norm)
            model.slopes[k] = level if new == 0 else new * np.inf
            entry.change, change = new - (entry.frozen - centre), new - old
            model.last[k], totals[k] = change, _offset(given, mean, norm)
            if low < high and (new == 0) != (old == 0):
                entry.response *= RESTING if new == 0 else 1 / RESTING
            moved, now = moved + mean * change, now + curvature * change * change
            across, before = across + curvature * change * last, before + curvature * last * last
        sums = model.partial[chunk]
        sums[2], sums[3], sums[4], sums[5] = moved, now, across, before


@inlined
def _adapt(
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    along: tuple[float, float],
    top: int,
    thread: int,
) -> None:
    """Move the intercept, and raise the θ of a tier that overshoots."""
    scalars, moved, first = model.scalars[thread], 0.0, 0
    scalars.multiplier += along[0]
    for number in range(top + 1):
        tier, end = model.tiers[thread, number], features.due[number]
        kept = max(0.0, 1 - (features.chunks[end] - features.chunks[first]) / SAMPLES)
        now, across, before = kept * tier.now, kept * tier.across, kept * tier.before
        for chunk in range(first, end):
            sums = model.partial[chunk]
            moved, now = moved + sums[2], now + sums[3]
            across, before = across + sums[4], before + sums[5]
        if -across > OVERSHOOT * np.sqrt(now) * np.sqrt(before) and -across > OVERSHOOT * before:
            tier.theta *= min(-across / before / OVERSHOOT, MOST_RISE)
            across /= 2  # or the same evidence would raise it again
        tier.now, tier.across, tier.before = now, across, before
        tier.multiplier, first = scalars.multiplier, end
    if given.fit_intercept:
        scalars.intercept += along[0] / along[1] - moved

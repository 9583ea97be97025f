"""The kernel of mini-batch dual ascent. docs/method.md explains the method.

All rows of a batch step against the same weights. A proximal term keeps them from overshooting
together. Its metric is θ h (diag(‖x_j - mean_j‖²) + n mean meanᵀ), where h is a row's curvature,
and its centre follows the weights. With v = C Σ a x and g a slope of the L1 penalty, a batch does

    (l2 + metric) Δw + Δg = Δv + (v - g - l2 w) / batches.

Features are in tiers by how often they occur, and tier t is updated after every 2ᵗ batches. So a
batch costs no more than its entries, however many features there are.
"""

from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import ONE, Rows, column_of, prefetch_entries, value_of
from snugfit.execution.sweep import Share
from snugfit.linear.backends.ascent import Batch
from snugfit.linear.objective.loss import step
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel, prefetch
from snugfit.runtime.reproducible import offset_for, plus_terms, untied
from snugfit.runtime.team import meet, team_size

# What a row reads of a feature, in one cache line: the weight that the pass certifies, the live
# weight's change from that, and the root of the weight's response to v.
TABLE = np.dtype([("frozen", "f8"), ("change", "f4"), ("response", "f4")])
# `total` is C Σ a. `multiplier` is the force of the metric's rank-one term along the mean.
SCALARS = np.dtype([("intercept", "f8"), ("total", "f8"), ("multiplier", "f8")])
# `multiplier` is as of the tier's last update. The rest are running sums of products of its
# successive changes, in the metric.
TIER = np.dtype([(name, "f8") for name in ("theta", "multiplier", "now", "across", "before")])

# How many rows, or features, ahead each load is asked for.
_ROW_AHEAD, _ENTRIES_AHEAD, _TABLE_AHEAD, _FEATURES_AHEAD = 12, 6, 2, 16
# Successive changes that are this anticorrelated are an overshoot, and θ rises to stop it.
_OVERSHOOT, _MOST_RISE = 0.7, 8.0
_SAMPLES = 64  # of changes, that the correlation is taken over
_RESTING_RESPONSE = 0.2  # of a weight at 0, which a batch may or may not move


class Features(NamedTuple):
    """Those that occur, from the most frequent tier to the least, cut into chunks within tiers."""

    columns: Array
    means: Array
    norms: Array  # about their means
    chunks: Array  # bounds
    chunk_tiers: Array
    due: Array  # how many chunks the tiers up to each have


class Model(NamedTuple):
    """One task's state."""

    table: Array  # by column
    sums: Array  # of Δv: for each thread, by column, and then that of C Σ a
    correlations: Array  # v. From here on they are in the order of `Features`
    slopes: Array  # g for a weight at 0, and otherwise infinity with the weight's sign
    last: Array  # each weight's latest change
    momentum: Array  # how far the centre runs ahead in this pass
    change: Array  # that of C Σ a, and then Δv
    partial: Array  # sums over each chunk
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
    crowding: float
    share: float
    margin: float = 0.0  # times a feature's squared norm: how far inside `low` and `high` v aims
    intercept: float = 0.0  # that the pass certifies


@inlined
def _zone(given: Constants, norm: float) -> tuple[float, float]:
    share = 1 - min(given.margin * norm * norm, 0.9)
    return share * given.low, share * given.high


@inlined
def _weight(entry: Any, slope: float) -> float:
    weight = entry.frozen + entry.change
    return weight if slope * weight == np.inf else 0.0


@inlined
def _offset(given: Constants, mean: float, norm: float) -> float:
    return offset_for(given.step_norm * (norm + np.sqrt(given.rows) * abs(mean)))


@inlined
def _response(given: Constants, mean: float, norm: float, stiff: float, rests: bool) -> float:
    """Rows are not centred, so a feature's square counts only as far as it varies."""
    varying = norm * norm / (norm * norm + given.rows * mean * mean)
    return np.sqrt(varying * (_RESTING_RESPONSE if rests else 1.0) / stiff)


@kernel
def begin(
    given: Constants, features: Features, model: Model, momentum: float, barrier: Array, thread: int
) -> None:
    """Freeze the weights for a pass to certify. The centre gets up to `momentum` / θ of their last
    pass's change, if they are still driven that way.
    """
    threads, tiers = team_size(barrier), model.tiers[thread]
    for chunk in range(thread, features.chunk_tiers.size, threads):
        theta = tiers[features.chunk_tiers[chunk]].theta
        for k in range(features.chunks[chunk], features.chunks[chunk + 1]):
            entry, slope = model.table[features.columns[k]], model.slopes[k]
            mean, norm = np.float64(features.means[k]), np.float64(features.norms[k])
            weight, held = _weight(entry, slope), theta * given.curvature * norm * norm
            low, high = _zone(given, norm)
            force = model.correlations[k] - min(max(slope, low), high) - given.l2 * weight
            moved, share = weight - entry.frozen, held / (held + 4 * given.l2)
            drives = force * moved > 0 and weight != 0
            model.momentum[k] = min(1.0, momentum / theta) * share * moved * drives
            entry.frozen, entry.change = weight, 0
            rests = weight == 0 and low < high
            entry.response = _response(given, mean, norm, held + given.l2, rests)
    meet(barrier, thread)


@kernel
def clear_sums(given: Constants, features: Features, sums: Array) -> None:
    for k in range(features.columns.size):
        sums[features.columns[k]] = _offset(given, features.means[k], features.norms[k])
    sums[-1] = _offset(given, 1.0, 0.0)


@kernel
def advance(
    loss: Any,
    given: Constants,
    features: Features,
    model: Model,
    batch: Batch,
    scores: Array,
    share: Share,
    start: int,
    end: int,
) -> None:
    """See `Stepper.advance`. `scores` become those of the frozen weights."""
    barrier, thread = share.barrier, share.thread
    scratch = np.empty((2, batch.duals.size))
    for stage in range(start, end):
        number = stage // 2
        top = top_tier(number)
        if stage % 2 == 0:
            place = number - share.first_batch
            order = share.order[share.bounds[place] : share.bounds[place + 1]]
            _score(batch, order, model.table, scores, scratch)
            _step(loss, given, batch, order, model.scalars[thread].intercept, scores, scratch)
            _scatter(batch.rows, order, scratch[0], model.sums[thread])
            if not meet(barrier, thread):
                return
            _collect(given, features, model, top, team_size(barrier), thread)
        else:
            _force(given, features, model, top, team_size(barrier), thread)
            if not meet(barrier, thread):
                return
            along = _along_mean(given, features, model, top, thread)
            _apply(given, features, model, along, top, team_size(barrier), thread)
            if not meet(barrier, thread):
                return
            _adapt(given, features, model, along, top, thread)


@inlined
def top_tier(batch: int) -> int:
    """The last of the tiers that are updated after this batch."""
    tier = 0
    while batch >> tier & 1:
        tier += 1
    return tier


@inlined
def _prefetch_columns(rows: Rows, indices: Array | None, row: Any, array: Array) -> None:
    if indices is not None:
        for entry in range(rows.offsets[row], rows.offsets[row + ONE]):
            prefetch(array, np.uint64(indices[entry]))


@inlined
def _score(batch: Batch, order: Array, table: Array, scores: Array, out: Array) -> None:
    """Each row's frozen score, and in `out` the live one's change and its response to the row."""
    rows = batch.rows
    for place in range(order.size):
        if place + _ROW_AHEAD < order.size:
            prefetch(rows.offsets, np.uint64(order[place + _ROW_AHEAD]))
            prefetch_entries(rows, np.uint64(order[place + _ENTRIES_AHEAD]))
            _prefetch_columns(rows, rows.indices, np.uint64(order[place + _TABLE_AHEAD]), table)
        row = np.uint64(order[place])
        start, frozen, change, response = rows.offsets[row], 0.0, 0.0, 0.0
        for entry in range(start, rows.offsets[row + ONE]):
            value, found = (
                value_of(rows.values, entry),
                table[column_of(rows.indices, entry, start)],
            )
            frozen += value * found.frozen
            change += value * found.change
            response += (value * found.response) ** 2
        scores[row], out[0, place], out[1, place] = frozen, change, response


@inlined
def _step(
    loss: Any,
    given: Constants,
    batch: Batch,
    order: Array,
    intercept: float,
    scores: Array,
    scratch: Array,
) -> None:
    """Update the duals, and leave C u Δa in the first row of `scratch`."""
    for place in range(order.size):
        row = np.uint64(order[place])
        cost, old = given.C * batch.weights[row], batch.duals[row]
        if cost == 0:
            scores[row] = scratch[0, place] = 0
            continue
        score = scores[row] + scratch[0, place] + intercept
        new = step(loss, batch.targets[row], score, old, given.share * cost * scratch[1, place])
        batch.duals[row], scratch[0, place] = new, cost * (new - old)
        scores[row] += given.intercept


@inlined
def _term(values: Array | None, entry: Any, scale: float) -> float:
    return scale if values is None else untied(scale * values[entry])


@inlined
def _scatter(rows: Rows, order: Array, scales: Array, sums: Array) -> None:
    for place in range(order.size):
        if place + _ENTRIES_AHEAD < order.size:
            if scales[place + _ENTRIES_AHEAD] != 0:
                prefetch_entries(rows, np.uint64(order[place + _ENTRIES_AHEAD]))
            if scales[place + _TABLE_AHEAD] != 0:
                _prefetch_columns(rows, rows.indices, np.uint64(order[place + _TABLE_AHEAD]), sums)
        if scales[place] != 0:
            row, scale = np.uint64(order[place]), untied(scales[place])
            start = rows.offsets[row]
            sums[sums.size - 1] += scale
            for entry in range(start, rows.offsets[row + ONE]):
                sums[column_of(rows.indices, entry, start)] += _term(rows.values, entry, scale)


@inlined
def _take(sums: Array, column: Any, offset: float, threads: int) -> float:
    total = 0.0
    for other in range(threads):
        total = plus_terms(total, sums[other, column], offset)
        sums[other, column] = offset
    return total


@inlined
def _collect(
    given: Constants, features: Features, model: Model, top: int, threads: int, thread: int
) -> None:
    """Move all the threads' sums of this thread's chunks into `change`."""
    columns, sums = features.columns, model.sums
    if thread == 0:
        model.change[0] = _take(sums, sums.shape[1] - 1, _offset(given, 1.0, 0.0), threads)
    for chunk in range(thread, features.due[top], threads):
        start, end = features.chunks[chunk], features.chunks[chunk + 1]
        for k in range(start, end):
            if k + _FEATURES_AHEAD < end:
                prefetch(model.table, np.uint64(columns[k + _FEATURES_AHEAD]))
                for other in range(threads):
                    prefetch(sums[other], np.uint64(columns[k + _FEATURES_AHEAD]))
            offset = _offset(given, features.means[k], features.norms[k])
            model.change[k + 1] = _take(sums, columns[k], offset, threads)


@inlined
def _force(
    given: Constants, features: Features, model: Model, top: int, threads: int, thread: int
) -> None:
    """Turn `change` into (l2 + diagonal) w + g as it would be, were the multiplier to stay."""
    for chunk in range(thread, features.due[top], threads):
        number = features.chunk_tiers[chunk]
        tier, pace = model.tiers[thread, number], (1 << number) / given.batches
        lag, moved, yielding = model.scalars[thread].multiplier - tier.multiplier, 0.0, 0.0
        for k in range(features.chunks[chunk], features.chunks[chunk + 1]):
            mean, norm = np.float64(features.means[k]), np.float64(features.norms[k])
            held, (low, high) = tier.theta * given.curvature * norm * norm, _zone(given, norm)
            weight = _weight(model.table[features.columns[k]], model.slopes[k])
            slope, change = min(max(model.slopes[k], low), high), model.change[k + 1]
            model.correlations[k] += change
            force = model.correlations[k] - slope - given.l2 * weight + held * model.momentum[k]
            level = weight * (held + given.l2) + slope + change + pace * force - mean * lag
            model.change[k + 1], beyond = level, level - min(max(level, low), high)
            rate = 1 / (held + given.l2)
            moved += mean * (beyond * rate - weight)
            yielding += mean * mean * rate * (beyond != 0 or low == high)
        model.partial[chunk, 0], model.partial[chunk, 1] = moved, yielding


@inlined
def _along_mean(given: Constants, features: Features, model: Model, top: int, thread: int) -> Any:
    """The multiplier's change, and the rank-one term's weight."""
    scalars = model.scalars[thread]
    held = model.tiers[thread, 0].theta * given.curvature * given.rows
    scalars.total += model.change[0]
    if given.fit_intercept:
        return model.change[0] + scalars.total / given.batches, held
    moved = yielding = 0.0
    for chunk in range(features.due[top]):
        moved, yielding = moved + model.partial[chunk, 0], yielding + model.partial[chunk, 1]
    return held * moved / (1 + held * yielding), held


@inlined
def _apply(
    given: Constants,
    features: Features,
    model: Model,
    along: tuple[float, float],
    top: int,
    threads: int,
    thread: int,
) -> None:
    for chunk in range(thread, features.due[top], threads):
        theta = model.tiers[thread, features.chunk_tiers[chunk]].theta
        moved = now = across = before = 0.0
        for k in range(features.chunks[chunk], features.chunks[chunk + 1]):
            mean, norm = np.float64(features.means[k]), np.float64(features.norms[k])
            stiff, (low, high) = (
                theta * given.curvature * norm * norm + given.l2,
                _zone(given, norm),
            )
            entry, level = model.table[features.columns[k]], model.change[k + 1] - mean * along[0]
            beyond = level - min(max(level, low), high)
            change, last = beyond / stiff - _weight(entry, model.slopes[k]), model.last[k]
            model.slopes[k] = level if beyond == 0 else beyond * np.inf
            entry.change, model.last[k] = beyond / stiff - entry.frozen, change
            entry.response = _response(given, mean, norm, stiff, beyond == 0 and low < high)
            moved, now = moved + mean * change, now + stiff * change * change
            across, before = across + stiff * change * last, before + stiff * last * last
        sums = model.partial[chunk]
        sums[2], sums[3], sums[4], sums[5] = moved, now, across, before


@inlined
def _adapt(
    given: Constants,
    features: Features,
    model: Model,
    along: tuple[float, float],
    top: int,
    thread: int,
) -> None:
    """Move the intercept, and raise the θ of a tier that overshoots."""
    scalars, moved, first = model.scalars[thread], 0.0, 0
    scalars.multiplier += along[0]
    for number in range(top + 1):
        tier, end = model.tiers[thread, number], features.due[number]
        kept = max(0.0, 1 - (features.chunks[end] - features.chunks[first]) / _SAMPLES)
        now, across, before = kept * tier.now, kept * tier.across, kept * tier.before
        for chunk in range(first, end):
            sums = model.partial[chunk]
            moved, now = moved + sums[2], now + sums[3]
            across, before = across + sums[4], before + sums[5]
        if -across > _OVERSHOOT * np.sqrt(now) * np.sqrt(before) and -across > _OVERSHOOT * before:
            tier.theta *= min(-across / before / _OVERSHOOT, _MOST_RISE)
            across /= 2  # or the same evidence would raise it again
        tier.multiplier, tier.now, tier.across, tier.before = (
            scalars.multiplier,
            now,
            across,
            before,
        )
        first = end
    if given.fit_intercept:
        scalars.intercept += along[0] / along[1] - moved

"""Mini-batch dual ascent on the device. `backends/batch_weights.py` has the method and its formula.

Rows are scored and summed in float32. What is kept for each feature is in float64, which is little
of the work. No program reads what another of the same launch writes, and what they share is only
added to, so their order is free.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from snugfit.execution.gpu.chunks import entries, extents, rows_at, scrambled, sum_address
from snugfit.linear.backends import batch_weights
from snugfit.linear.backends.gpu.formulas import clip
from snugfit.linear.backends.gpu.losses import labels_of

# Places in a schedule's `given`.
GIVEN = tuple(map(tl.constexpr, range(10)))
COST, L2, LOW, HIGH, ROWS_IN_ALL, CURVATURE, LEAST_RESPONSE, MARGIN, MOMENTUM, SEED = GIVEN
# Rows of a schedule's `tiers`. `PACE` is the share of v - g - l2 w that an update takes up, and
# `KEPT` that of the running sums which it keeps.
TIERS = THETA, NOW, ACROSS, BEFORE, PACE, KEPT = tuple(map(tl.constexpr, range(6)))
MOST_TIERS = 32
# Places in a model's `scalars`. The first two are what scores with the frozen weights are shifted
# by. The next four are `batch_weights.SCALARS`, and each tier's multiplier follows the last.
_, FROZEN, INTERCEPT, TOTAL, MULTIPLIER, EARLIER, ALONG, MULTIPLIERS = map(tl.constexpr, range(8))
SUMS_START = 32  # in a model's `sums`, whose first is the change of C Σ a
PARTIALS = 6
_TIERS, _SUMS_START, _PARTIALS = map(tl.constexpr, (MOST_TIERS, SUMS_START, PARTIALS))
_SAFETY, _RESTING = tl.constexpr(batch_weights.SAFETY), tl.constexpr(batch_weights.RESTING)
_OVERSHOOT = tl.constexpr(batch_weights.OVERSHOOT)
_MOST_RISE = tl.constexpr(batch_weights.MOST_RISE)
_DAMPING = tl.constexpr(batch_weights.DAMPING)


class DeviceFeatures(NamedTuple):
    """As on the host, with chunks that one program takes."""

    columns: Any
    means: Any
    norms: Any
    chunks: Any
    chunk_tiers: Any
    ranks: Any  # each column's place among them. None for dense rows


class DeviceState(NamedTuple):
    table: Any  # what a row reads of a feature: its live weight, and the root of its response
    sums: Any  # Δv since each feature's last update, with copies for the hot ones
    frozen: Any  # the weights that the pass certifies, by column
    weights: Any  # live, and less their centres
    correlations: Any
    slopes: Any
    centres: Any
    last: Any
    moves: Any
    levels: Any  # between the two halves of an update, if there is no intercept
    partial: Any  # sums over each chunk
    scalars: Any


class SweepSchedule(NamedTuple):
    """What differs between a sweep of all the rows and one of a working set."""

    given: Any
    tiers: Any


@triton.jit(do_not_specialize=["count", "part", "parts", "hot", "copies"])
def step(
    chunk,
    count,
    counter,
    part,
    parts,
    view,
    duals,
    ranks,
    table,
    sums,
    scalars,
    given,
    hot,
    copies,
    LOSS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Update the duals of one part of `count` rows, or of as many as the `counter` has.

    The part has a random one of every `parts` consecutive rows.
    """
    if counter is not None:
        count = tl.load(counter).to(tl.int32)
    C, least = tl.load(given + COST).to(tl.float32), tl.load(given + LEAST_RESPONSE).to(tl.float32)
    seed = tl.load(given + SEED).to(tl.int64)
    intercept = tl.load(scalars + INTERCEPT).to(tl.float32)
    for top in range(
        tl.program_id(0) * ROWS, (count + parts - 1) // parts, tl.num_programs(0) * ROWS
    ):
        groups = top + tl.arange(0, ROWS)
        places = groups * parts + (scrambled(groups, seed) % parts + part) % parts
        real = places < count
        rows, numbers = rows_at(chunk, places, real)
        target, weight = labels_of(chunk, view, rows, numbers, real, tl.float32)
        used, cost = weight > 0, C * weight
        starts, lengths, longest = extents(chunk, rows, used)
        dots = tl.full((ROWS, LANES), 0, tl.float32)
        squares = tl.full((ROWS, LANES), 0, tl.float32)
        for lane in range(0, longest, LANES):
            values, columns, known = entries(chunk, starts, lengths, lane, LANES, tl.float32)
            k = (columns if ranks is None else tl.load(ranks + columns, known, 0)).to(tl.int64)
            dots += values * tl.load(table + 2 * k, known, 0)
            root = values * tl.load(table + 2 * k + 1, known, 0)
            squares += root * root
        response = tl.maximum(_SAFETY * tl.sum(squares, 1), least)
        old = tl.load(duals + numbers, used, 0)
        new = LOSS.step(LOSS, target, tl.sum(dots, 1) + intercept, old, cost * response)
        tl.debug_barrier()  # one thread may store what another loads
        tl.store(duals + numbers, new, used)
        scales = tl.where(used, cost * (new - old), 0)
        tl.atomic_add(sums, tl.sum(scales, 0), sem="relaxed")
        lengths = tl.where(scales != 0, lengths, 0)
        for lane in range(0, longest, LANES):
            values, columns, known = entries(chunk, starts, lengths, lane, LANES, tl.float32)
            terms = values * scales[:, None]
            if ranks is None:
                terms = tl.sum(terms, 0)[None, :]
                at = sum_address(columns, tl.program_id(0), hot, copies)
            else:
                at = sum_address(tl.load(ranks + columns, known, 0), groups[:, None], hot, copies)
            tl.atomic_add(sums + _SUMS_START + at, terms, known & (terms != 0), sem="relaxed")


@triton.jit
def _features_of(features, schedule, BLOCK: tl.constexpr):
    """This program's features: places, which move, tier, means, norms, metric, and dead zone."""
    chunk, given = tl.program_id(0), schedule.given
    k = tl.load(features.chunks + chunk) + tl.arange(0, BLOCK)
    real, tier = k < tl.load(features.chunks + chunk + 1), tl.load(features.chunk_tiers + chunk)
    mean = tl.load(features.means + k, real, 0).to(tl.float64)
    norm = tl.load(features.norms + k, real, 0).to(tl.float64)
    scale = tl.load(schedule.tiers + THETA * _TIERS + tier) * tl.load(given + CURVATURE)
    share = 1 - tl.minimum(tl.load(given + MARGIN) * norm * norm, 0.9)
    low, high = share * tl.load(given + LOW), share * tl.load(given + HIGH)
    return k, real, tier, mean, norm, scale * norm * norm, low, high


@triton.jit
def _publish(model, given, own, new, centre):
    """Store the live weights, and what rows read of them."""
    k, real, _tier, mean, norm, proximal, low, high = own
    # Rows are not centred, so a feature's square counts only as far as it varies.
    share = norm * norm / (norm * norm + tl.load(given + ROWS_IN_ALL) * mean * mean)
    root = tl.sqrt((share / (proximal + tl.load(given + L2))).to(tl.float32))
    root = tl.where(norm > 0, tl.where((new == 0) & (low < high), _RESTING * root, root), 0)
    tl.store(model.weights + k, new, real)
    tl.store(model.table + 2 * k, centre + new, real)
    tl.store(model.table + 2 * k + 1, root, real)


@triton.jit
def begin(features, model, schedule, FREEZE: tl.constexpr, BLOCK: tl.constexpr):
    """Make ready for batches under this schedule. `FREEZE` starts a pass, as on the host."""
    own, given = _features_of(features, schedule, BLOCK), schedule.given
    k, real, _tier, _mean, _norm, proximal, low, high = own
    new, centre = tl.load(model.weights + k, real, 0), tl.load(model.centres + k, real, 0)
    if FREEZE:
        weight, momentum = new, tl.load(given + MOMENTUM)
        frozen = model.frozen + tl.load(features.columns + k, real, 0)
        move = tl.load(model.moves + k, real, 0) + (centre + weight - tl.load(frozen, real, 0))
        push = tl.where(proximal > 0, proximal / (proximal + _DAMPING * tl.load(given + L2)), 0)
        new = weight + tl.maximum(momentum, 0) * move * push
        new = tl.where((low < high) & (weight * new <= 0), 0, new)  # L1 stops a weight at 0
        slope = tl.where(
            new == 0, clip(tl.load(model.slopes + k, real, 0), low, high), new * float("inf")
        )
        is_first, scalars = tl.program_id(0) == 0, model.scalars
        intercept = tl.load(scalars + INTERCEPT, is_first)
        earlier = tl.load(scalars + EARLIER, is_first)
        tl.debug_barrier()
        tl.store(frozen, centre + weight, real)
        tl.store(model.moves + k, tl.where(momentum >= 0, 0, move), real)
        tl.store(model.slopes + k, slope, real)
        tl.store(scalars + FROZEN, intercept, is_first)
        ahead = intercept + momentum * (intercept - earlier)
        tl.store(scalars + INTERCEPT, ahead, is_first & (momentum >= 0))
        tl.store(scalars + EARLIER, intercept, is_first & (momentum >= 0))
    _publish(model, given, own, new, centre)


@triton.jit(do_not_specialize=["hot", "copies"])
def update(
    features,
    model,
    schedule,
    hot,
    copies,
    FORCE: tl.constexpr,
    APPLY: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Move a chunk's weights by their sums. With an intercept, one launch does both halves."""
    own, given = _features_of(features, schedule, BLOCK), schedule.given
    k, real, tier, mean, norm, proximal, low, high = own
    l2 = tl.load(given + L2)
    scalars = model.scalars
    partial = model.partial + _PARTIALS * tl.program_id(0)
    old, curvature = tl.load(model.weights + k, real, 0), proximal + l2
    rate = tl.where(norm > 0, 1 / curvature, 0)
    if FORCE:
        change = _take(model.sums + _SUMS_START, k, real, hot, copies, COPIES).to(tl.float64)
        slope = clip(tl.load(model.slopes + k, real, 0), low, high)
        correlation = tl.load(model.correlations + k, real, 0) + change
        force = tl.load(schedule.tiers + PACE * _TIERS + tier) * (correlation - slope - l2 * old)
        lag = tl.load(scalars + MULTIPLIER) - tl.load(scalars + MULTIPLIERS + tier)
        level = old * curvature + slope + change + force - mean * lag
        tl.debug_barrier()
        tl.store(model.correlations + k, correlation, real)
    if not APPLY:
        beyond = level - clip(level, low, high)
        yields = (beyond != 0) | (old != 0) | (low == high)
        tl.store(model.levels + k, level, real)
        tl.store(partial, tl.sum(mean * (beyond * rate - old), 0))
        tl.store(partial + 1, tl.sum(tl.where(yields, mean * mean * rate, 0), 0))
    else:
        if FORCE:
            level -= mean * _along_with_intercept(model, schedule)
        else:
            level = tl.load(model.levels + k, real, 0) - mean * tl.load(scalars + ALONG)
        new = (level - clip(level, low, high)) * rate
        moved, last = new - old, tl.load(model.last + k, real, 0).to(tl.float64)
        centre = tl.load(model.centres + k, real, 0)
        tl.debug_barrier()
        tl.store(model.slopes + k, tl.where(new == 0, level, new * float("inf")), real)
        tl.store(model.last + k, moved, real)
        _publish(model, given, own, new, centre)
        kinds, left = tl.arange(0, 4)[:, None], curvature * tl.where(real, moved, 0)
        terms = tl.where(kinds == 0, (mean * moved)[None, :], (left * moved)[None, :])
        terms = tl.where(kinds == 2, (left * last)[None, :], terms)
        terms = tl.where(kinds == 3, (curvature * last * last)[None, :], terms)
        tl.store(partial + 2 + tl.arange(0, 4), tl.sum(terms, 1))


@triton.jit
def _take(sums, k, real, hot, copies, COPIES: tl.constexpr):
    """These features' sums, over all their copies, which are then 0 again."""
    last = sums + k + hot * (copies - 1)
    total = tl.load(last, real, 0)
    if COPIES > 1:  # noqa: SIM102  # only this condition is settled as it compiles
        if tl.min(k, 0) < hot:
            others = tl.arange(0, COPIES)[:, None]
            at = sums + k[None, :] + hot * others
            there = (real & (k < hot))[None, :] & (others < copies - 1)
            total += tl.sum(tl.load(at, there, 0), 0)
            tl.debug_barrier()
            tl.store(at, 0, there)
    tl.debug_barrier()
    tl.store(last, 0, real)
    return total


@triton.jit
def _along_with_intercept(model, schedule):
    """The multiplier's change."""
    change = tl.load(model.sums).to(tl.float64)
    return change + tl.load(schedule.tiers + PACE * _TIERS) * (
        tl.load(model.scalars + TOTAL) + change
    )


@triton.jit
def _weight_along_mean(schedule):
    given, theta = schedule.given, tl.load(schedule.tiers + THETA * _TIERS)
    return theta * tl.load(given + CURVATURE) * tl.load(given + ROWS_IN_ALL)


@triton.jit(do_not_specialize=["due"])
def along_mean(model, schedule, due, BLOCK: tl.constexpr):
    """The multiplier's change if there is no intercept, from `due` chunks. One program's work."""
    moved, yielding = tl.full((BLOCK,), 0, tl.float64), tl.full((BLOCK,), 0, tl.float64)
    for first in range(0, due, BLOCK):
        chunks = first + tl.arange(0, BLOCK)
        moved += tl.load(model.partial + _PARTIALS * chunks, chunks < due, 0)
        yielding += tl.load(model.partial + _PARTIALS * chunks + 1, chunks < due, 0)
    weight = _weight_along_mean(schedule)
    tl.store(model.scalars + ALONG, weight * tl.sum(moved, 0) / (1 + weight * tl.sum(yielding, 0)))


@triton.jit(do_not_specialize=["due", "top", "is_last"])
def adapt(
    features, model, schedule, due, top, is_last, FITS_INTERCEPT: tl.constexpr, BLOCK: tl.constexpr
):
    """Move the intercept, and raise the θ of a tier that overshoots. One program's work."""
    tiers, scalars = tl.arange(0, _TIERS), model.scalars
    is_due, at, kinds = tiers <= top, schedule.tiers + tiers, tl.arange(0, 4)[None, :]
    sums = tl.full((_TIERS, 4), 0, tl.float64)
    for first in range(0, due, BLOCK):
        chunks = first + tl.arange(0, BLOCK)
        found = tl.load(
            model.partial + _PARTIALS * chunks[:, None] + 2 + kinds, chunks[:, None] < due, 0
        )
        is_its = tl.load(features.chunk_tiers + chunks, chunks < due, -1)[None, :] == tiers[:, None]
        sums += tl.sum(tl.where(is_its[:, :, None], found[None, :, :], 0), 1)
    kept, theta = tl.load(at + KEPT * _TIERS), tl.load(at + THETA * _TIERS)
    now = kept * tl.load(at + NOW * _TIERS) + tl.sum(tl.where(kinds == 1, sums, 0), 1)
    across = kept * tl.load(at + ACROSS * _TIERS) + tl.sum(tl.where(kinds == 2, sums, 0), 1)
    before = kept * tl.load(at + BEFORE * _TIERS) + tl.sum(tl.where(kinds == 3, sums, 0), 1)
    overshoots = -across > _OVERSHOOT * tl.maximum(tl.sqrt(now) * tl.sqrt(before), before)
    theta *= tl.where(overshoots, tl.minimum(-across / before / _OVERSHOOT, _MOST_RISE), 1)
    intercept, along = tl.load(scalars + INTERCEPT), tl.load(scalars + ALONG)
    if FITS_INTERCEPT:
        along = _along_with_intercept(model, schedule)
        intercept += along / _weight_along_mean(schedule) - tl.sum(tl.where(kinds == 0, sums, 0))
    total = tl.load(scalars + TOTAL) + tl.load(model.sums)
    multiplier = tl.load(scalars + MULTIPLIER) + along
    seed = tl.load(schedule.given + SEED)
    tl.debug_barrier()  # every thread has loaded before one stores
    tl.store(at + THETA * _TIERS, theta, is_due)
    tl.store(at + NOW * _TIERS, now, is_due)
    tl.store(at + ACROSS * _TIERS, tl.where(overshoots, across / 2, across), is_due)
    tl.store(at + BEFORE * _TIERS, before, is_due)
    tl.store(scalars + MULTIPLIERS + tiers, multiplier, is_due)
    tl.store(scalars + MULTIPLIER, multiplier)
    tl.store(scalars + TOTAL, total)
    tl.store(scalars + INTERCEPT, intercept)
    tl.store(model.sums, 0)
    tl.store(schedule.given + SEED, (seed + 1234567891) % 2**31, is_last != 0)  # for a replay


@triton.jit(do_not_specialize=["count"])
def penalty_terms(
    features, frozen, correlations, count, given, total, error, share, out, BLOCK: tl.constexpr
):
    """Each program's part of what `certificate.certify` sums over the features, for a reply.

    That is the penalty, its gap at this `share` of the duals, the margin's cost, the slack, and the
    furthest reach. `total` is what the duals sum to, and `error` is from `certificate.balance`.
    """
    l2, low, high = tl.load(given + L2), tl.load(given + LOW), tl.load(given + HIGH)
    kinds, sums = tl.arange(0, 4)[:, None], tl.full((4, BLOCK), 0, tl.float64)
    reach = tl.full((BLOCK,), 0, tl.float64)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        k = first + tl.arange(0, BLOCK)
        real = k < count
        w = tl.load(frozen + tl.load(features.columns + k, real, 0), real, 0).to(tl.float64)
        norm = tl.load(features.norms + k, real, 0).to(tl.float64)
        v = tl.load(correlations + k, real, 0) - total * tl.load(features.means + k, real, 0).to(
            tl.float64
        )
        v, off, of_l1 = tl.where(norm > 0, v, 0), error * norm, high * tl.abs(w)
        reach = tl.maximum(reach, tl.where(low < -high, v, tl.abs(v)) + off)
        ends = share * (v[None, :] + tl.where(kinds == 0, -1, 1) * off[None, :])
        inside = clip(ends, low, high)
        beyond = ends - inside - l2 * w[None, :]
        gaps = (
            of_l1[None, :] - inside * w[None, :] + tl.where(l2 > 0, beyond * beyond / (2 * l2), 0)
        )
        terms = tl.where(kinds == 0, (of_l1 + l2 * w * w / 2)[None, :], tl.max(gaps, 0)[None, :])
        terms = tl.where(kinds == 2, (of_l1 * norm * norm)[None, :], terms)
        sums += tl.where(kinds == 3, tl.abs(of_l1 - w * v)[None, :], terms)
    tl.store(out + 5 * tl.program_id(0) + tl.arange(0, 4), tl.sum(sums, 1))
    tl.store(out + 5 * tl.program_id(0) + 4, tl.max(reach, 0))

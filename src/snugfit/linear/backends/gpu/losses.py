"""Kernels that turn rows' scores into their duals, and sum what the certificate needs of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from snugfit.execution.gpu.chunks import rows_at
from snugfit.linear.backends.gpu.formulas import clip, expm1, log1p
from snugfit.linear.objective import proximal

# Where a row's dual comes from: its loss's slope, storage, or one of the smoothings in `proximal`.
SLOPE, STORED, INTERIOR, PROXIMAL = map(tl.constexpr, range(4))
# Places in a task's `given`. The last says whether the smoothing's multipliers move in this pass.
GIVEN = COST, WIDTH, PROBE, MOVES = tuple(map(tl.constexpr, range(4)))
# A single score's sums: `group_sums`, then what smoothing adds to the losses, and their curvature.
SUMS = 12
_SUMS = tl.constexpr(SUMS)
_REACH, _TO_BOUNDARY = tl.constexpr(proximal.REACH), tl.constexpr(proximal.TO_BOUNDARY)
_IMMOVABLE = tl.constexpr(1e30)  # a curvature at which a step only makes a dual valid


class DeviceLabels(NamedTuple):
    """A view of the rows, on the device. Each is None where the view has none."""

    class_targets: Any
    class_weights: Any
    targets: Any  # these two have a number for each row of the shard
    counts: Any


class Scores(NamedTuple):
    """A matrix with a row for each place, and two numbers for each of its columns."""

    matrix: Any  # x·w on the way in, and C times the weighted duals on the way out
    shifts: Any  # what is taken from x·w, and then the intercept
    curvatures: Any = None  # for one task's scores only, like the next two. Weighted
    coupling: Any = None
    priorities: Any = None  # as `working_set.priorities` gives them


@triton.jit
def labels_of(chunk, view, rows, numbers, real, TYPE: tl.constexpr):
    """The rows' targets and weights."""
    targets = tl.load(chunk.labels + rows, real, 0)
    weights = (real if chunk.weights is None else tl.load(chunk.weights + rows, real, 0)).to(TYPE)
    if view.class_targets is not None:
        classes = targets.to(tl.int32)
        targets = tl.load(view.class_targets + classes, real, 0)
        if view.class_weights is not None:
            weights *= tl.load(view.class_weights + classes, real, 0).to(TYPE)
    if view.targets is not None:
        targets = tl.load(view.targets + numbers, real, 0)
    if view.counts is not None:
        weights *= tl.load(view.counts + numbers, real, 0).to(TYPE)
    return targets.to(TYPE), weights


@triton.jit(do_not_specialize=["first", "end", "columns", "column", "stride"])
def of_one_score(
    chunk,
    first,
    end,
    view,
    given,
    scores,
    columns,
    column,
    state,
    stride,
    sums,
    LOSS: tl.constexpr,
    SOURCE: tl.constexpr,
    ROWS: tl.constexpr,
):
    """`state` has the rows' duals, or the smoothing's vectors at this `stride` from each other."""
    TYPE: tl.constexpr = scores.matrix.dtype.element_ty
    C, width = tl.load(given + COST).to(TYPE), tl.load(given + WIDTH).to(TYPE)
    kept, moves = (1 - tl.load(given + PROBE)).to(TYPE), tl.load(given + MOVES) > 0
    offset, intercept = tl.load(scores.shifts + 2 * column), tl.load(scores.shifts + 2 * column + 1)
    kinds, totals = tl.arange(0, 16)[None, :], tl.full((ROWS, 16), 0, TYPE)
    for top in range(tl.program_id(0) * ROWS, end - first, tl.num_programs(0) * ROWS):
        own = top + tl.arange(0, ROWS)
        real, at = own < end - first, scores.matrix + own * columns + column
        rows, numbers = rows_at(chunk, first + own, real)
        target, weight = labels_of(chunk, view, rows, numbers, real, TYPE)
        used, cost = weight > 0, C * weight
        # The offset goes first and apart, so that the intercept keeps its digits.
        score = tl.where(used, tl.load(at, real, 0) - offset.to(TYPE) + intercept.to(TYPE), 0)
        value = LOSS.primal_value(LOSS, target, score)
        if SOURCE == STORED:
            dual, curvature, smoothed = tl.load(state + numbers, real, 0).to(TYPE), 0 * cost, value
            if tl.float64 == TYPE:  # it was valid for a target that was rounded
                dual = LOSS.step(LOSS, target, score, dual, curvature + _IMMOVABLE)
        elif SOURCE == PROXIMAL:
            row = target, score, width, moves
            dual, curvature, smoothed = _proximal(row, state + numbers, real, LOSS)
        else:
            dual, curvature, smoothed = LOSS.slopes(LOSS, target, score, width)
            if SOURCE == INTERIOR:
                row = target, score, width, moves
                curvature = _interior(row, state + numbers, stride.to(tl.int64), real, LOSS)
            else:
                smoothed = value
                if state is not None:
                    tl.store(state + numbers, tl.where(used, dual, 0), real)
        gap = (
            0 * cost
            if SOURCE == SLOPE
            else value - LOSS.dual_value(LOSS, target, dual) + dual * score
        )
        tl.debug_barrier()  # one thread may store what another loads
        tl.store(at, tl.where(used, cost * dual, 0), real)
        if scores.curvatures is not None:
            tl.store(scores.curvatures + own, tl.where(used, weight * curvature, 0), real)
        if scores.priorities is not None:
            slack = LOSS.slack(LOSS, target, score, dual)
            priority = tl.where(slack > 0, -slack, weight * tl.maximum(gap, 0))
            tl.store(scores.priorities + own, tl.where(used, priority, -float("inf")), real)
        if sums is not None:
            probed = value - LOSS.dual_value(LOSS, target, kept * dual) + kept * dual * score
            kind = kinds - tl.where(dual < 0, 5, 0)[:, None]
            terms = tl.where(kind == 0, gap[:, None], tl.where(kind == 1, probed[:, None], 0))
            terms = tl.where(kind == 2, value[:, None], tl.where(kind == 3, dual[:, None], terms))
            terms = tl.where(kind == 4, (cost * dual * dual)[:, None], terms)
            terms = cost[:, None] * tl.where(kinds == 10, (smoothed - value)[:, None], terms)
            terms = tl.where(kinds == 11, (weight * curvature)[:, None], terms)
            totals += tl.where(used[:, None], terms, 0)
    if sums is not None:
        found = tl.sum(totals, 0)[None, :].to(tl.float64)
        tl.atomic_add(sums + kinds, found, kinds < _SUMS, sem="relaxed")


@triton.jit
def _proximal(row, multipliers, real, LOSS: tl.constexpr):
    """See `proximal.proximal_slopes`."""
    target, score, width, moves = row
    centre, reach = tl.load(multipliers, real, 0).to(score.dtype), _REACH * width
    centre = tl.where(moves, LOSS.step(LOSS, target, score, centre, width), centre)
    tl.debug_barrier()
    tl.store(multipliers, centre, real)
    dual = LOSS.step(LOSS, target, score, centre, width)
    rise = LOSS.step(LOSS, target, score - reach, centre, width)
    rise -= LOSS.step(LOSS, target, score + reach, centre, width)
    held = width / 2 * (dual - centre) * (dual - centre)
    return dual, rise / (2 * reach), LOSS.dual_value(LOSS, target, dual) - dual * score - held


@triton.jit
def _interior(row, state, stride, real, LOSS: tl.constexpr):
    """The curvature, as in `proximal.interior_slopes`."""
    target, score, width, moves = row
    befores = LOSS.ramps(LOSS, target, tl.load(state, real, 0).to(score.dtype))
    ramps, total = LOSS.ramps(LOSS, target, score), 0 * width * target
    for k in tl.static_range(len(ramps)):
        old = tl.load(state + (k + 1) * stride, real, 0).to(score.dtype)
        p, curvature = LOSS.primal_dual_terms(befores[k], old, width)
        low = (1 - _TO_BOUNDARY) * old
        moved = clip(p + curvature * (ramps[k] - befores[k]), low, low + _TO_BOUNDARY)
        new = tl.where(
            moves, moved, tl.where(old == 0, LOSS.smoothed_ramp(ramps[k], width)[1], old)
        )
        tl.debug_barrier()
        tl.store(state + (k + 1) * stride, new, real)
        total += LOSS.primal_dual_terms(ramps[k], new, width)[1]
    tl.store(state, score, real)
    return total


@triton.jit(do_not_specialize=["first", "end", "columns", "column", "classes", "copies"])
def of_classes(
    chunk,
    first,
    end,
    view,
    given,
    scores,
    columns,
    column,
    classes,
    copies,
    sums,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """The multinomial loss. `sums` has `copies` of each class's sums, and its curvature."""
    TYPE: tl.constexpr = scores.matrix.dtype.element_ty
    C, lost = tl.load(given + COST).to(TYPE), tl.load(given + PROBE).to(TYPE)
    own, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CLASSES)[None, :]
    real = own < end - first
    rows, numbers = rows_at(chunk, first + own, real)
    target, weight = labels_of(chunk, view, rows, numbers, real, TYPE)
    there, used, cost = real[:, None] & (k < classes), weight > 0, C * weight
    at = scores.matrix + own[:, None] * columns + column + k
    shifts = scores.shifts + 2 * (column + k)
    score = tl.load(at, there, 0) - tl.load(shifts, k < classes, 0).to(TYPE)
    score = tl.where(used[:, None], score + tl.load(shifts + 1, k < classes, 0).to(TYPE), 0)
    score = tl.where(k < classes, score, -float("inf"))
    score -= tl.max(score, 1)[:, None]
    is_own, odds = k == target.to(tl.int32)[:, None], tl.exp(score)
    lag, others = -tl.sum(tl.where(is_own, score, 0), 1), tl.sum(tl.where(is_own, 0, odds), 1)
    whole = (others + tl.exp(-lag))[:, None]
    shares, rest = odds / whole, others[:, None] / whole  # 1 - p would lose a small rest
    duals = cost[:, None] * tl.where(is_own, rest, -shares)
    curvature = weight[:, None] * shares * tl.where(is_own, rest, 1 - shares)
    value = lag + log1p(others + expm1(-lag))
    missed = (lost - 1) * expm1(-value)
    probed = missed * log1p(-lost) + (1 - missed) * (log1p(-missed) + value)
    tl.debug_barrier()
    tl.store(at, duals, there)
    if scores.curvatures is not None:
        tl.store(scores.curvatures + own[:, None] * classes + k, curvature, there)
    if scores.coupling is not None:
        tl.store(
            scores.coupling + own[:, None] * classes + k, shares * tl.sqrt(weight)[:, None], there
        )
    out = sums + (own % copies * classes + target.to(tl.int32)) * (4 + 2 * classes)
    tl.atomic_add(out + 1, (cost * probed).to(tl.float64), used, sem="relaxed")
    tl.atomic_add(out + 2, (cost * value).to(tl.float64), used, sem="relaxed")
    tl.atomic_add(out + 3 + 2 * classes, tl.sum(curvature, 1).to(tl.float64), used, sem="relaxed")
    there &= used[:, None]
    tl.atomic_add(out[:, None] + 3 + k, duals.to(tl.float64), there, sem="relaxed")
    tl.atomic_add(
        out[:, None] + 3 + classes + k, (duals * duals).to(tl.float64), there, sem="relaxed"
    )

"""Accelerated proximal steps on all the columns of a working set at once.

With x a column, z its weight and Δ a change since the start, the device minimises

    Σ gradient Δz + penalty(z) + ½ Σ curvature (Σ Δz x)²,

where the last sum is over the rows. Only changes are summed, so float32's rounding shrinks as the
fit converges. Every column steps from the same point, as if its curvature were `crowding` times
its own. The step is kept only if the objective bends no more than that along it. No kernel reads
what another program of the same launch writes, and what they share is only added to.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from snugfit.linear.backends.gpu.formulas import clip

MOST_STEPS = 4096
_EASING, _LEAST_CROWDING, _TINY = tl.constexpr(0.9), tl.constexpr(0.5), tl.constexpr(1e-30)
_PATIENCE = tl.constexpr(128)  # steps without a gain, beside as many as the last gain took
_FINER = tl.constexpr(0.02**2)


class ColumnArrays(NamedTuple):
    data: Any  # a row for each slot
    slots: Any
    gradient: Any
    penalised: Any
    weights: Any
    velocities: Any  # the last change that was kept
    proposals: Any


class RowArrays(NamedTuple):
    curvatures: Any
    scores: Any  # their change
    velocities: Any
    proposals: Any  # the velocities, were the step kept
    slopes: Any  # their change, at the point that momentum leads to


class StepScalars(NamedTuple):
    """Single numbers. A slope here is the sum of squares of what a step removes of the gradient."""

    count: Any  # of the columns, and 0 once they are solved
    l1: Any
    l2: Any
    positive: Any
    target: Any  # as a share of the first slope
    full: Any  # with more nonzero weights it is finer, as a rough solution has a false support
    crowding: Any
    least_slope: Any
    steps: Any
    found_at: Any
    streak: Any  # steps since momentum last began
    momentum: Any
    kept: Any  # whether the last step was
    slope: Any
    first_slope: Any
    # Sums over a step:
    bend_alone: Any
    bend: Any
    onward: Any  # below 0 if the step turns against the momentum
    slope_sum: Any
    nonzero: Any


@triton.jit
def propose(columns, rows, state, height, COLUMNS: tl.constexpr, LANES: tl.constexpr):
    """Find each column's slope, step its weight, and add the change to the rows."""
    end, momentum = tl.load(state.count).to(tl.int32), tl.load(state.momentum)
    for first in range(tl.program_id(0) * COLUMNS, end, tl.num_programs(0) * COLUMNS):
        own = first + tl.arange(0, COLUMNS)
        real = own < end
        starts = columns.data + tl.load(columns.slots + own, real, 0).to(tl.int64)[:, None] * height
        dots = tl.full((COLUMNS, LANES), 0, tl.float32)
        squares = tl.full((COLUMNS, LANES), 0, tl.float32)
        for lane in range(0, height, LANES):
            at = lane + tl.arange(0, LANES)[None, :]
            values = tl.load(starts + at, real[:, None] & (at < height), 0)
            dots += values * tl.load(rows.slopes + at, at < height, 0)
            squares += values * values * tl.load(rows.curvatures + at, at < height, 0)
        slope = tl.load(columns.gradient + own, real, 0) + tl.sum(dots, 1)
        alone = tl.sum(squares, 1)
        old = tl.load(columns.weights + own, real, 0)
        penalised = tl.load(columns.penalised + own, real, 0)
        carried = momentum * tl.load(columns.velocities + own, real, 0)
        curvature, bound = tl.load(state.crowding) * alone, tl.load(state.l1) * penalised
        aim = curvature * (old + carried) - slope
        new = (aim - clip(aim, -bound, bound)) / (curvature + tl.load(state.l2) * penalised)
        new = tl.where(tl.load(state.positive) * penalised > 0, tl.maximum(new, 0), new)
        new = tl.where(curvature > _TINY, new, old + carried)
        tl.store(columns.proposals + own, new, real)
        change = new - old
        for lane in range(0, height, LANES):
            at = lane + tl.arange(0, LANES)[None, :]
            values = tl.load(starts + at, (change != 0)[:, None] & (at < height), 0)
            terms = tl.sum(values * change[:, None], 0)[None, :]
            tl.atomic_add(rows.proposals + at, terms, (at < height) & (terms != 0), sem="relaxed")
        pushed, removed = alone * (change - carried), curvature * (change - carried)
        tl.atomic_add(state.bend_alone, tl.sum(pushed * (change - carried), 0), sem="relaxed")
        tl.atomic_add(state.onward, tl.sum(pushed * change, 0), sem="relaxed")
        tl.atomic_add(state.slope_sum, tl.sum(removed * removed, 0), sem="relaxed")
        tl.atomic_add(state.nonzero, tl.sum((new != 0).to(tl.float32), 0), sem="relaxed")


@triton.jit
def measure(rows, state, height, BLOCK: tl.constexpr):
    """Sum how much the objective bends along the step."""
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = own < tl.where(tl.load(state.count) > 0, height, 0)
    step = tl.load(rows.proposals + own, real, 0)
    step -= tl.load(state.momentum) * tl.load(rows.velocities + own, real, 0)
    bend = step * step * tl.load(rows.curvatures + own, real, 0)
    tl.atomic_add(state.bend, tl.sum(bend, 0), sem="relaxed")


@triton.jit
def decide(state):
    """Keep the step or not, set the next one's crowding and momentum, or stop."""
    crowding = tl.load(state.crowding)
    streak = tl.load(state.streak)
    alone = tl.load(state.bend_alone)
    found, count = tl.load(state.bend) / tl.maximum(alone, _TINY), tl.load(state.count)
    slope, steps = tl.load(state.slope_sum), tl.load(state.steps) + 1
    first = tl.where(steps == 1, slope, tl.load(state.first_slope))
    gains = slope < 0.9 * tl.load(state.least_slope)
    found_at = tl.where(gains, steps, tl.load(state.found_at))
    target = tl.load(state.target) * tl.where(
        tl.load(state.nonzero) > tl.load(state.full), _FINER, 1.0
    )
    goes_on = (slope > target * first) & (slope < float("inf")) & (steps < 2 * found_at + _PATIENCE)
    kept = (found <= crowding) | (alone == 0)
    streak = tl.where(kept, tl.where(tl.load(state.onward) < 0, 0.0, streak + 1), streak)
    eased = tl.maximum(_EASING * crowding, _LEAST_CROWDING)
    tl.debug_barrier()  # every thread has loaded before one stores
    tl.store(state.count, tl.where(goes_on, count, 0.0))
    tl.store(
        state.crowding, tl.where(kept, eased, clip(found, 2 * crowding, 1e3 * crowding)), count > 0
    )
    tl.store(state.least_slope, slope, gains)
    tl.store(state.steps, steps)
    tl.store(state.found_at, found_at)
    tl.store(state.streak, streak)
    tl.store(state.momentum, tl.maximum(streak - 1, 0.0) / (streak + 2))
    tl.store(state.kept, (kept & goes_on).to(tl.float32))
    tl.store(state.slope, slope, count > 0)
    tl.store(state.first_slope, first)
    tl.store(state.bend_alone, 0.0)
    tl.store(state.bend, 0.0)
    tl.store(state.onward, 0.0)
    tl.store(state.slope_sum, 0.0)
    tl.store(state.nonzero, 0.0)


@triton.jit
def advance(columns, rows, state, height, BLOCK: tl.constexpr):
    """Make a step that was kept, and find the slopes for the next."""
    own, kept = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(state.kept) > 0
    moves = own < tl.where(kept, tl.load(state.count), 0)
    is_row, row_moves = own < height, own < tl.where(kept, height, 0)
    new, old = tl.load(columns.proposals + own, moves, 0), tl.load(columns.weights + own, moves, 0)
    velocity = tl.load(rows.proposals + own, is_row, 0)
    score = tl.load(rows.scores + own, is_row, 0) + velocity
    slope = (score + tl.load(state.momentum) * velocity) * tl.load(rows.curvatures + own, is_row, 0)
    tl.debug_barrier()  # one thread may store what another loads
    tl.store(columns.velocities + own, new - old, moves)
    tl.store(columns.weights + own, new, moves)
    tl.store(rows.proposals + own, 0.0, is_row)
    tl.store(rows.velocities + own, velocity, row_moves)
    tl.store(rows.scores + own, score, row_moves)
    tl.store(rows.slopes + own, slope, row_moves)

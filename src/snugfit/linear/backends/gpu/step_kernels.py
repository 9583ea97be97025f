"""One step on all the items of a working set, which are rows with duals or columns with weights.

With x an item's entries, z its variable and Δ a change since the start, the device maximises

    Σ cost (dual_value(z) - score·z) - ½ Σ rate pull² - ½ stride (Σ cost Δz)²,

where the pulls are Σ cost Δz x. With `held`, a pull counts only beyond its dead zone. Only changes
are summed, so float32's rounding shrinks as the fit converges.

Every item steps from the same point, as if it were `crowding` times as stiff as it is alone. The
step is kept only if the objective bends no more than that along it. No kernel reads what another
program of the same launch writes, and what they share is only added to, so their order is free.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from snugfit.linear.backends.gpu.formulas import TINY, clip

_EASING, _LEAST_CROWDING = tl.constexpr(0.9), tl.constexpr(0.5)


class Items(NamedTuple):
    scores: Any  # at the start
    targets: Any
    costs: Any
    variables: Any
    velocities: Any  # the last change that was kept
    proposals: Any


class Pages(NamedTuple):
    """Item i is the pages table[starts[i]:starts[i + 1]]. A dense one is the page table[i]."""

    table: Any
    starts: Any  # None: dense
    indices: Any  # None: dense. -1 pads a page
    data: Any  # None: all are 1. Triton keeps the name `values` for itself


class Shared(NamedTuple):
    """For each place that an entry can have."""

    pulls: Any
    velocities: Any
    proposals: Any  # the velocities, were the step kept
    weights: Any  # their change, at the point that momentum leads to
    rates: Any  # None: all are 1
    held: Any  # the pulls at the start, if there is a dead zone


class State(NamedTuple):
    """Single numbers."""

    stride: Any
    low: Any
    high: Any
    crowding: Any
    streak: Any  # steps since momentum last began
    momentum: Any
    kept: Any  # whether the last step was
    total: Any  # Σ cost Δz
    total_velocity: Any
    gap: Any
    first_gap: Any
    # Sums over a step:
    total_proposal: Any
    bend_alone: Any
    bend: Any
    onward: Any  # below 0 if the step turns against the momentum
    gap_sum: Any


@triton.jit
def _entries(pages, start, count, piece, width, LANES: tl.constexpr, PAGE: tl.constexpr):
    """A tile with one piece of each item: its values, their places, and which are there."""
    lanes = tl.arange(0, LANES)[None, :]
    if pages.indices is None:
        places = piece * LANES + lanes
        there = (piece < count)[:, None] & (places < PAGE)
        at = start.to(tl.int64)[:, None] * PAGE + places
        read = places < width
    else:
        page = tl.load(pages.table + start + piece, piece < count, 0)
        at = page.to(tl.int64)[:, None] * PAGE + lanes
        places = tl.load(pages.indices + at, (piece < count)[:, None], -1)
        there = places >= 0
        read = there
    if pages.data is None:
        values = there.to(tl.float32)
    else:
        values = tl.load(pages.data + at, there, 0).to(tl.float32)
    return values, places, read


@triton.jit
def propose(
    items,
    pages,
    shared,
    state,
    given,
    landed,
    width,
    FORMULA: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Score, step and spread the change of each item that has `landed`."""
    end, stride, momentum = tl.load(landed), tl.load(state.stride), tl.load(state.momentum)
    shift = stride * (tl.load(state.total) + momentum * tl.load(state.total_velocity))
    crowding = tl.load(state.crowding)
    for first in range(tl.program_id(0) * ITEMS, end, tl.num_programs(0) * ITEMS):
        item = first + tl.arange(0, ITEMS)
        real = item < end
        if pages.indices is None:
            start = tl.load(pages.table + item, real, 0)
            pieces = (PAGE + LANES - 1) // LANES
            count = tl.where(real, pieces, 0)
        else:
            start = tl.load(pages.starts + item, real, 0)
            count = tl.load(pages.starts + item + 1, real, 0) - start
            pieces = tl.max(count, 0)
        dots, squares = (
            tl.full((ITEMS, LANES), 0, tl.float32),
            tl.full((ITEMS, LANES), 0, tl.float32),
        )
        for piece in range(pieces):
            values, places, read = _entries(pages, start, count, piece, width, LANES, PAGE)
            dots += values * tl.load(shared.weights + places, read, 0.0)
            if shared.rates is None:
                squares += values * values
            else:
                squares += values * values * tl.load(shared.rates + places, read, 0.0)
        score = tl.load(items.scores + item, real, 0.0) + (tl.sum(dots, 1) + shift)
        cost, old = (
            tl.load(items.costs + item, real, 0.0),
            tl.load(items.variables + item, real, 0.0),
        )
        carried = momentum * tl.load(items.velocities + item, real, 0.0)
        alone = cost * (tl.sum(squares, 1) + stride)
        stiffness = tl.maximum(crowding * alone, TINY)
        target = tl.load(items.targets + item, real, 1.0)
        new, gap = FORMULA(target, score, old + carried, stiffness, given)
        tl.store(items.proposals + item, new, real)
        change = tl.where(real, new - old, 0.0)
        spread, pushed = cost * change, cost * alone * (change - carried)
        for piece in range(pieces):
            values, places, read = _entries(pages, start, count, piece, width, LANES, PAGE)
            parts = values * spread[:, None]
            if pages.indices is None:
                parts = tl.sum(parts, 0, keep_dims=True)
            tl.atomic_add(shared.proposals + places, parts, read & (parts != 0), sem="relaxed")
        tl.atomic_add(state.total_proposal, tl.sum(spread, 0), sem="relaxed")
        tl.atomic_add(state.bend_alone, tl.sum(pushed * (change - carried), 0), sem="relaxed")
        tl.atomic_add(state.onward, tl.sum(pushed * change, 0), sem="relaxed")
        tl.atomic_add(state.gap_sum, tl.sum(cost * gap, 0), sem="relaxed")


@triton.jit
def measure(shared, state, width, BLOCK: tl.constexpr):
    """Sum how much the objective bends along the step, at most."""
    momentum = tl.load(state.momentum)
    for first in range(tl.program_id(0) * BLOCK, width, tl.num_programs(0) * BLOCK):
        place = first + tl.arange(0, BLOCK)
        real = place < width
        carried = momentum * tl.load(shared.velocities + place, real, 0.0)
        step = tl.load(shared.proposals + place, real, 0.0) - carried
        bend = step * step
        if shared.rates is not None:
            bend *= tl.load(shared.rates + place, real, 0.0)
        if shared.held is not None:
            near = tl.load(shared.held + place, real, 0.0) + carried
            near += tl.load(shared.pulls + place, real, 0.0)
            below = tl.minimum(near, near + step) < tl.load(state.low)
            bend = tl.where(
                below | (tl.maximum(near, near + step) > tl.load(state.high)), bend, 0.0
            )
        tl.atomic_add(state.bend, tl.sum(bend, 0), sem="relaxed")


@triton.jit
def decide(state):
    """Keep the step or not, and set the next one's crowding and momentum. One thread's work."""
    crowding, momentum = tl.load(state.crowding), tl.load(state.momentum)
    velocity, proposal = tl.load(state.total_velocity), tl.load(state.total_proposal)
    total, streak, onward = tl.load(state.total), tl.load(state.streak), tl.load(state.onward)
    step, alone = proposal - momentum * velocity, tl.load(state.bend_alone)
    found = (tl.load(state.bend) + tl.load(state.stride) * step * step) / tl.maximum(alone, TINY)
    gap, first_gap = tl.load(state.gap_sum), tl.load(state.first_gap)
    kept = (found <= crowding) | (alone == 0)
    streak = tl.where(kept, tl.where(onward < 0, 0.0, streak + 1), streak)
    eased = tl.maximum(_EASING * crowding, _LEAST_CROWDING)
    tl.debug_barrier()  # every thread has loaded before one stores
    tl.store(state.crowding, tl.where(kept, eased, clip(found, 2 * crowding, 1e3 * crowding)))
    tl.store(state.kept, kept.to(tl.float32))
    tl.store(state.streak, streak)
    tl.store(state.momentum, tl.maximum(streak - 1, 0.0) / (streak + 2))
    tl.store(state.total, tl.where(kept, total + proposal, total))
    tl.store(state.total_velocity, tl.where(kept, proposal, velocity))
    tl.store(state.gap, gap)
    tl.store(state.first_gap, tl.maximum(first_gap, gap * (first_gap == 0)))
    tl.store(state.total_proposal, 0.0)
    tl.store(state.bend_alone, 0.0)
    tl.store(state.bend, 0.0)
    tl.store(state.onward, 0.0)
    tl.store(state.gap_sum, 0.0)


@triton.jit
def advance(items, shared, state, landed, width, BLOCK: tl.constexpr):
    """Make a step that was kept, and find the weights for the next."""
    kept, momentum = tl.load(state.kept) > 0, tl.load(state.momentum)
    start, jump = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    end, moved = tl.where(kept, tl.load(landed), 0), tl.where(kept, width, 0)
    for first in range(start, end, jump):
        item = first + tl.arange(0, BLOCK)
        real = item < end
        new = tl.load(items.proposals + item, real, 0.0)
        old = tl.load(items.variables + item, real, 0.0)
        tl.debug_barrier()  # one thread may store what another loads
        tl.store(items.velocities + item, new - old, real)
        tl.store(items.variables + item, new, real)
    for first in range(start, width, jump):
        place = first + tl.arange(0, BLOCK)
        real = place < width
        velocity = tl.load(shared.proposals + place, real, 0.0)
        pull = tl.load(shared.pulls + place, real, 0.0) + velocity
        weight = pull + momentum * velocity
        if shared.held is not None:
            held, low, high = tl.load(shared.held + place, real, 0.0), state.low, state.high
            inside = clip(held + weight, tl.load(low), tl.load(high))
            weight -= inside - clip(held, tl.load(low), tl.load(high))
        if shared.rates is not None:
            weight *= tl.load(shared.rates + place, real, 0.0)
        tl.debug_barrier()
        tl.store(shared.proposals + place, 0.0, real)
        tl.store(shared.velocities + place, velocity, place < moved)
        tl.store(shared.pulls + place, pull, place < moved)
        tl.store(shared.weights + place, weight, place < moved)

"""Dual coordinate ascent on the CPU."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import (
    ONE,
    Rows,
    add_row,
    column_of,
    dot_and_square,
    prefetch_entries,
    prefetch_weights,
    value_of,
)
from snugfit.linear.objective.dual_certificate import Tally
from snugfit.linear.objective.loss import step
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel, prefetch, shrink

# How many rows ahead each load is asked for. Each one needs the result of the one before.
_ROW_AHEAD, _ENTRIES_AHEAD, _WEIGHTS_AHEAD = 12, 6, 2
# Later rows undo part of each step, so a longer one saves passes. Above 0.5, it still ascends.
_STIFFNESS_SHARE = 0.7
_TWO = np.uint64(2)

Zone = tuple[float, float] | None


class Batch(NamedTuple):
    """Rows in fast memory, with their state."""

    rows: Rows
    targets: Array
    weights: Array
    duals: Array


@dataclass
class Live:
    """The weights as they move.

    Without a `zone`, `table` is the weights. With one, it holds a pull and a rate for each feature,
    side by side, and the weight is the rate times what of the pull lies beyond the zone.
    """

    table: Array
    zone: Zone = None
    intercept: float = 0.0
    tally: Tally = field(default_factory=Tally)


def ascend(problem: Problem, batch: Batch, order: Array, live: Live, stride: float) -> None:
    """Update the dual of each row in `order`, and `live` with it.

    The intercept moves like the weight of a feature whose square is `stride`.
    """
    live.intercept, positive, negative, square = _ascend(
        problem.loss, problem.C, batch, order, live.table, live.zone, live.intercept, stride
    )
    tally = live.tally
    tally.updates += order.size
    tally.positive += positive
    tally.negative += negative
    tally.largest_square = max(tally.largest_square, square)


def scores_of(batch: Batch, live: Live) -> Array:
    scores = np.empty(batch.targets.size)
    _live_scores(batch.rows, live.table, live.zone, live.intercept, scores)
    return scores


@inlined
def _terms(rows: Rows, entry: Any, start: Any, table: Array) -> tuple[float, float, float]:
    """One entry's share of what `_read` returns, if the zone is empty."""
    value, at = value_of(rows.values, entry), _TWO * column_of(rows.indices, entry, start)
    rated = value * table[at + ONE]
    return rated * table[at], value * value, value * rated


@inlined
def _read(rows: Rows, row: Any, table: Array, zone: Zone) -> tuple[float, float, float]:
    """x·w, x·x, and how much x·w changes as x is added to the pulls."""
    if zone is None:
        dot, square = dot_and_square(rows, row, table)
        return dot, square, square
    start = rows.offsets[row]
    dot = square = response = 0.0
    if zone[0] == zone[1]:
        # Two sums of each kind, since an addition has to wait for the one before it.
        end, more_dot, more_response = rows.offsets[row + ONE], 0.0, 0.0
        odd = (end - start) & ONE
        if odd:
            dot, square, response = _terms(rows, start, start, table)
        for entry in range(start + odd, end, _TWO):
            a, b = _terms(rows, entry, start, table), _terms(rows, entry + ONE, start, table)
            dot, more_dot, square = dot + a[0], more_dot + b[0], square + (a[1] + b[1])
            response, more_response = response + a[2], more_response + b[2]
        return dot + more_dot, square, response + more_response
    for entry in range(start, rows.offsets[row + ONE]):
        value, at = value_of(rows.values, entry), _TWO * column_of(rows.indices, entry, start)
        rated = value * table[at + ONE]
        beyond = shrink(table[at], zone[0], zone[1])
        dot += rated * beyond
        square += value * value
        response += value * rated * (beyond != 0)
    return dot, square, response


@inlined
def _waking(rows: Rows, row: Any, scale: float, table: Array, zone: Zone) -> float:
    """The further response of the weights that adding scale·x to the pulls would move off 0."""
    if zone is None:
        return 0.0
    start, response = rows.offsets[row], 0.0
    for entry in range(start, start if zone[0] == zone[1] else rows.offsets[row + ONE]):
        value, at = value_of(rows.values, entry), _TWO * column_of(rows.indices, entry, start)
        rests = shrink(table[at], zone[0], zone[1]) == 0
        wakes = shrink(table[at] + scale * value, zone[0], zone[1]) != 0
        response += value * value * table[at + ONE] * (rests & wakes)
    return response


@inlined
def _add(rows: Rows, row: Any, scale: float, table: Array, zone: Zone) -> None:
    if zone is None:
        add_row(rows, row, scale, table)
        return
    start = rows.offsets[row]
    for entry in range(start, rows.offsets[row + ONE]):
        table[_TWO * column_of(rows.indices, entry, start)] += scale * value_of(rows.values, entry)


@inlined
def _prefetch_table(rows: Rows, row: Any, table: Array, zone: Zone) -> None:
    if zone is None:
        prefetch_weights(rows, row, table)
        return
    start = rows.offsets[row]
    for entry in range(start, rows.offsets[row + ONE]):
        prefetch(table, _TWO * column_of(rows.indices, entry, start))


@inlined
def _prefetch_ahead(batch: Batch, order: Array, place: int, table: Array, zone: Zone) -> None:
    if place + _ROW_AHEAD < order.size:
        row = np.uint64(order[place + _ROW_AHEAD])
        prefetch(batch.rows.offsets, row)
        prefetch(batch.targets, row)
        prefetch(batch.weights, row)
        prefetch(batch.duals, row)
        prefetch_entries(batch.rows, np.uint64(order[place + _ENTRIES_AHEAD]))
        _prefetch_table(batch.rows, np.uint64(order[place + _WEIGHTS_AHEAD]), table, zone)


@kernel
def _ascend(
    loss: Any,
    C: float,
    batch: Batch,
    order: Array,
    table: Array,
    zone: Zone,
    intercept: float,
    stride: float,
) -> tuple[float, float, float, float]:
    """For a row of weight u: a' = step(y, x·w + b, a), and (v, b) += C u (a' - a) (x, stride)."""
    rows, targets, weights, duals = batch
    positive = negative = largest_square = 0.0
    for place in range(order.size):
        _prefetch_ahead(batch, order, place, table, zone)
        row = np.uint64(order[place])
        weight = weights[row]
        if weight == 0:
            continue
        cost = C * weight
        dot, square, response = _read(rows, row, table, zone)
        old = duals[row]
        stiffness = _STIFFNESS_SHARE * cost * (response + stride)
        new = step(loss, targets[row], dot + intercept, old, stiffness)
        waking = _waking(rows, row, cost * (new - old), table, zone)
        if waking > 0:
            new = step(loss, targets[row], dot + intercept, old, stiffness + cost * waking)
        if new != old:
            duals[row] = new
            _add(rows, row, cost * (new - old), table, zone)
            intercept += cost * (new - old) * stride
            positive += weight * (max(new, 0.0) - max(old, 0.0))
            negative += weight * (min(old, 0.0) - min(new, 0.0))
            largest_square = max(largest_square, square)
    return intercept, positive, negative, largest_square


@kernel
def _live_scores(rows: Rows, table: Array, zone: Zone, intercept: float, out: Array) -> None:
    """out[i] = xᵢ·w + b, for as many rows as `out` has."""
    for row in range(out.size):
        if row + _WEIGHTS_AHEAD < out.size:
            _prefetch_table(rows, np.uint64(row + _WEIGHTS_AHEAD), table, zone)
        out[row] = _read(rows, np.uint64(row), table, zone)[0] + intercept

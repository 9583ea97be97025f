"""Sequential dual coordinate ascent on the CPU, which solves a working set."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import (
    ONE,
    Layout,
    Rows,
    add_row,
    column_of,
    dot_and_square,
    prefetch_entries,
    prefetch_weights,
    rows_ahead,
    value_of,
)
from snugfit.linear.objective.loss import step
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import shrink
from snugfit.runtime.kernels import inlined, kernel, prefetch

# Later rows undo part of each step, so a longer one saves passes. Above 0.5, it still ascends.
_CURVATURE_SHARE = 0.7
_TWO = np.uint64(2)

Zone = tuple[float, float] | None


class MiniBatch(NamedTuple):
    """Rows in fast memory, with their state."""

    rows: Rows
    targets: Array
    weights: Array
    duals: Array


@dataclass
class Live:
    """The weights as they move.

    Without a `zone`, `table` is the weights. With one, it has a correlation and a rate for each
    feature, side by side, and the weight is the rate times the correlation, soft-thresholded.
    """

    table: Array
    zone: Zone = None
    intercept: float = 0.0
    total: float = 0.0  # C Σ a, which a free intercept drives to 0


def ascend(problem: Problem, batch: MiniBatch, order: Array, live: Live, stride: float) -> None:
    """Update the dual of each row in `order`, and `live` with it.

    The intercept moves like the weight of a feature whose square is `stride`.
    """
    change = _ascend(
        problem.loss, problem.C, batch, order, live.table, live.zone, live.intercept, stride
    )
    live.intercept += stride * change
    live.total += change


def scores_of(batch: MiniBatch, live: Live) -> Array:
    scores = np.empty(batch.targets.size)
    _live_scores(batch.rows, live.table, live.zone, live.intercept, scores)
    return scores


def load_ascent_kernels(problem: Problem, layout: Layout) -> None:
    nothing, plain = np.empty(0), layout.dense and not problem.penalty.sparsifies
    batch = MiniBatch(layout.allocate(0, 0), nothing, nothing, nothing)
    live = Live(nothing, None if plain else problem.penalty.dead_zone)
    ascend(problem, batch, np.empty(0, np.int64), live, 0.0)
    scores_of(batch, live)


@inlined
def _read(rows: Rows, row: Any, table: Array, zone: Zone) -> tuple[float, float]:
    """x·w, and how much it changes as x is added to the correlations."""
    if zone is None:
        return dot_and_square(rows, row, table)
    start, dot, response = rows.offsets[row], 0.0, 0.0
    for entry in range(start, rows.offsets[row + ONE]):
        value, at = value_of(rows.values, entry), _TWO * column_of(rows.indices, entry, start)
        rated = value * table[at + ONE]
        beyond = shrink(table[at], zone[0], zone[1])
        dot += rated * beyond
        response += value * rated * ((beyond != 0) | (zone[0] == zone[1]))
    return dot, response


@inlined
def _entering(rows: Rows, row: Any, scale: float, table: Array, zone: Zone) -> float:
    """The further response of the weights that scale·x more correlation would move off 0."""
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
def _prefetch_ahead(batch: MiniBatch, order: Array, place: int, ahead: int) -> None:
    """Each load needs the result of the one before."""
    row = np.uint64(order[min(place + 3 * ahead, order.size - 1)])
    prefetch(batch.rows.offsets, row)
    prefetch(batch.targets, row)
    prefetch(batch.weights, row)
    prefetch(batch.duals, row)
    prefetch_entries(batch.rows, np.uint64(order[min(place + 2 * ahead, order.size - 1)]))


@kernel
def _ascend(
    loss: Any,
    C: float,
    batch: MiniBatch,
    order: Array,
    table: Array,
    zone: Zone,
    intercept: float,
    stride: float,
) -> float:
    """For a row of weight u: a' = step(y, x·w + b, a), and (v, b) += C u (a' - a) (x, stride)."""
    rows, targets, weights, duals = batch
    total, ahead = 0.0, rows_ahead(rows, duals.size)
    for place in range(order.size):
        _prefetch_ahead(batch, order, place, ahead)
        _prefetch_table(rows, np.uint64(order[min(place + ahead, order.size - 1)]), table, zone)
        row = np.uint64(order[place])
        weight = weights[row]
        if weight == 0:
            continue
        cost = C * weight
        dot, response = _read(rows, row, table, zone)
        old = duals[row]
        curvature = _CURVATURE_SHARE * cost * (response + stride)
        new = step(loss, targets[row], dot + intercept, old, curvature)
        entering = _entering(rows, row, cost * (new - old), table, zone)
        if entering > 0:
            new = step(loss, targets[row], dot + intercept, old, curvature + cost * entering)
        if new != old:
            duals[row] = new
            _add(rows, row, cost * (new - old), table, zone)
            intercept += cost * (new - old) * stride
            total += cost * (new - old)
    return total


@kernel
def _live_scores(rows: Rows, table: Array, zone: Zone, intercept: float, out: Array) -> None:
    """out[i] = xᵢ·w + b, for as many rows as `out` has."""
    ahead = rows_ahead(rows, out.size)
    for row in range(out.size):
        _prefetch_table(rows, np.uint64(min(row + ahead, out.size - 1)), table, zone)
        out[row] = _read(rows, np.uint64(row), table, zone)[0] + intercept

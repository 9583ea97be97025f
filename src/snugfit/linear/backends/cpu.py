"""Dual coordinate ascent on the CPU."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.data.rows import Rows, add_row, dot_and_square, prefetch_entries, prefetch_weights
from snugfit.linear.objective.certificate import Iterate
from snugfit.linear.objective.loss import step
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel, prefetch

# How many rows ahead each load is asked for. Each one needs the result of the one before.
_ROW_AHEAD, _ENTRIES_AHEAD, _WEIGHTS_AHEAD = 12, 6, 2
# Later rows undo part of each step, so a longer one saves passes. Above 0.5, it still ascends.
_STIFFNESS_SHARE = 0.7


class Batch(NamedTuple):
    """Rows in fast memory, with their state."""

    rows: Rows
    targets: Array
    weights: Array
    duals: Array


def ascend(
    problem: Problem, batch: Batch, order: Array, iterate: Iterate, intercept_square: float
) -> None:
    """Update the dual of each row in `order`, and `iterate` with it.

    The intercept moves like the weight of a feature whose square is `intercept_square`.
    """
    iterate.intercept, positive, negative, square = _ascend(
        problem, batch, order, iterate.coef, iterate.intercept, intercept_square
    )
    iterate.updates += order.size
    iterate.positive_duals += positive
    iterate.negative_duals += negative
    iterate.largest_square = max(iterate.largest_square, square)


@inlined
def _prefetch_ahead(batch: Batch, order: Array, place: int, coef: Array) -> None:
    if place + _ROW_AHEAD < order.size:
        row = np.uint64(order[place + _ROW_AHEAD])
        prefetch(batch.rows.offsets, row)
        prefetch(batch.targets, row)
        prefetch(batch.weights, row)
        prefetch(batch.duals, row)
        prefetch_entries(batch.rows, np.uint64(order[place + _ENTRIES_AHEAD]))
        prefetch_weights(batch.rows, np.uint64(order[place + _WEIGHTS_AHEAD]), coef)


@kernel
def _ascend(
    problem: Any, batch: Batch, order: Array, coef: Array, intercept: float, intercept_square: float
) -> tuple[float, float, float, float]:
    """For each row of weight u: a' = step(y, x·w + b, a), and (w, b) += C u (a' - a) (x, s²)."""
    rows, targets, weights, duals = batch
    positive = negative = largest_square = 0.0
    for place in range(order.size):
        _prefetch_ahead(batch, order, place, coef)
        row = np.uint64(order[place])
        weight = weights[row]
        if weight == 0:
            continue
        cost = problem.C * weight
        dot, square = dot_and_square(rows, row, coef)
        old = duals[row]
        stiffness = _STIFFNESS_SHARE * cost * (square + intercept_square)
        new = step(problem.loss, targets[row], dot + intercept, old, stiffness)
        if new != old:
            duals[row] = new
            add_row(rows, row, cost * (new - old), coef)
            intercept += cost * (new - old) * intercept_square
            positive += weight * (max(new, 0.0) - max(old, 0.0))
            negative += weight * (min(old, 0.0) - min(new, 0.0))
            largest_square = max(largest_square, square)
    return intercept, positive, negative, largest_square

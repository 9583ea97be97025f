"""Taking over duals that were found elsewhere, from older weights or in lower precision.

A line search on the dual objective, in float64, keeps as much of their change as is a gain. The
correlations are then moved by exactly that change, as the certificate requires.
"""

import numpy as np

from snugfit.data.rows import sum_rows
from snugfit.linear.backends.ascent import Batch, Live, scores_of
from snugfit.linear.objective.penalty import inner, pieces
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

_SHARES = 0.6 ** np.arange(8)


def merge_duals(problem: Problem, batch: Batch, proposed: Array, live: Live, stride: float) -> None:
    _, targets, weights, duals = batch
    change, costs = proposed - duals, problem.C * weights
    if not (change.any() and np.isfinite(change).all()):
        return
    levels = live.table if live.zone is None else live.table[::2]
    sum_rows(batch.rows, costs * change, moves := np.zeros(levels.size))
    total = inner(costs, change)
    curvature = _curvature(moves, live) + stride * total * total
    slope = inner(costs * change, scores_of(batch, live))
    before = problem.loss.dual_value(targets, duals)

    def gain(share: float) -> float:
        own = problem.loss.dual_value(targets, proposed - (1 - share) * change) - before
        return inner(costs, own) - share * slope - share * share * curvature / 2

    best, share = 0.0, 0.0
    for trial in _SHARES.tolist():
        if (gained := gain(trial)) > best:
            best, share = gained, trial
        elif share:  # it is concave
            break
    if not share:
        return
    new = proposed - (1 - share) * change
    moves *= share
    levels += moves
    live.intercept += share * stride * total
    live.total += share * total
    duals[:] = new


def _curvature(moves: Array, live: Live) -> float:
    """The most that the penalty's conjugate bends while the live correlations make these moves."""
    if live.zone is None:
        return inner(moves, moves)
    total, (low, high) = 0.0, live.zone
    for part in pieces(moves.size):
        levels, rates = live.table.reshape(-1, 2)[part].T
        ends = levels, levels + moves[part]
        active = (np.minimum(*ends) < low) | (np.maximum(*ends) > high)
        total += inner(rates * active, moves[part] ** 2)
    return total

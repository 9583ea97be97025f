"""Proximal dual ascent, for an L1 penalty or a weak one on sparse data.

Each pass adds ½ Σ hold (w - anchor)² to the penalty, with the anchors where the last pass ended.
That term vanishes at the optimum. Meanwhile it makes the weights a smooth function of the duals,
and keeps the frequent or large features, which make a row's step stiff, from moving much.
"""

import numpy as np

from snugfit.data.products import SquareSums
from snugfit.linear.backends.ascent import Live
from snugfit.linear.objective.penalty import pieces
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array

# A feature's hold, with l2, starts as at most this share of its own curvature, and as no more than
# brings a typical row's stiffness down to 1.
_OF_CURVATURE = 0.4
# An anchor that creeps one way is let go a notch in each pass. If it turns, it goes back two.
_NOTCH, _MOST_NOTCHES = 0.75, 48
# In a long fit, one that keeps turning may go back past its start. That calms the pulls, whose
# noise would keep an L1 penalty's gap open.
_PASSES_PER_FIRMER_NOTCH, _MOST_FIRMER_NOTCHES = 8, 4
_NOTCH_FACTORS = _NOTCH ** np.arange(-2.0, 2)


class Anchors:
    def __init__(self, task: Task, sums: SquareSums, rows: int) -> None:
        """They start at the task's weights."""
        penalty, squares, counts = task.problem.penalty, sums.result(), np.asarray(sums.stored)
        curvature = task.problem.C * task.view.total_weight / rows * task.null_model.curvature
        entries_per_row = float(counts.sum()) / rows
        self._l2, self._table = penalty.l2, np.empty((squares.size, 2))
        for part in pieces(squares.size):
            shares = np.minimum(_OF_CURVATURE, entries_per_row / np.maximum(counts[part], 1))
            totals = np.maximum(curvature * squares[part] * shares, penalty.l2)
            totals[totals == 0] = 1  # a feature that no row has
            self._table[part, 0] = (totals - penalty.l2) * task.coef[0, part]
            self._table[part, 1] = 1 / totals
        self.live = Live(self._table.reshape(-1), penalty.dead_zone)
        self.history = np.zeros((2, squares.size), np.int8)  # notches, and the last move's sign
        # How much x·w changes as a typical row is added to the pulls, as a share of x·x.
        self.response = float(np.einsum("i,i", squares, self._table[:, 1]) / (squares.sum() or 1))

    def move(self, anchors: Array, passes: int) -> Array:
        """Set `anchors` to the live weights. Returns C Σ a x."""
        assert self.live.zone is not None
        pulls = np.empty(anchors.size)
        firmest = -min(passes // _PASSES_PER_FIRMER_NOTCH, _MOST_FIRMER_NOTCHES)
        for part in pieces(anchors.size):
            (held, rates), (notches, last) = self._table[part].T, self.history[:, part]
            holds = 1 / rates - self._l2
            pulls[part] = held - holds * anchors[part]
            weights = (held - held.clip(*self.live.zone)) * rates
            signs = np.sign(weights - anchors[part]).astype(np.int8)
            turns = signs * last
            change = (notches + turns - (turns <= 0)).clip(firmest, _MOST_NOTCHES) - notches
            holds *= _NOTCH_FACTORS.take(change + 2)
            notches += change
            last[:], anchors[part] = signs, weights
            rates[:], held[:] = 1 / (holds + self._l2), pulls[part] + holds * weights
        return pulls

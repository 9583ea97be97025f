"""Proximal dual ascent, for an L1 penalty or a weak one on sparse data.

Each pass adds ½ Σ hold (w - anchor)² to the penalty, with the anchors where the last pass ended.
That term vanishes at the optimum. Meanwhile it makes the weights a smooth function of the duals,
and keeps the frequent or large features, which make a row's step stiff, from moving much.
"""

from enum import Enum, auto
from typing import Any

import numpy as np

from snugfit.data.products import SquareSums
from snugfit.linear.backends.ascent import Live
from snugfit.linear.objective.penalty import pieces
from snugfit.linear.solvers.checkpoint import Fill
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel, shrink

# A feature's hold, with l2, starts as at most this share of its own curvature, and as no more than
# brings a typical row's stiffness down to 1.
_OF_CURVATURE = 0.4
# In a mild fit, a frequent feature is held up to this many times as firmly, as far as this share.
# Its noise is in many scores, and so would keep the gap open. A stiff fit has too far to go.
_FIRMER_IF_FREQUENT, _OF_CURVATURE_IF_FREQUENT = 20, 0.03
# An anchor that creeps one way is let go a notch in each pass. If it turns, it goes back two.
_NOTCH, _MOST_NOTCHES = 0.75, 48
# In a long fit, one that keeps turning may go back past its start. That calms the pulls, whose
# noise would keep an L1 penalty's gap open.
_PASSES_PER_FIRMER_NOTCH, _MOST_FIRMER_NOTCHES = 8, 4
_NOTCH_FACTORS = _NOTCH ** np.arange(-2.0, 2)


class Anchoring(Enum):
    NEVER = auto()
    WITH_ROOM = auto()
    ALWAYS = auto()


class Anchors:
    def __init__(self, task: Task, sums: SquareSums, rows: int, anchoring: Anchoring) -> None:
        """They start at the task's weights. The `sums` may be of a sample of the `rows`."""
        sampled = sums.weight or rows
        penalty, squares, counts = task.problem.penalty, sums.result(), np.asarray(sums.stored)
        curvature = task.problem.C * task.view.total_weight / sampled * task.null_model.curvature
        entries_per_row = float(counts.sum()) / sampled
        self._l2, self._table = float(penalty.l2), np.empty((squares.size, 2))
        times = _FIRMER_IF_FREQUENT if anchoring is Anchoring.WITH_ROOM else 1
        for part in pieces(squares.size):
            rarity = entries_per_row / np.maximum(counts[part] * (rows / sampled), 1)
            firmer = np.minimum(_OF_CURVATURE_IF_FREQUENT, times * rarity)
            shares = rarity.clip(firmer, _OF_CURVATURE)
            totals = np.maximum(curvature * squares[part] * shares, penalty.l2)
            totals[totals == 0] = 1  # a feature that no row has
            self._table[part, 0] = (totals - penalty.l2) * task.coef[0, part]
            self._table[part, 1] = 1 / totals
        self.live = Live(self._table.reshape(-1), penalty.dead_zone)
        self.history = np.zeros((2, squares.size), np.int8)  # notches, and the last move's sign
        # How much x·w changes as a typical row is added to the pulls, as a share of x·x.
        self.response = float(np.einsum("i,i", squares, self._table[:, 1]) / (squares.sum() or 1))

    def rest_at(self, weights: Array) -> None:
        """Take over from an ascent without anchors, whose weights are its pulls."""
        np.divide(weights, self._table[:, 1], self._table[:, 0])

    def move(self, anchors: Array, passes: int) -> Array:
        """Set `anchors` to the live weights. Returns C Σ a x."""
        pulls = np.empty(anchors.size)
        firmest = -min(passes // _PASSES_PER_FIRMER_NOTCH, _MOST_FIRMER_NOTCHES)
        _move(self._table, self.history, anchors, pulls, self._l2, self.live.zone, firmest)
        return pulls


def read_pulls(fill: Fill, pulls: Array, scratch: Array) -> None:
    """From what was saved with anchors, for an ascent without. Its penalty is ½ ‖w‖²."""
    parts = list(pieces(pulls.size))
    for part in parts:
        fill(table := np.empty((pulls[part].size, 2)))
        pulls[part], scratch[part] = table[:, 0], 1 / table[:, 1] - 1
    for part in parts:
        fill(anchors := np.empty_like(pulls[part]))
        pulls[part] -= scratch[part] * anchors
    fill(scratch.view(np.int8)[: 2 * pulls.size])  # their history


def load_anchor_kernels(zone: tuple[float, float]) -> None:
    _move(np.empty((0, 2)), np.empty((2, 0), np.int8), np.empty(0), np.empty(0), 0.0, zone, 0)


@kernel
def _move(
    table: Array, history: Array, anchors: Array, pulls: Array, l2: float, zone: Any, firmest: int
) -> None:
    for j in range(anchors.size):
        held, rate, notches = table[j, 0], table[j, 1], history[0, j]
        hold = 1 / rate - l2
        pulls[j] = held - hold * anchors[j]
        weight = shrink(held, zone[0], zone[1]) * rate
        sign = (weight > anchors[j]) - (weight < anchors[j])
        turn = sign * history[1, j]
        now = min(max(notches + turn - (turn <= 0), firmest), _MOST_NOTCHES)
        hold *= _NOTCH_FACTORS[now - notches + 2]
        history[0, j], history[1, j], anchors[j] = now, sign, weight
        table[j, 0], table[j, 1] = pulls[j] + hold * weight, 1 / (hold + l2)

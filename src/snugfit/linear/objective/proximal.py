"""Rounding kinks by the method of multipliers, for data too wide for Newton's method.

Each row has a centre c. Its loss becomes max over a of dual_value(a) - a s - width (a - c)² / 2,
which is smooth however near the optimum the fit is. Once that objective is minimised the centres
move to those a, and so they converge to the optimal duals. Every such a is valid in a certificate.
"""

from typing import Any

import numpy as np

from snugfit.linear.objective.loss import RowLoss, Slopes, step
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel

_REACH = 0.1  # of the width: the curvature is the mean over so much of the score to each side


def proximal_slopes(
    loss: RowLoss, targets: Array, scores: Array, centres: Array, width: float
) -> Slopes:
    duals, curvature = np.empty((2, scores.size))
    _step_rows(loss, targets, scores, centres, width, (duals, curvature))
    value = loss.dual_value(targets, duals) - duals * scores - width / 2 * (duals - centres) ** 2
    return Slopes(duals, curvature, value)


@kernel
def _step_rows(
    loss: Any, targets: Array, scores: Array, centres: Array, width: float, out: tuple[Array, Array]
) -> None:
    reach = _REACH * width
    for row in range(scores.size):
        target, score, centre = targets[row], scores[row], centres[row]
        out[0][row] = step(loss, target, score, centre, width)
        higher = step(loss, target, score - reach, centre, width)
        out[1][row] = (higher - step(loss, target, score + reach, centre, width)) / (2 * reach)

"""The two smoothings of a non-smooth loss that keep multipliers for each row.

An interior-point method smooths each max(0, z) by barriers, and steps its multiplier p along with
the weights. An augmented Lagrangian has a multiplier c for each row. The loss becomes the maximum
over a of dual_value(a) - a s - width (a - c)² / 2, which is smooth however near the optimum the fit
is. Once that is minimised the multipliers move to those a, which tend to the optimal duals.
"""

from typing import Any

import numpy as np

from snugfit.linear.objective.loss import TINY, RowLoss, Slopes, step
from snugfit.linear.objective.ramp import smoothed_ramp
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel

REACH = 0.1  # of the width: the curvature is the mean over so much of the score to each side
TO_BOUNDARY = 0.9  # of the way to 0 or 1: the furthest that a step takes a multiplier


def interior_slopes(
    loss: RowLoss, targets: Array, scores: Array, state: list[Array], width: float, *, moves: bool
) -> Slopes:
    """Updates `state`: the last scores, and each ramp's multipliers, which are 0 at first.

    If the pass `moves`, they take a whole Newton step, however far the weights then backtrack.
    """
    slopes, curvatures = loss.slopes(targets, scores, width), []
    ramps = zip(loss.ramps(targets, state[0]), loss.ramps(targets, scores), state[1:], strict=False)
    for before, z, multipliers in ramps:
        if moves:
            p, curvature = primal_dual_terms(before, multipliers, width)
            low = (1 - TO_BOUNDARY) * multipliers
            (p + curvature * (z - before)).clip(low, low + TO_BOUNDARY, multipliers)
        elif not multipliers.any():
            multipliers[:] = smoothed_ramp(z, width)[1]
        curvatures.append(primal_dual_terms(z, multipliers, width)[1])
    state[0][:] = scores
    return slopes._replace(curvature=np.sum(curvatures, axis=0)) if curvatures else slopes


def primal_dual_terms(z: Array, multiplier: Array, width: float) -> tuple[Array, Array]:
    """A ramp's slope, and the curvature that its multiplier gives it.

    The barrier's own curvature would not see a row until a step had overshot the ramp's 0.
    """
    p = smoothed_ramp(z, width)[1]
    low, high = p * multiplier, (1 - p) * (1 - multiplier)
    return p, low * high / (width * (low + high) + TINY)


def proximal_slopes(
    loss: RowLoss, targets: Array, scores: Array, multipliers: Array, width: float, *, moves: bool
) -> Slopes:
    duals, curvature = np.empty((2, scores.size))
    if moves:
        _step_rows(loss, targets, scores, multipliers, width, (multipliers, curvature))
    _step_rows(loss, targets, scores, multipliers, width, (duals, curvature))
    value = (
        loss.dual_value(targets, duals) - duals * scores - width / 2 * (duals - multipliers) ** 2
    )
    return Slopes(duals, curvature, value)


@kernel
def _step_rows(
    loss: Any,
    targets: Array,
    scores: Array,
    multipliers: Array,
    width: float,
    out: tuple[Array, Array],
) -> None:
    reach = REACH * width
    for row in range(scores.size):
        target, score, multiplier = targets[row], scores[row], multipliers[row]
        out[0][row] = step(loss, target, score, multiplier, width)
        higher = step(loss, target, score - reach, multiplier, width)
        out[1][row] = (higher - step(loss, target, score + reach, multiplier, width)) / (2 * reach)

"""Smoothing a loss ever less, until the smoothed problem's optimum is certified.

An interior-point method needs the whole Hessian at each step. Without that, an augmented
Lagrangian keeps the width large, so that L-BFGS can do the work. See `objective/proximal.py`.
"""

from snugfit.linear.objective.bounds import SUM_ROUNDING
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.task import Task

_CENTRED = 0.12  # the smoothing tightens once the decrement is this share of its gap
_BARRIER_REDUCTION = 8.0  # a larger one costs more backtracking than it saves in rounds
# In units of the null model's loss. A smaller width takes fewer rounds, each worse conditioned.
_FIRST_WIDTH_PER_CONDITION, _LAST_WIDTH, _LAST_WIDTH_PER_ROOT_OF_CONDITION = 0.01, 4.0, 0.6


class Smoothing:
    def __init__(self, task: Task, mean_square: float, is_proximal: bool) -> None:
        """`mean_square` is that of the centred rows, times their mean weight."""
        self._tol, self.is_proximal, self.updates = task.stopping.tol, is_proximal, 0
        unit = task.null_model.loss or 1.0
        condition = task.problem.C * mean_square / unit
        self._least = unit * min(_LAST_WIDTH, _LAST_WIDTH_PER_ROOT_OF_CONDITION * condition**0.5)
        self.width = unit * max(task.gap, 1e-3) / _BARRIER_REDUCTION
        if is_proximal:
            self.width = unit * max(_LAST_WIDTH, _FIRST_WIDTH_PER_CONDITION * condition)

    def tighten(self, here: Point, decrement: float) -> bool:
        """Changes the smoothing, if that is what most keeps the gap open."""
        smoothing_gap = here.certified.smoothing_gap
        allowed = max(self._tol, SUM_ROUNDING) * here.certified.bounds.primal / 2
        if smoothing_gap <= allowed or decrement > _CENTRED * smoothing_gap:
            return False
        if self.is_proximal:
            self.updates, self.width = self.updates + 1, max(self.width / 2, self._least)
        else:
            self.width *= max(1 / _BARRIER_REDUCTION, 0.7 * allowed / smoothing_gap)
        return True

"""Two ways to smooth a loss ever less, until the smoothed problem's optimum is certified."""

from snugfit.linear.objective.bounds import SUM_ROUNDING
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.task import Task

_CENTRED = 0.12  # the smoothing tightens once the decrement is this share of its gap
_BARRIER_REDUCTION = 8.0  # a larger one costs more backtracking than it saves in rounds
# In units of the null model's loss. A smaller width takes fewer rounds, each worse conditioned.
_FIRST_WIDTH, _WIDTH_PER_ROOT_OF_CONDITION = 4.0, 0.6


class InteriorPoint:
    """A primal-dual method, which needs the whole Hessian at each step."""

    is_proximal = False

    def __init__(self, task: Task) -> None:
        self._tol, self.updates = task.stopping.tol, 0
        self.width = (task.null_model.loss or 1.0) * max(task.gap, 1e-3) / _BARRIER_REDUCTION

    def tighten(self, here: Point, decrement: float) -> bool:
        """Changes the smoothing, if that is what most keeps the gap open."""
        smoothing_gap, allowed = here.certified.smoothing_gap, self._allowed(here)
        if smoothing_gap <= allowed or decrement > _CENTRED * smoothing_gap:
            return False
        self.width *= max(1 / _BARRIER_REDUCTION, 0.7 * allowed / smoothing_gap)
        return True

    def _allowed(self, here: Point) -> float:
        return max(self._tol, SUM_ROUNDING) * here.certified.bounds.primal / 2


class AugmentedLagrangian(InteriorPoint):
    """The width stays large, so L-BFGS can do the work. See `objective/proximal.py`."""

    is_proximal = True

    def __init__(self, task: Task, mean_square: float) -> None:
        """`mean_square` is that of the centred rows, times their mean weight."""
        super().__init__(task)
        unit = task.null_model.loss or 1.0
        condition = task.problem.C * mean_square / unit
        self.width = _FIRST_WIDTH * unit
        self._least = min(self.width, _WIDTH_PER_ROOT_OF_CONDITION * condition**0.5 * unit)

    def tighten(self, here: Point, decrement: float) -> bool:
        smoothing_gap = here.certified.smoothing_gap
        if smoothing_gap <= self._allowed(here) or decrement > _CENTRED * smoothing_gap:
            return False
        self.updates, self.width = self.updates + 1, max(self.width / 2, self._least)
        return True

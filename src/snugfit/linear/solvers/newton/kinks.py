"""Two ways to round a loss's kinks ever less, until the rounded problem's optimum is certified."""

from snugfit.linear.objective.bounds import SUM_ROUNDING
from snugfit.linear.solvers.newton.points import Centres, Point
from snugfit.linear.solvers.task import Task

# The rounding tightens once the decrement is such a share of its gap.
_CENTRED, _NEARLY_CENTRED = 0.02, 0.15
_NARROWING = 8.0
# In units of the null model's loss. A smaller width takes fewer rounds, and makes each stiffer.
_FIRST_WIDTH, _WIDTH_PER_ROOT_OF_STIFFNESS = 4.0, 0.6


class Narrowing:
    """An interior-point method. It needs the whole Hessian, and keeps nothing for a row."""

    def __init__(self, task: Task) -> None:
        self._tol = task.stopping.tol
        self.width = (task.null_model.loss or 1.0) * max(task.gap, 1e-3) if task.has_kinks else 0.0

    def centres(self) -> Centres | None:
        """What the next pass is to do with them."""
        return None

    def tighten(self, here: Point, decrement: float) -> bool:
        """Changes the rounding, if that is what most keeps the gap open."""
        rounding_gap, allowed = here.certified.rounding_gap, self._allowed(here)
        if rounding_gap <= allowed or decrement > _CENTRED * rounding_gap:
            return False
        self.width *= max(1 / _NARROWING, 0.7 * allowed / rounding_gap)
        return True

    def _allowed(self, here: Point) -> float:
        return max(self._tol, SUM_ROUNDING) * here.certified.bounds.primal / 2


class Recentring(Narrowing):
    """The method of multipliers. The width stays large, so L-BFGS can do the work."""

    def __init__(self, task: Task, mean_square: float) -> None:
        """`mean_square` is that of the centred rows, times their mean weight."""
        super().__init__(task)
        unit = task.null_model.loss or 1.0
        stiffness = task.problem.C * mean_square / unit
        self.width, self._next = _FIRST_WIDTH * unit, Centres.START
        self._least = min(self.width, _WIDTH_PER_ROOT_OF_STIFFNESS * stiffness**0.5 * unit)

    def centres(self) -> Centres:
        order, self._next = self._next, Centres.KEEP
        return order

    def tighten(self, here: Point, decrement: float) -> bool:
        rounding_gap = here.certified.rounding_gap
        is_early = here.is_recentred or decrement > _NEARLY_CENTRED * rounding_gap
        if is_early or rounding_gap <= self._allowed(here):
            return False
        self._next, self.width = Centres.MOVE, max(self.width / 2, self._least)
        return True

"""An intercept that is not penalised, by the method of multipliers.

Within a pass the intercept is the weight of a constant feature s, penalised for leaving its
centre: b = centre + s² C Σ a. Moving the centre to b between passes drives Σ a to 0.
"""

from snugfit.data.columns import Glance
from snugfit.linear.backends.ascent import Live
from snugfit.linear.solvers.task import Task

# The centre converges fast once s² is about ‖mean x‖² plus the inverse of the objective's
# curvature in b. These factors took the fewest passes in trials.
_OF_SQUARED_MEAN, _OF_MEAN_SQUARE, _OF_INVERSE_CURVATURE = 0.5, 0.02, 15.0


class InterceptRule:
    def __init__(self, task: Task, glance: Glance, response: float) -> None:
        """`response` is how much x·w changes for a typical row, as a share of x·x."""
        self._problem, self._null = task.problem, task.null_model
        self._feature_part = response * (
            _OF_SQUARED_MEAN * glance.square_of_mean + _OF_MEAN_SQUARE * glance.mean_square
        )
        self.curvature = task.view.total_weight * task.null_model.curvature  # in units of C

    @property
    def stride(self) -> float:
        """s². Too small and the centre creeps; too large and every step is stiff."""
        if not self._problem.fit_intercept:
            return 0.0
        return self._feature_part + _OF_INVERSE_CURVATURE / (self._problem.C * self.curvature)

    def learn_curvature(self, live: Live) -> None:
        """It falls as the duals do, where rows are fitted well."""
        if (mass := live.tally.positive + live.tally.negative) > 0 and self._null.slope:
            self.curvature = mass * self._null.curvature / self._null.slope

    def recentre(self, live: Live) -> None:
        live.intercept += self.stride * self._problem.C * live.tally.imbalance

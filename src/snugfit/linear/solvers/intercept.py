"""An intercept that is not penalised, by the method of multipliers.

Within a pass the intercept is the weight of a constant feature s, penalised for leaving its
centre: b = centre + s² C Σ a. Moving the centre to b between passes drives Σ a to 0.
"""

import numpy as np

from snugfit.data.rows import sum_rows
from snugfit.linear.backends.cpu import Batch
from snugfit.linear.objective.certificate import Iterate
from snugfit.linear.objective.problem import Problem

# The centre converges fast once s² is about ‖mean x‖² plus the inverse of the objective's
# curvature in b, which C Σ |a| stands for. These factors took the fewest passes in trials.
_OF_SQUARED_MEAN, _OF_MEAN_SQUARE, _OF_INVERSE_CURVATURE = 0.5, 0.02, 30.0


class InterceptRule:
    def __init__(self, problem: Problem, rows: int) -> None:
        self._problem = problem
        self._rows = rows
        self.feature_part: float | None = None
        self._dual_mass = float(rows)

    @property
    def square(self) -> float:
        """s². Too small and the centre creeps; too large and every step is stiff."""
        if not self._problem.fit_intercept:
            return 0.0
        curvature = self._problem.C * self._dual_mass
        return (self.feature_part or 0.0) + _OF_INVERSE_CURVATURE / curvature

    def learn_scale(self, sample: Batch, iterate: Iterate) -> None:
        """The first sample counts, and must come while the weights are still 0."""
        if self.feature_part is None and self._problem.fit_intercept:
            count, total = sample.targets.size, iterate.coef  # borrowed, to save a vector
            mean_square = sum_rows(sample.rows, count, total) / count
            square_of_mean = float(np.einsum("i,i", total, total)) / count**2
            total[:] = 0
            self.feature_part = _OF_SQUARED_MEAN * square_of_mean + _OF_MEAN_SQUARE * mean_square

    def recentre(self, iterate: Iterate) -> None:
        mass = iterate.positive_duals + iterate.negative_duals
        self._dual_mass = mass if mass > 0 else float(self._rows)
        iterate.intercept += self.square * self._problem.C * iterate.imbalance

"""Proximal Newton steps for an L1 penalty, on a working set of columns.

The set is the support, and then the columns that are nearest to entering it.
Fast memory holds their Gram matrix, whose size does not depend on the rows.
"""

import numpy as np
import scipy.linalg

from snugfit.linear.backends.quadratic import Quadratic, minimise
from snugfit.linear.solvers.newton.costs import HessianSchedule
from snugfit.linear.solvers.newton.hessian import Centring, Hessian, HessianRequest
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array
from snugfit.runtime.overrides import overrides

_FIRST_COLUMNS = 600
_GROWTH = 1.6  # the most that the set's size is over the support's
_SPARE = 100  # columns, beside the support and twice those that would enter it now
CROWDED = 0.9  # a support above this share of the most columns leaves no room to work
_ROUGH, _FINE = 0.02, 1e-8  # how far a step solves its model


class CrowdedError(Exception):
    """The support has outgrown fast memory."""


class ColumnSet:
    keeps_signs = False

    def __init__(
        self,
        task: Task,
        columns: Centring,
        schedule: HessianSchedule,
        most: int,
        leads: dict[object, Array],
    ) -> None:
        """`leads` has the last solution on each view: a good start for the next strength."""
        self._task, self._problem = task, task.problem
        self._norms = columns.norms
        self._schedule = schedule
        self._most = most
        self._leads = leads
        self._hessian: Hessian | None = None
        self._chosen_here = False
        self._complete = False
        movable = np.append(columns.norms > 0, task.problem.fit_intercept)
        self._movable = np.tile(movable, (task.problem.scores, 1))

    def needs(self, here: Point | None) -> HessianRequest | None:
        if here is None:
            if np.count_nonzero(self._movable) > min(self._most, 2 * _first_columns()):
                return None
            return self._schedule.gram([np.flatnonzero(self._movable)], None, renewal=False)
        if self._hessian and self._covers(here):
            return None
        self._chosen_here, self._hessian = True, None
        block = self._choose(here)
        passing = not self._schedule.costs.is_cheap(here.variables.size)
        return self._schedule.gram([block], here, renewal=False, passing=passing)

    def renewal(self, here: Point) -> HessianRequest | None:
        assert self._hessian is not None
        if not self._schedule.is_due or (self._problem.loss.is_quadratic and not self._complete):
            return None
        return self._schedule.gram(self._hessian.blocks, here, renewal=True)

    def learn(self, here: Point, before: Point | None) -> None:
        fresh = here.hessian is not None and here.hessian is not self._hessian
        self._hessian = here.hessian or self._hessian
        if before:
            self._chosen_here = False
            if self._hessian and not fresh and (self._hessian.sampled or not here.hessian):
                self._correct(self._hessian, here, before)

    def step(self, here: Point) -> Array:
        assert self._hessian is not None
        (block,), (matrix,), damping, *_ = self._hessian
        penalty = self._problem.penalty
        C, penalised = self._problem.C, block % here.variables.shape[1] < self._norms.size
        model = Quadratic(
            matrix,
            penalty.l2 / C * penalised,
            here.gradient.ravel()[block] / C,
            here.variables.ravel()[block],
            *(np.where(penalised, edge / C, 0) for edge in penalty.dead_zone),
        )
        lead = self._leads.get(self._task.view, here.variables).ravel()[block]
        start = min(model.centre, lead, key=model.value)
        accuracy = _FINE if self._complete and not self._hessian.sampled else _ROUGH
        solved = np.zeros(here.variables.shape)
        solved.ravel()[block] = minimise(model, start, accuracy, damping)
        if self._problem.scores > 1:
            solved[:, -1] -= solved[:, -1].mean()
        self._leads[self._task.view] = solved
        return solved - here.variables

    def _nearness(self, here: Point) -> Array:
        """How far each weight is from being at rest, for a feature of norm 1. Below 0 if it is."""
        penalty, out = self._problem.penalty, np.full(here.variables.shape, -np.inf)
        signs, gradient = np.sign(here.variables[:, :-1]), here.gradient[:, :-1]
        unrest = np.abs(gradient + penalty.l1 * signs)
        np.copyto(unrest, penalty.reach(-gradient) - penalty.l1, where=signs == 0)
        np.divide(unrest, self._norms, out=out[:, :-1], where=self._norms > 0)
        return out

    def _covers(self, here: Point) -> bool:
        """Whether the set has the support, and no less to gain than the other columns have."""
        assert self._hessian is not None
        (block,), support = self._hessian.blocks, here.variables.ravel() != 0
        if np.count_nonzero(support[block]) < np.count_nonzero(support):
            return False
        nearness = np.maximum(self._nearness(here), 0).ravel()
        inside = float(nearness[block] @ nearness[block])
        nearness[block] = 0
        outside = float(nearness @ nearness)
        self._complete = outside == 0
        return self._chosen_here or outside <= inside

    def _choose(self, here: Point) -> Array:
        ranks = self._nearness(here)
        ranks[here.variables != 0] = np.inf
        ranks[:, -1] = np.inf if self._problem.fit_intercept else -np.inf
        support, candidates = int((ranks == np.inf).sum()), int((ranks > -np.inf).sum())
        if support > CROWDED * self._most and candidates > self._most:
            raise CrowdedError
        wanted = min(int(_GROWTH * support), 2 * int((ranks > 0).sum()) - support + _SPARE)
        size = min(max(_first_columns(), wanted), self._most, max(1, candidates))
        return np.sort(np.argpartition(-ranks.ravel(), size - 1)[:size])

    def _correct(self, hessian: Hessian, here: Point, before: Point) -> None:
        """The BFGS update, of a matrix that is stale or sampled."""
        (block,), (matrix,) = hessian.blocks, hessian.matrices
        step = (here.variables - before.variables).ravel()[block]
        change = self._problem.penalty.l2 * (before.variables - here.variables)
        change[:, -1] = 0
        change = (change + here.gradient - before.gradient).ravel()[block] / self._problem.C
        modelled = matrix @ step
        found, expected = float(step @ change), float(step @ modelled)
        if 0 < expected / 100 < found < 100 * expected:
            for vector, scale in ((change, 1 / found), (modelled, -1 / expected)):
                scipy.linalg.blas.dger(scale, vector, vector, a=matrix.T, overwrite_a=True)


def _first_columns() -> int:
    return overrides.first_columns or _FIRST_COLUMNS

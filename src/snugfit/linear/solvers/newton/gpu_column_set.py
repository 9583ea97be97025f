"""The working set of columns, where a GPU holds the columns themselves and solves on them."""

from typing import TYPE_CHECKING

import numpy as np

from snugfit.linear.solvers.newton.column_set import ColumnSet, CrowdedError
from snugfit.linear.solvers.newton.costs import HessianSchedule
from snugfit.linear.solvers.newton.hessian import Centring, HessianRequest
from snugfit.linear.solvers.newton.points import Point
from snugfit.linear.solvers.task import Task
from snugfit.memory.arrays import Array

if TYPE_CHECKING:
    from snugfit.linear.backends.gpu.columns import GpuColumns

LEAST_COLUMNS = 32
_ROUGH, _FINE = 0.03, 0.003  # how far a step solves its model


class GpuColumnSet(ColumnSet):
    """It gives way to a Gram matrix if it is crowded, or if first-order steps in float32 stall."""

    def __init__(
        self, task: Task, columns: Centring, schedule: HessianSchedule, device: "GpuColumns"
    ) -> None:
        super().__init__(task, columns, schedule, device.most, {})
        self._device = device
        self._has_stalled, self._stepped_from = False, np.empty(0)

    def needs(self, here: Point | None) -> HessianRequest | None:
        if self._has_stalled:
            raise CrowdedError
        if here is None or (self._hessian and self._covers(here)):
            return None
        self._chosen_here, self._hessian = True, None
        return HessianRequest([self._choose(here)], device=self._device)

    def renewal(self, here: Point) -> HessianRequest | None:
        """It costs only a number for each row."""
        assert self._hessian is not None
        if self._problem.loss.is_quadratic:
            return None
        return HessianRequest(self._hessian.blocks, device=self._device)

    def learn(self, here: Point, before: Point | None) -> None:
        self._hessian = here.hessian or self._hessian
        self._chosen_here &= before is None
        self._has_stalled |= here.variables is self._stepped_from  # the step was of no use

    def step(self, here: Point) -> Array:
        assert self._hessian is not None
        (block,), penalty, C = self._hessian.blocks, self._problem.penalty, self._problem.C
        centre, solved = here.variables[0, block], np.zeros(here.variables.shape)
        of_losses = here.gradient[0, block] - penalty.l2 * centre * (block < self._norms.size)
        scaled = penalty._replace(l1=penalty.l1 / C, l2=penalty.l2 / C)
        solved[0, block], came_easily = self._device.minimise(
            of_losses / C, centre, scaled, _FINE if self._complete else _ROUGH
        )
        self._has_stalled = not came_easily or self._gains_nothing()
        self._stepped_from = here.variables
        return solved - here.variables

    def _gains_nothing(self) -> bool:
        gaps = self._task.gap_by_pass
        return self._complete and len(gaps) > 4 and self._task.gap > 0.9 * gaps[-4]

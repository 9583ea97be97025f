"""Dual ascent on a working set of rows, on the device.

The host sends each member's score in place of the weights, and gets duals back. It merges them in
float64, so neither the device's rounding nor the age of its scores can harm the certificate.
"""

import math
from collections.abc import Iterable

import numpy as np

from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Batch, Live, scores_of
from snugfit.linear.backends.backend import RowSolver
from snugfit.linear.backends.gpu.merging import merge_duals
from snugfit.linear.backends.gpu.row_pages import RowPages
from snugfit.linear.backends.gpu.steps import Equipment, Start, Steps, fixed_bytes
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

_AIM = 0.7  # of the target, since the device only estimates its gap
_ENOUGH_PROGRESS = 0.5
# In the time of the CPU's row updates:
_EXCHANGE_COST, _STEP_COST, _LAUNCH_COST = 3, 0.005, 30


class GpuRows(RowSolver):
    """The CPU takes over a set on which float32 gains too little."""

    def __init__(
        self,
        equipment: Equipment,
        problem: Problem,
        live: Live,
        source: Source,
        room: int,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(problem, live, rng)
        self._bus = equipment.bus
        self._pages = RowPages(equipment, source, room - fixed_bytes(source.features))
        self.capacity, proximal = self._pages.capacity, live.zone is not None
        most, width = self.capacity.rows, source.features
        self._steps = Steps(
            equipment, self._pages.pages, most, width, rates=proximal, held=proximal
        )

    def admit(self, members: Batch, survivors: Array) -> None:
        super().admit(members, survivors)
        self._last_gap, self._is_spent = math.inf, False
        count = members.duals.size
        self._arrivals: Iterable[int] = self._pages.replace(members.rows, count, survivors)

    @np.errstate(all="ignore")  # what overflows float32 fails the line search
    def improve(self, moving: Array, gap: float, target: float, stride: float) -> float:
        self._is_spent |= gap > _ENOUGH_PROGRESS * self._last_gap
        if self._is_spent:
            return super().improve(moving, gap, target, stride)
        self._last_gap, size = gap, self._members.duals.size
        self._start(stride)
        steps, _ = self._steps.run(lambda _: _AIM * self._problem.C * target)
        proposed = self._steps.variables(self._members.duals)
        merge_duals(self._problem, self._members, proposed, self._live, stride)
        return _EXCHANGE_COST * size + steps * (_STEP_COST * size + _LAUNCH_COST)

    def release(self) -> None:
        super().release()
        del self._arrivals

    def _start(self, stride: float) -> None:
        live, steps, (_, targets, weights, duals) = self._live, self._steps, self._members
        if live.zone is not None:
            self._bus.write(steps.shared.held, live.table[::2])
            self._bus.write(steps.shared.rates, live.table[1::2])
        # A Poisson dual may reach its target, and must not pass it.
        below = targets.astype(np.float32)
        below = np.where(below > targets, np.nextafter(below, -np.inf), below)
        scores, costs = scores_of(self._members, live), self._problem.C * weights
        steps.start(
            Start(scores, below, costs, duals, self._problem.loss, stride, live.zone or (0, 0))
        )
        for count in self._arrivals:  # those in place are stepped while the others cross the bus
            if count:
                steps.let_in(count)
                steps.keep_busy()
        steps.let_in(duals.size)

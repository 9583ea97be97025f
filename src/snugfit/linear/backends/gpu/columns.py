"""A working set of whole columns on the device, and the quadratic model that they give."""

import numpy as np
import torch

from snugfit.data.rows import Rows
from snugfit.data.source import Source
from snugfit.linear.backends.gpu.arena import aligned
from snugfit.linear.backends.gpu.row_pages import DENSE_PADDING
from snugfit.linear.backends.gpu.step_kernels import Pages
from snugfit.linear.backends.gpu.steps import ITEM_BYTES, Equipment, Start, Steps, fixed_bytes
from snugfit.linear.backends.gram import Chosen, gather
from snugfit.linear.objective.penalty import Penalty
from snugfit.memory.arrays import Array

MOST_HELD = 2**16
_MOST_ROWS = 2**30
_FULL, _FINER = 0.6, 0.02
_EASY = 0.1  # the share of the squared slope that a solve may leave


def columns_within(source: Source, room: int) -> int:
    each = 4 * aligned(source.rows, DENSE_PADDING) + ITEM_BYTES + 4 + 8
    most = (room - fixed_bytes(source.rows)) // each
    return min(most, source.features + 1, MOST_HELD) * (source.rows <= _MOST_ROWS)


class GpuColumns:
    def __init__(self, equipment: Equipment, source: Source, most: int) -> None:
        device, arena, self._bus = equipment
        self.most, self._features = most, source.features
        self._table = arena.take(most, dtype=torch.int32)
        self._values = arena.take(most, aligned(source.rows, DENSE_PADDING))
        self._new_slots = arena.take(most, dtype=torch.int64)
        with device.on(device.kernels):
            self._values[:, source.rows :].zero_()
        pages = Pages(self._table, None, None, self._values)
        self._steps = Steps(equipment, pages, most, source.rows, rates=True, held=False)
        self._columns, self._slots = np.empty(0, np.int64), np.empty(0, np.int64)

    def choose(self, columns: Array, shifts: Array) -> None:
        slots, is_held = np.empty(columns.size, np.int64), np.isin(columns, self._columns)
        slots[is_held] = self._slots[np.searchsorted(self._columns, columns[is_held])]
        self._new = new = columns[~is_held]
        slots[~is_held] = np.setdiff1d(np.arange(self.most), slots[is_held])[: new.size]
        self._columns, self._slots, self._rows_done = columns, slots, 0
        self._bus.write(self._table, slots)
        self._bus.write(self._new_slots, slots[~is_held])
        features = new[new < self._features]
        self._chosen = Chosen(features, shifts[features], np.ones(features.size))
        self._places = np.full(self._features, -1, np.int32)
        self._places[features] = np.arange(features.size)

    def add(self, rows: Rows, curvatures: Array) -> None:
        first, self._rows_done = self._rows_done, self._rows_done + curvatures.size
        self._bus.write(self._steps.shared.rates[first:], curvatures)
        count = self._new.size
        for some in self._bus.pieces(curvatures.size, 4 * count) if count else ():
            tile = np.empty((some.stop - some.start, self._chosen.features.size + 1), np.float32)
            gather(rows, np.arange(some.start, some.stop), self._chosen, self._places, tile)
            with self._bus.landed(tile[:, :count]) as (landed,):
                places = self._values[:, first + some.start : first + some.stop]
                places.index_copy_(0, self._new_slots[:count], landed.T)

    def minimise(
        self, gradient: Array, centre: Array, penalty: Penalty, accuracy: float
    ) -> tuple[Array, bool]:
        penalised, steps = self._columns < self._features, self._steps
        steps.start(Start(gradient, penalised, np.ones(centre.size), centre, penalty))
        steps.let_in(centre.size)
        _, left = steps.run(lambda first: accuracy**2 * first)
        found = steps.variables(centre)
        if np.count_nonzero(found) > _FULL * self.most:  # a rough solution has a false support
            _, left = steps.run(lambda first: (_FINER * accuracy) ** 2 * first)
            found = steps.variables(centre)
        if not np.isfinite(found).all():
            return centre, False
        return found, left <= _EASY and bool((found != centre).any())

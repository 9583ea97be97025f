"""The GPU as a backend. What it has no kernel or no room for stays with the CPU."""

from typing import Any

import numpy as np
import torch

from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Live
from snugfit.linear.backends.backend import Backend, DeviceColumns, RowSolver
from snugfit.linear.backends.gpu.arena import ALIGNMENT, Arena
from snugfit.linear.backends.gpu.bus import Bus, lane_bytes
from snugfit.linear.backends.gpu.columns import MOST_HELD, GpuColumns, columns_within
from snugfit.linear.backends.gpu.device import Device
from snugfit.linear.backends.gpu.formulas import FORMULAS
from snugfit.linear.backends.gpu.grams import GpuGrams
from snugfit.linear.backends.gpu.row_pages import row_bytes
from snugfit.linear.backends.gpu.rows import GpuRows
from snugfit.linear.backends.gpu.steps import Equipment, fixed_bytes
from snugfit.linear.backends.gram import Chosen, Grams, Variables
from snugfit.linear.objective.problem import Problem
from snugfit.memory.limits import MB, LimitSetting

_LEAST_ROWS = 16
_FOR_GRAMS = 512 * MB
_LEAST_GRAM_SIDE = 64


class Gpu(Backend):
    sums_by_group, is_eager = False, True

    def __init__(self, limit: LimitSetting, source: Source, tasks: int, scores: int) -> None:
        """It takes no more of the limit than all the data would, for each of the `tasks`."""
        device = Device()
        data = fixed_bytes(max(source.features, source.rows)) + 2 * source.rows * row_bytes(source)
        dense_row = 4 * source.features + 128 if source.layout.dense else 0
        widest = max(dense_row, 8 * (min(source.features, MOST_HELD) + 1 + 2 * scores), 512)
        side = min(scores * (source.features + 1), _LEAST_GRAM_SIDE)
        least = max(self.least_for_rows(source), 16 * side * side + 4 * ALIGNMENT * scores)
        least = 2 * (least + lane_bytes(0, widest))
        self.arena = Arena(device, limit, least, _FOR_GRAMS + least + int(tasks * data))
        self.bus = Bus(device, self.arena, widest)
        self.name, self.room = device.name, self.arena.free
        self._equipment, self._lanes_end = Equipment(device, self.arena, self.bus), self.arena.used

    def close(self) -> None:
        """The allocator knows only the stream that made the arena, so ours must be done with it."""
        self._equipment.device.finish()
        del self._equipment, self.arena, self.bus
        torch.cuda.empty_cache()

    def clear(self) -> None:
        self.arena.used = self._lanes_end

    def least_for_rows(self, source: Source) -> int:
        return fixed_bytes(source.features) + int(_LEAST_ROWS * row_bytes(source)) + 1

    def row_solver(
        self, problem: Problem, live: Live, source: Source, rng: np.random.Generator, tasks: int
    ) -> RowSolver:
        if type(problem.loss) not in FORMULAS:
            return super().row_solver(problem, live, source, rng, tasks)
        return GpuRows(self._equipment, problem, live, source, self.room // tasks, rng)

    def grams(self, chosen: Chosen, lists: list[Variables], features: int, dtype: Any) -> Grams:
        sizes = (8 * each.places.size * (each.places.size + 1) + 2 * ALIGNMENT for each in lists)
        # A smaller matrix would cost many more passes, and the kernel makes only square ones.
        if sum(sizes) > self.arena.free or lists[0].pivots is not None:
            return super().grams(chosen, lists, features, dtype)
        return GpuGrams(self._equipment, chosen, lists, features, dtype)

    def device_columns(self, source: Source, least: int) -> DeviceColumns | None:
        most = columns_within(source, self.arena.free)
        return GpuColumns(self._equipment, source, most) if most >= least else None

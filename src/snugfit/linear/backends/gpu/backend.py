"""The GPU behind the backends' protocol."""

from typing import Any

import numpy as np
import torch

from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Live
from snugfit.linear.backends.backend import HeldColumns, RowSolver
from snugfit.linear.backends.cpu import CpuRows
from snugfit.linear.backends.gpu.arena import ALIGNMENT, Arena
from snugfit.linear.backends.gpu.bus import Bus
from snugfit.linear.backends.gpu.columns import GpuColumns, columns_within
from snugfit.linear.backends.gpu.device import Device
from snugfit.linear.backends.gpu.grams import GpuGrams
from snugfit.linear.backends.gpu.row_pages import row_bytes
from snugfit.linear.backends.gpu.rows import GpuRows
from snugfit.linear.backends.gpu.steps import Equipment, fixed_bytes
from snugfit.linear.backends.gram import Chosen, Grams, Variables
from snugfit.linear.objective.problem import Problem
from snugfit.memory.limits import MB, LimitSetting

_LEAST_ROWS = 16
_FOR_GRAMS = 512 * MB
_MOST_CHOSEN = 2**16  # features in a Gram matrix or a set of columns


class Gpu:
    is_remote = True

    def __init__(self, limit: LimitSetting, source: Source, tasks: int, scores: int) -> None:
        """It takes no more of the limit than all the data would, for each of the `tasks`."""
        device = Device()
        data = fixed_bytes(max(source.features, source.rows)) + 2 * source.rows * row_bytes(source)
        self.arena = Arena(device, limit, _FOR_GRAMS + int(tasks * data))
        dense_row = 4 * source.features + 128 if source.layout.dense else 0
        gram_row = 8 * (min(source.features, _MOST_CHOSEN) + 1 + 2 * scores)
        self.bus = Bus(device, self.arena, max(dense_row, gram_row, ALIGNMENT + 8))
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
        self.arena.require(self.least_for_rows(source), f"{source.features:,} features")
        finisher = CpuRows(problem, live, rng)
        return GpuRows(self._equipment, problem, live, source, self.room // tasks, finisher)

    def grams(
        self, chosen: Chosen, lists: list[Variables], features: int, dtype: Any, threads: int
    ) -> Grams:
        sizes = (8 * each.places.size * (each.places.size + 1) + 2 * ALIGNMENT for each in lists)
        self.arena.require(sum(sizes), "a Gram matrix")
        return GpuGrams(self._equipment, chosen, lists, features, dtype)

    def held_columns(self, source: Source, least: int) -> HeldColumns | None:
        most = columns_within(source, self.arena.free)
        return GpuColumns(self._equipment, source, most) if most >= least else None

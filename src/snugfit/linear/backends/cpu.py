"""The CPU as a backend. Its fast memory is the working set itself."""

from typing import Any

import numpy as np

from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Batch, Live, ascend
from snugfit.linear.backends.backend import UNLIMITED, Capacity, RowSolver
from snugfit.linear.backends.gram import Chosen, DenseGrams, Grams, Variables
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

_LEAST_UPDATES_PER_CHECK = 2000


class Cpu:
    room, sums_by_group, is_eager = UNLIMITED, True, False

    def clear(self) -> None:
        pass

    def least_for_rows(self, source: Source) -> int:
        return 1

    def row_solver(
        self, problem: Problem, live: Live, source: Source, rng: np.random.Generator, tasks: int
    ) -> RowSolver:
        return CpuRows(problem, live, rng)

    def grams(self, chosen: Chosen, lists: list[Variables], features: int, dtype: Any) -> Grams:
        return DenseGrams(chosen, lists, features, dtype)

    def held_columns(self, source: Source, least: int) -> None:
        """Their Gram matrix serves a CPU better."""


class CpuRows:
    capacity = Capacity()

    def __init__(self, problem: Problem, live: Live, rng: np.random.Generator) -> None:
        self._problem, self._live, self._rng = problem, live, rng

    def admit(self, members: Batch, survivors: Array) -> None:
        self._members = members

    def improve(self, moving: Array, gap: float, target: float, stride: float) -> float:
        size = self._members.duals.size
        # Enough updates that checking on all the members stays a small part of the work.
        epochs = -(-max(2 * size, _LEAST_UPDATES_PER_CHECK) // moving.size)
        order = self._rng.permuted(np.tile(moving, (epochs, 1)), axis=1).ravel()
        ascend(self._problem, self._members, order, self._live, stride)
        return order.size + size

    def release(self) -> None:
        del self._members

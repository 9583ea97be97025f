"""What the solvers ask of a device, and how the CPU does it. A GPU overrides what it can do.

Passes, selection and the certificate are not a backend's job.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from snugfit.data.rows import Rows
from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Batch, Live, ascend
from snugfit.linear.backends.gram import Chosen, DenseGrams, Grams, Variables
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

UNLIMITED = 2**62
_LEAST_UPDATES_PER_CHECK = 2000


class Capacity(NamedTuple):
    """How much of a working set a device holds."""

    rows: int = UNLIMITED
    entries: int = UNLIMITED
    page: int = 1  # a row takes up a whole number of pages of this many entries


class RowSolver:
    """Dual ascent on a working set. It keeps the members' duals and the live weights in step.

    The intercept moves like the weight of a feature whose square is `stride`.
    """

    capacity = Capacity()

    def __init__(self, problem: Problem, live: Live, rng: np.random.Generator) -> None:
        self._problem, self._live, self._rng = problem, live, rng

    def admit(self, members: Batch, survivors: Array) -> None:
        """The members are now those at these places among the last ones, and then new rows."""
        self._members = members

    def improve(self, moving: Array, gap: float, target: float, stride: float) -> float:
        """Work on the set's `gap`, towards `target`. Returns the cost, in the CPU's row updates."""
        size = self._members.duals.size
        # Enough updates that checking on all the members stays a small part of the work.
        epochs = -(-max(2 * size, _LEAST_UPDATES_PER_CHECK) // moving.size)
        order = self._rng.permuted(np.tile(moving, (epochs, 1)), axis=1).ravel()
        ascend(self._problem, self._members, order, self._live, stride)
        return order.size + size

    def release(self) -> None:
        """The members' arrays are about to be freed."""
        del self._members


class DeviceColumns(Protocol):
    """A working set of whole columns. The number after the last feature is the constant 1."""

    most: int

    def choose(self, columns: Array, shifts: Array) -> None:
        """The next pass brings those that are not held yet, to be centred on their `shifts`."""

    def add(self, rows: Rows, curvatures: Array) -> None:
        """The next rows of that pass."""

    def minimise(
        self, gradient: Array, centre: Array, penalty: Penalty, accuracy: float
    ) -> tuple[Array, bool]:
        """A lower point of the losses' model plus `penalty`, and whether it came easily."""


class Backend:
    room = UNLIMITED  # in bytes, for what it holds
    sums_by_group = True  # whether threads may each sum Gram matrices, of sparse rows too
    is_eager = False  # whether a working set is worth solving even where passes alone do well

    def clear(self) -> None:
        """All that it has made so far is out of use."""

    def least_for_rows(self, source: Source) -> int:
        """The room that one `row_solver` needs."""
        return 1

    def row_solver(
        self, problem: Problem, live: Live, source: Source, rng: np.random.Generator, tasks: int
    ) -> RowSolver:
        """One of as many as there are `tasks`, which share the room."""
        return RowSolver(problem, live, rng)

    def grams(self, chosen: Chosen, lists: list[Variables], features: int, dtype: Any) -> Grams:
        return DenseGrams(chosen, lists, features, dtype)

    def device_columns(self, source: Source, least: int) -> DeviceColumns | None:
        """If it has room for `least` of them. Their Gram matrix serves a CPU better."""
        return None

"""What the solvers ask of a device. Passes, selection and the certificate are not its job."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from snugfit.data.rows import Rows
from snugfit.data.source import Source
from snugfit.linear.backends.ascent import Batch, Live
from snugfit.linear.backends.gram import Chosen, Grams, Variables
from snugfit.linear.objective.penalty import Penalty
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array

UNLIMITED = 2**62


class Capacity(NamedTuple):
    """How much of a working set a device holds."""

    rows: int = UNLIMITED
    entries: int = UNLIMITED
    page: int = 1  # a row takes up a whole number of pages of this many entries


class RowSolver(Protocol):
    """Dual ascent on a working set. It keeps the members' duals and the live weights in step.

    The intercept moves like the weight of a feature whose square is `stride`.
    """

    capacity: Capacity

    def admit(self, members: Batch, survivors: Array) -> None:
        """The members are now those at these places among the last ones, and then new rows."""

    def improve(self, moving: Array, gap: float, target: float, stride: float) -> float:
        """Work on the set's `gap`, towards `target`. Returns the cost, in the CPU's row updates."""

    def release(self) -> None:
        """The members' arrays are about to be freed."""


class HeldColumns(Protocol):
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


class Backend(Protocol):
    room: int  # in bytes, for what it holds
    sums_by_group: bool  # whether threads may each sum Gram matrices, of sparse rows too
    is_eager: bool  # whether a working set is worth solving even where passes alone do well

    def clear(self) -> None:
        """All that it has made so far is out of use."""

    def least_for_rows(self, source: Source) -> int:
        """The room that one `row_solver` needs."""

    def row_solver(
        self, problem: Problem, live: Live, source: Source, rng: np.random.Generator, tasks: int
    ) -> RowSolver:
        """One of as many as there are `tasks`, which share the room."""

    def grams(self, chosen: Chosen, lists: list[Variables], features: int, dtype: Any) -> Grams: ...

    def held_columns(self, source: Source, least: int) -> HeldColumns | None:
        """If it has room for `least` of them."""

"""Least-squares tasks on the same rows have the same curvature, so one Gram matrix serves them."""

import numpy as np

from snugfit.linear.solvers.newton.curvature import Curvature, Wish
from snugfit.linear.solvers.task import Task


def group_of(task: Task) -> object:
    """The same for tasks that can share."""
    if not task.has_constant_curvature:
        return task
    return task.view.counts_of, task.problem.penalty.has_corner


class Sharing:
    def __init__(self, tasks: list[Task], most_side: int) -> None:
        self._groups = {task: group_of(task) for task in tasks}
        self._most_side = most_side
        self._latest: dict[object, Curvature] = {}

    def is_shared(self, task: Task) -> bool:
        return list(self._groups.values()).count(self._groups[task]) > 1

    def leave(self, task: Task) -> None:
        self._groups[task] = task

    def merge(self, wishes: dict[Task, Wish]) -> dict[Task, Wish]:
        """One for the first task of each group. What does not fit is wished for again later."""
        firsts: dict[object, Task] = {}
        merged: dict[Task, Wish] = {}
        for task, wish in wishes.items():
            self._latest.pop(self._groups[task], None)
            first = firsts.setdefault(self._groups[task], task)
            merged[first] = wish if first is task else self._both(merged[first], wish)
        return merged

    def deliver(self, task: Task, made: Curvature | None) -> Curvature | None:
        """What the task gets, given what the pass made for it. Ask in the order of `merge`."""
        group = self._groups[task]
        if made and group is not task:
            self._latest[group] = made
        return made or self._latest.get(group)

    def _both(self, first: Wish, second: Wish) -> Wish:
        block = np.union1d(first.blocks[0], second.blocks[0])
        if block.size > self._most_side:
            return first
        precise, diagonal = first.precise or second.precise, first.diagonal or second.diagonal
        return Wish(
            [block], max(first.keep, second.keep), precise, diagonal, max(first.rows, second.rows)
        )

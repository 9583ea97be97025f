"""Least-squares tasks on the same rows have the same Hessian, so one matrix serves them."""

import numpy as np

from snugfit.linear.solvers.newton.hessian import Hessian, HessianRequest
from snugfit.linear.solvers.task import Task


def group_of(task: Task) -> object:
    """The same for tasks that can share."""
    if not task.problem.loss.is_quadratic:
        return task
    return task.view.counts_of, task.problem.penalty.sparsifies


class Sharing:
    def __init__(self, tasks: list[Task], most_side: int) -> None:
        self._groups = {task: group_of(task) for task in tasks}
        self._most_side = most_side
        self._latest: dict[object, Hessian] = {}

    def is_shared(self, task: Task) -> bool:
        return list(self._groups.values()).count(self._groups[task]) > 1

    def leave(self, task: Task) -> None:
        self._groups[task] = task

    def merge(self, requests: dict[Task, HessianRequest]) -> dict[Task, HessianRequest]:
        """One for the first task of each group. What does not fit is requested again later."""
        firsts: dict[object, Task] = {}
        merged: dict[Task, HessianRequest] = {}
        for task, request in requests.items():
            self._latest.pop(self._groups[task], None)
            first = merged.setdefault(owner := firsts.setdefault(self._groups[task], task), request)
            if owner is not task and first.blocks:
                block = np.union1d(first.blocks[0], request.blocks[0])
                keep, precise = max(first.keep, request.keep), first.precise or request.precise
                if block.size <= self._most_side:
                    merged[owner] = first._replace(blocks=[block], keep=keep, precise=precise)
        return merged

    def deliver(self, task: Task, made: Hessian | None) -> Hessian | None:
        """What the task gets, given what the pass made for it. Ask in the order of `merge`."""
        group = self._groups[task]
        if made and group is not task:
            self._latest[group] = made
        return made or self._latest.get(group)

"""The loop over passes: which tasks take part, when to stop, and how to go on after a stop."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from snugfit.data.source import KEEPS_LOSING, MOST_LOSSES
from snugfit.errors import InputError, MemoryLimitError
from snugfit.execution.columns import sample_norms
from snugfit.execution.shard import StateLostError
from snugfit.linear.objective.bounds import Bounds
from snugfit.linear.solvers import in_memory, routes
from snugfit.linear.solvers.dual.gpu.solver import open_gpu_dual_ascent
from snugfit.linear.solvers.dual.solver import open_dual_ascent
from snugfit.linear.solvers.newton.solver import open_newton
from snugfit.linear.solvers.task import OVERFLOW, Task, Workspace, log
from snugfit.memory import meter
from snugfit.memory.arrays import Array
from snugfit.runtime.checkpoint import Checkpoint, Fill, State


class Solver(Protocol):
    name: str  # in a checkpoint
    tasks: list[Task]  # those of the offered ones that it has room for

    def run_pass(self, tasks: list[Task]) -> None:
        """Offer each a point and its bounds. Mark it `finished` or `stalled` when it is."""

    def snapshot(self) -> tuple[State, Iterator[Array]]: ...

    def restore(self, state: State, fill: Fill) -> None: ...


class Driver:
    """Solves tasks, as many at a time as the limit allows."""

    def __init__(
        self, tasks: list[Task], workspace: Workspace, checkpoint: Checkpoint | None = None
    ) -> None:
        self._tasks = tasks
        self._workspace = workspace
        self._checkpoint = checkpoint
        self._saved_solver: tuple[State, Fill] | None = None
        self.gap_by_pass: list[float] = []  # of the task that is furthest from its optimum

    def solve(self) -> None:
        if in_memory.solve_in_memory(self._tasks, self._workspace):
            self._workspace.placement.choose(self._workspace.source, self._workspace.encode, 0.0)
            for task in self._tasks:
                task.route, task.route_reason, task.finished = routes.NEWTON, in_memory.REASON, True
                task.gap_by_pass.append(task.gap)
            self.gap_by_pass.append(max(task.gap for task in self._tasks))
            self._workspace.job.progress.passed(1, self.gap_by_pass[-1])
            return
        self._norms = sample_norms(self._workspace.source, self._workspace.executor)
        if not math.isfinite(self._norms.mean_square):
            raise InputError(OVERFLOW)
        self._place()
        losses = Counter[int]()  # by pass
        with ExitStack() as stack:
            if self._checkpoint and self._checkpoint.path.exists():
                self._resume(self._checkpoint, *stack.enter_context(self._checkpoint.load()))
            while waiting := [task for task in self._tasks if not task.finished]:
                try:
                    with ExitStack() as turn:
                        self._run(self._open_solver(waiting, turn))
                except StateLostError:
                    losses[len(self.gap_by_pass)] += 1
                    if losses[len(self.gap_by_pass)] == MOST_LOSSES:
                        raise InputError(KEEPS_LOSING.format(self._workspace.source.name)) from None
                    log.debug("The solver's state is lost. It goes on from the best weights.")
        meter.return_freed_memory()

    def _run(self, solver: Solver) -> None:
        job = self._workspace.job
        saved, self._saved_solver = self._saved_solver, None
        if saved and saved[0]["tasks"] == self._numbers(solver):
            solver.restore(*saved)
        stalled = [task.stalled for task in solver.tasks]
        while live := [
            task
            for task, before in zip(solver.tasks, stalled, strict=True)
            if not task.finished and task.stalled <= before
        ]:
            job.progress.stage(f"Pass {len(self.gap_by_pass) + 1}")
            solver.run_pass(live)
            for task in live:
                task.finished |= task.passes_left <= 1
                task.estimate = None if task.finished else task.estimate
                task.gap_by_pass.append(task.gap)
            self.gap_by_pass.append(max(task.gap for task in self._tasks))
            if self._checkpoint:
                with job.timeline.phase("checkpoints"):
                    self._save(self._checkpoint, solver)
            log.debug("Pass %d leaves a gap of %.3g.", len(self.gap_by_pass), self.gap_by_pass[-1])
            job.progress.passed(len(self.gap_by_pass), self.gap_by_pass[-1])

    @property
    def _room(self) -> int:
        results = sum(task.coef.nbytes for task in self._tasks)
        return self._workspace.executor.room(results + self._workspace.placement.host_bytes)

    def _place(self) -> None:
        workspace, tasks, room = self._workspace, self._tasks, self._room
        seconds = sum(routes.core_seconds(task, workspace, self._norms, room) for task in tasks)
        workspace.placement.choose(workspace.source, workspace.encode, seconds)
        log.debug("The device is %s: %s.", workspace.placement.device, workspace.placement.reason)

    def _route(self, tasks: list[Task]) -> None:
        room = self._room
        for task in tasks:
            task.route, task.route_reason = routes.choose(task, self._workspace, self._norms, room)
        for route in dict.fromkeys((task.route, task.route_reason) for task in tasks):
            log.debug("The route is %s: %s. A plan may count on %d bytes.", *route, room)

    def _open_solver(self, waiting: list[Task], stack: ExitStack) -> Solver:
        try:
            return self._open_where_placed(waiting, stack)
        except MemoryLimitError:
            if not self._workspace.placement.may_give_up:
                raise
        self._workspace.placement.give_up()
        return self._open_where_placed(waiting, stack)

    def _open_where_placed(self, waiting: list[Task], stack: ExitStack) -> Solver:
        workspace, room = self._workspace, self._room
        for task in waiting:
            self._start_from_a_neighbour(task)
        self._route(waiting)
        tasks = [task for task in waiting if task.route == routes.DUAL_ASCENT]
        patiences: list[float] = [routes.patience(task, workspace, room) for task in tasks]
        if not tasks:
            try:
                return stack.enter_context(open_newton(waiting, workspace, room))
            except MemoryLimitError:
                tasks = [task for task in waiting if task.stalled]
                if not tasks or workspace.placement.may_give_up:
                    raise
            limit = "memory limit" + ", or device memory limit," * bool(workspace.placement.gpus)
            workspace.job.progress.note(
                f"This fit is slow, and a higher {limit} would speed it up."
            )
            for task in tasks:
                task.route, task.route_reason = routes.DUAL_ASCENT, "no faster route has room"
            patiences = [math.inf] * len(tasks)
        if workspace.placement.gpus:
            return stack.enter_context(open_gpu_dual_ascent(tasks, patiences, workspace, room))
        return stack.enter_context(open_dual_ascent(tasks, patiences, workspace, self._norms, room))

    def _start_from_a_neighbour(self, task: Task) -> None:
        """The last solved task of the same view has the nearest strength on a path."""
        if not task.warm:
            for other in reversed(self._tasks):
                if other.finished and other.view is task.view:
                    task.coef[:], task.intercept[:], task.warm = other.coef, other.intercept, True
                    return

    def _numbers(self, solver: Solver) -> list[object]:
        return [solver.name, *map(self._tasks.index, solver.tasks)]

    def _save(self, checkpoint: Checkpoint, solver: Solver) -> None:
        solver_state, vectors = solver.snapshot()
        tasks = [
            [task.intercept.tolist(), task.bounds, task.gap_by_pass, task.warm, task.stalled]
            for task in self._tasks
        ]
        state = {
            "tasks": tasks,
            "gap_by_pass": self.gap_by_pass,
            "solver": solver_state | {"tasks": self._numbers(solver)},
        }
        checkpoint.save(state, itertools.chain((task.coef for task in self._tasks), vectors))

    def _resume(self, checkpoint: Checkpoint, state: State, fill: Fill) -> None:
        self.gap_by_pass = state["gap_by_pass"]
        note = f"Going on from pass {len(self.gap_by_pass)} of {checkpoint.path}."
        self._workspace.job.progress.note(note)
        if state.get("has_old_features") and (kept := checkpoint.old_features) is not None:
            for task, (intercept, _, gaps, *_) in zip(self._tasks, state["tasks"], strict=True):
                fill(coef := np.empty((len(task.coef), kept.size)))
                task.coef[:], task.intercept[:] = coef[:, kept], intercept
                task.gap_by_pass, task.warm = gaps, True
            return
        for task, saved in zip(self._tasks, state["tasks"], strict=True):
            fill(task.coef)
            task.intercept[:], bounds, task.gap_by_pass, task.warm, task.stalled = saved
            task.bounds = Bounds(*bounds)
            task.finished = task.is_close or (
                task.passes_left <= 0 and task.bounds.primal < math.inf
            )
        self._route(self._tasks)
        self._saved_solver = state["solver"], fill

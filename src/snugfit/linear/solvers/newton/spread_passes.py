"""The same passes, made by workers. Their sums are added, so the split hardly matters."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from snugfit.data.columns import mean_of
from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.newton.gradient_pass import Answer, Question
from snugfit.linear.solvers.newton.passes import LocalPasses, load_pass_kernels
from snugfit.linear.solvers.newton.sizes import worker_shape
from snugfit.linear.solvers.placement import DeviceRequest, Placement, Use
from snugfit.linear.solvers.plan import reserve_plan
from snugfit.linear.solvers.task import Task, Workspace
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import serial_blas
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result


class _Brief(NamedTuple):
    """What a worker must know to make room for a pass."""

    encode: LabelEncoder
    problems: list[Problem]
    device: DeviceRequest
    seconds_per_row: float  # that a GPU could save in the whole fit
    sides: tuple[int, ...] = ()  # of the Gram matrices
    centred: bool = False


class SpreadPasses:
    def __init__(self, workspace: Workspace, tasks: list[Task]) -> None:
        self._workspace, placement = workspace, workspace.placement
        problems, seconds = [task.problem for task in tasks], placement.seconds
        self._brief = _Brief(
            workspace.encode, problems, placement.request, seconds / workspace.source.rows
        )

    def means(self) -> Array:
        return mean_of(self._ask(LocalPasses.means, self._brief))

    def squares(self, shifts: Array) -> Array:
        return reduce(np.add, self._ask(partial(LocalPasses.squares, shifts=shifts), self._brief))

    def answer(self, question: Question) -> Answer:
        requests = [entry.request for entry in question.entries + question.riders]
        brief = self._brief._replace(
            sides=tuple(b.size for each in requests if each.wish for b in each.wish.blocks),
            centred=any(each.centres for each in requests),
        )
        answers = self._ask(partial(LocalPasses.answer, question=question), brief)
        total = next(answers)
        for answer in answers:
            total.add(answer)
            del answer  # before the next one arrives
        return total

    def _ask(self, work: Callable[[LocalPasses], Result], brief: _Brief) -> Iterator[Result]:
        source, _, job, _, placement = self._workspace
        for result, use in source.gather(partial(_on_a_worker, work, brief), job):
            if brief.sides:
                placement.hear(use)
            yield result
            del result


def _on_a_worker(
    work: Callable[[LocalPasses], Result], brief: _Brief, source: Source, job: Job
) -> tuple[Result, Use]:
    count, scores = len(brief.problems), max(problem.scores for problem in brief.problems)
    with closing(
        Placement(brief.device if brief.sides else DeviceRequest("cpu"), job)
    ) as placement:
        placement.choose(source, count, scores, brief.seconds_per_row * source.rows)
        workspace = Workspace(source, brief.encode, job, 0, placement)
        load_pass_kernels(workspace, brief.problems, centred=brief.centred)
        shape_for = partial(worker_shape, count, scores, brief.sides, source)
        with reserve_plan(workspace, job.budget.nominal_room(0), shape_for) as plan, serial_blas():
            return work(LocalPasses(workspace, plan, source.row_state)), placement.use

"""The one interface through which a solver reaches the data.

A solver hands over a `Pass`, which says what to compute on a shard of the rows and how the
results combine. The executor decides where the shards are, and how many threads each has.
"""

import functools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, Generic, Protocol, TypeVar

from snugfit.data.source import MESSAGE_COPIES, Source
from snugfit.data.windows import LabelEncoder
from snugfit.execution.footprint import Footprint
from snugfit.execution.shard import Shard, reserve_shard
from snugfit.runtime.blas import serial_blas
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result


class Sized(Protocol):
    @property
    def footprint(self) -> Footprint: ...


Plan = TypeVar("Plan", bound=Sized)


class Pass(ABC, Generic[Result]):
    """It may be pickled, and it may be run twice."""

    @abstractmethod
    def run(self, shard: Shard) -> Result: ...

    def run_on_gpu(self, shard: Shard) -> Result:
        """The same, for a shard that has a GPU. By default the host does the work."""
        return self.run(shard)

    def combine(self, first: Result, second: Result) -> Result:
        """The result for the rows of both. It may reuse `first`, which is the default's answer."""
        return first

    def finish(self, total: Result, shard: Shard) -> Any:
        """What the solver gets. It runs once, beside any one of the shards."""
        return total


Runner = Callable[[Pass[Any]], Any]
Scan = Callable[[Shard], Iterable[Result]]


class Executor(ABC):
    def __init__(self, source: Source, encode: LabelEncoder | None, job: Job) -> None:
        self._source, self._encode, self._job = source, encode, job

    def room(self, held_bytes: int) -> int:
        """What a plan may count on, beside `held_bytes`. It follows from the stated limits."""
        return self._job.budget.nominal_room(self._source.held_bytes + held_bytes)

    @abstractmethod
    def open(
        self, plan_for: Callable[[int], Plan], room: int, purpose: str
    ) -> AbstractContextManager[tuple[Plan, Runner]]:
        """Reserve a plan for `room`, or for less. `plan_for(0)` is the least that will do.

        Yields the plan and what runs passes. A shard's state lasts from one pass to the next.
        """

    @abstractmethod
    def stream(
        self, scan: Scan[Result], footprint: Footprint, row_bytes: int, purpose: str
    ) -> AbstractContextManager[Generator[Result]]:
        """What `scan` yields, in the order of the rows. That is `row_bytes` for each."""

    def run_once(self, one: Pass[Any], footprint: Footprint, purpose: str) -> Any:
        with self.open(lambda _: footprint, 0, purpose) as (_, run):
            return run(one)


class ThreadExecutor(Executor):
    """All the rows are one shard, in this process."""

    @contextmanager
    def open(
        self, plan_for: Callable[[int], Plan], room: int, purpose: str
    ) -> Iterator[tuple[Plan, Runner]]:
        plans = _smaller_and_smaller(plan_for, room)
        footprints = [plan.footprint for plan in plans]
        with (
            reserve_shard(self._source, self._encode, self._job, footprints, purpose) as shard,
            closing(shard),
            serial_blas(),
        ):
            plan = plans[footprints.index(shard.footprint)]
            yield plan, lambda one: one.finish(one.run(shard), shard)

    @contextmanager
    def stream(
        self, scan: Scan[Result], footprint: Footprint, row_bytes: int, purpose: str
    ) -> Iterator[Generator[Result]]:
        with (
            reserve_shard(self._source, self._encode, self._job, [footprint], purpose) as shard,
            closing(shard),
            serial_blas(),
            closing(_delegated(scan(shard))) as results,
        ):
            yield results


class ClusterExecutor(Executor):
    """Each worker has a shard. If one is lost, all the shards start again without their state."""

    def room(self, held_bytes: int) -> int:
        return min(super().room(held_bytes), self._source.worker_room or 0)

    @contextmanager
    def open(
        self, plan_for: Callable[[int], Plan], room: int, purpose: str
    ) -> Iterator[tuple[Plan, Runner]]:
        plans, source, job = _smaller_and_smaller(plan_for, room), self._source, self._job
        most = source.worker_room or 0
        most = max(most, _on_worker(plans[-1].footprint) + most // 4)
        plans = [plan for plan in plans if _on_worker(plan.footprint) <= most]
        costs = [_on_client(plan.footprint) for plan in plans]
        with job.budget.reserve(costs[-1], purpose, most=costs[0]) as granted, serial_blas():
            plan = next(plan for plan, cost in zip(plans, costs, strict=True) if cost <= granted)
            footprint = plan.footprint
            footprint = footprint._replace(solver=MESSAGE_COPIES * footprint.message)
            visit = functools.partial(_run, uuid.uuid4().hex, footprint, self._encode, purpose)

            def run(one: Pass[Any]) -> Any:
                finish = functools.partial(_finish, one)
                return source.reduce(functools.partial(visit, one), one.combine, job, finish)

            yield plan, run
            source.reduce(_close, max, job)

    @contextmanager
    def stream(
        self, scan: Scan[Result], footprint: Footprint, row_bytes: int, purpose: str
    ) -> Iterator[Generator[Result]]:
        work = functools.partial(_scan, scan, footprint._replace(solver=0), self._encode, purpose)
        with (
            self._job.budget.reserve(_on_client(footprint), purpose),
            closing(self._source.stream(work, self._job, row_bytes)) as results,
        ):
            yield results


def executor_for(source: Source, encode: LabelEncoder | None, job: Job) -> Executor:
    return (ClusterExecutor if source.worker_room else ThreadExecutor)(source, encode, job)


def _smaller_and_smaller(plan_for: Callable[[int], Plan], room: int) -> list[Plan]:
    """The smaller ones are for a process that holds more than an ordinary one."""
    return [plan_for(room >> shift) for shift in range(max(0, room.bit_length() - 21))] + [
        plan_for(0)
    ]


def _delegated(results: Iterable[Result]) -> Generator[Result]:
    yield from results


def _on_client(footprint: Footprint) -> int:
    return footprint.solver + MESSAGE_COPIES * footprint.message


def _on_worker(footprint: Footprint) -> int:
    own = footprint.shard + footprint.thread + footprint.window
    return own + MESSAGE_COPIES * footprint.message


def _run(
    key: str,
    footprint: Footprint,
    encode: LabelEncoder | None,
    purpose: str,
    one: Pass[Result],
    source: Source,
    job: Job,
) -> Result:
    if key not in source.kept:
        _close(source, job)
        with reserve_shard(source, encode, job, [footprint], purpose) as shard, serial_blas():
            source.kept[key] = shard
            return one.run(shard)
    shard = source.kept[key]
    shard.job = job
    with serial_blas():
        return one.run(shard)


def _finish(one: Pass[Result], total: Result, source: Source) -> Any:
    return one.finish(total, *source.kept.values())


def _close(source: Source, job: Job) -> int:
    while source.kept:
        source.kept.popitem()[1].close()
    return 0


def _scan(
    scan: Scan[Result],
    footprint: Footprint,
    encode: LabelEncoder | None,
    purpose: str,
    source: Source,
    job: Job,
) -> list[Result]:
    with ThreadExecutor(source, encode, job).stream(scan, footprint, 0, purpose) as results:
        return list(results)

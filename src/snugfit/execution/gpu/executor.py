"""The executor whose shards each have a GPU, in this process or on Dask's workers."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder
from snugfit.errors import InputError
from snugfit.execution.executor import Executor, Pass, Plan, Runner, Scan, executor_for
from snugfit.execution.footprint import Footprint
from snugfit.execution.gpu import libraries
from snugfit.execution.gpu.budget import MOST_ROWS, DeviceBudget
from snugfit.execution.shard import Shard, StateLostError
from snugfit.memory.arrays import Array
from snugfit.memory.limits import LimitSetting
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result

if TYPE_CHECKING:
    from snugfit.execution.gpu.rows import Gpu

_STATE_SHARE = 4  # state may take this part of the memory, even if rows then have to stream
_PACKING_ROW_BYTES = 64


class NoGpuError(InputError):
    """Its message says what stands in the way."""


class Use(NamedTuple):
    peak_memory: int  # of any one GPU
    bytes_sent: int
    bytes_returned: int

    @property
    def bytes_moved(self) -> dict[str, int]:
        return {"memory_to_device": self.bytes_sent, "device_to_memory": self.bytes_returned}


class GpuExecutor(Executor):
    """A GPU keeps its rows until their source is closed."""

    def __init__(
        self, source: Source, encode: LabelEncoder | None, job: Job, limit: LimitSetting
    ) -> None:
        """Raises `NoGpuError` unless every shard can have one."""
        super().__init__(source, encode, job)
        self._host, self._limit = executor_for(source, encode, job), limit
        self.host_bytes = self._attach()  # that the libraries have just taken

    @property
    def use(self) -> Use:
        return Use(*self._source.reduce(_use, _joint_use, self._job).tolist())

    def room(self, held_bytes: int) -> int:
        if not self._source.worker_room:
            return self._host.room(held_bytes + libraries.WORKING_BYTES)
        whole = self._host.room(held_bytes)
        return max(whole - self.host_bytes - libraries.WORKING_BYTES, whole // 16)

    @contextmanager
    def open(
        self, plan_for: Callable[[int], Plan], room: int, purpose: str
    ) -> Iterator[tuple[Plan, Runner]]:
        """The plan is also one whose state leaves the devices room for their rows."""
        if self._source.worker_room:  # a lost worker's rows may have gone to others
            self._attach()
        least, passes = plan_for(0).footprint, itertools.count()
        for each in self.budgets if least.device else ():
            each.require(each.state(least))

        def fits(footprint: Footprint) -> bool:
            return all(
                each.state(footprint)
                <= max(each.state(least), each.usable - each.data, each.usable // _STATE_SHARE)
                for each in self.budgets
            )

        while least.device and not fits(plan_for(room).footprint):
            room //= 2

        def planned(room: int) -> _Planned:
            plan = plan_for(room)
            return _Planned(plan, self._with_transfers(plan.footprint))

        with self._host.open(planned, room, purpose) as ((plan, _), run):
            yield plan, lambda one: run(_OnGpu(one, self._limit, is_first=not next(passes)))

    def stream(
        self, scan: Scan[Result], footprint: Footprint, row_bytes: int, purpose: str
    ) -> AbstractContextManager[Generator[Result]]:
        return self._host.stream(scan, footprint, row_bytes, purpose)

    def _attach(self) -> int:
        """Give each shard a GPU. Returns the most of a host's memory that this took."""
        found = self._source.reduce(partial(_attach_gpu, self._limit), operator.add, self._job)
        if obstacle := next((each for each in found if isinstance(each, str)), None):
            raise NoGpuError(obstacle)
        self.budgets: list[DeviceBudget] = [budget for budget, _ in found]
        return max(size for _, size in found)

    def _with_transfers(self, footprint: Footprint) -> Footprint:
        if not footprint.device:
            return footprint
        # PyTorch rounds a pinned buffer up to a power of two. Picked rows are gathered first.
        staging = max(each.staging for each in self.budgets)
        return footprint._replace(
            row=footprint.row + _PACKING_ROW_BYTES,
            shard=footprint.shard + libraries.WORKING_BYTES,
            thread=footprint.thread + (1 << (staging - 1).bit_length()) + 2 * staging,
        )


class _Planned(NamedTuple):
    plan: Any
    footprint: Footprint


@dataclasses.dataclass
class _OnGpu(Pass[Any]):
    one: Pass[Any]
    limit: LimitSetting
    is_first: bool  # of its solver

    def run(self, shard: Shard) -> Any:
        if shard.footprint.repeats and not self.is_first and _OnGpu not in shard.state:
            raise StateLostError
        # A worker that has taken over from one that was lost has no GPU yet.
        found = shard.source.gpu or _attach_gpu(self.limit, shard.source, shard.job)[0]
        if isinstance(found, str):
            raise NoGpuError(f"A worker cannot take over from one that was lost: {found}.")
        gpu = gpu_of(shard)
        with gpu.device.on(gpu.device.kernels):
            if shard.footprint.device and _OnGpu not in shard.state:
                gpu.prepare(shard)
                shard.state[_OnGpu] = True
            return self.one.run_on_gpu(shard)

    def combine(self, first: Any, second: Any) -> Any:
        return self.one.combine(first, second)

    def finish(self, total: Any, shard: Shard) -> Any:
        device = gpu_of(shard).device
        with device.on(device.kernels):
            return self.one.finish(total, shard)


def gpu_of(shard: Shard) -> "Gpu":
    return shard.source.gpu


def _attach_gpu(
    limit: LimitSetting, source: Source, job: Job
) -> list[tuple[DeviceBudget, int] | str]:
    """Give the source a GPU. Returns its budget and the host's bytes, or what stands in the way."""
    obstacle, taken = libraries.load(job, None if source.tensor is None else source.tensor.device)
    if source.rows > MOST_ROWS:
        obstacle = f"one GPU takes at most {MOST_ROWS:,} rows. Share them among Dask's workers"
    if obstacle:
        return [obstacle]
    from snugfit.execution.gpu.rows import Gpu

    source.gpu = source.gpu or Gpu(limit, source)
    return [(source.gpu.budget, taken)]


def _use(source: Source, job: Job) -> Array:
    return source.gpu.use if source.gpu else np.zeros(3, np.int64)


def _joint_use(first: Array, second: Array) -> Array:
    return np.array([max(first[0], second[0]), *(first + second)[1:]])

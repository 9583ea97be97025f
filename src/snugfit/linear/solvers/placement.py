"""Which device a fit runs on, and why."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from snugfit.data.source import Source
from snugfit.errors import InputError, MemoryLimitError
from snugfit.execution.shard import Shard
from snugfit.linear.backends.backend import Backend
from snugfit.linear.backends.gpu import libraries
from snugfit.memory.limits import LimitSetting, check_device_limit
from snugfit.runtime.job import Job

if TYPE_CHECKING:
    from snugfit.linear.backends.gpu.backend import Gpu

DEVICES = ("auto", "cpu", "cuda")
WORTHWHILE_SECONDS = 20  # loading PyTorch, compiling and the transfers have to be repaid


class DeviceRequest(NamedTuple):
    device: str = "auto"
    memory_limit: LimitSetting = "auto"


class Use(NamedTuple):
    device: str
    reason: str
    peak_memory: int


class Placement:
    """On the CPU, until `choose` finds a reason for the GPU."""

    def __init__(self, request: DeviceRequest, job: Job, *, on_workers: bool = False) -> None:
        """A GPU that is asked for by name and cannot be had is refused here, before any work.

        If the work is done `on_workers`, each of them makes its own choice.
        """
        if request.device not in DEVICES:
            raise InputError(
                f'The device is {request.device!r}. Use "auto", "cpu" or "cuda". '
                "CUDA_VISIBLE_DEVICES chooses among GPUs."
            )
        self.request, self._job, self._on_workers = request, job, on_workers
        self._gpu: Gpu | None = None
        self.backend = Backend()
        self.reason = "as asked"
        self._seconds_per_row = 0.0  # of the CPU's, that a GPU could save
        self._elsewhere = Use("cpu", "the workers choose for themselves", 0)
        self.host_bytes = 0  # that the GPU's libraries take of the limit
        if request.device == "cuda":
            check_device_limit(request.memory_limit)
            if not on_workers and (obstacle := self._load_libraries()):
                raise InputError(f'The device is "cuda", but {obstacle}. Or use "auto" or "cpu".')

    @property
    def use(self) -> Use:
        if self._on_workers:
            return self._elsewhere
        if self._gpu:
            return Use("cuda", self.reason, self._gpu.arena.peak)
        return Use("cpu", self.reason, 0)

    @property
    def working_bytes(self) -> int:
        return libraries.WORKING_BYTES * bool(self._gpu)

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets what it needs to choose for itself."""
        return {"request": self.request, "_seconds_per_row": self._seconds_per_row, "_job": None}

    @contextmanager
    def at(self, shard: Shard, tasks: int, scores: int) -> Iterator["Placement"]:
        """The placement of a pass's Gram matrices, for so many tasks, where `shard` is."""
        if shard.job is self._job:
            yield self
            return
        with closing(Placement(self.request if tasks else DeviceRequest("cpu"), shard.job)) as own:
            own.choose(shard.source, tasks, scores, self._seconds_per_row * shard.source.rows)
            yield own

    def hear(self, use: Use | None) -> None:
        """The report is on the pass that used the most of a GPU."""
        if use and use.peak_memory >= self._elsewhere.peak_memory:
            self._elsewhere = use

    @property
    def bytes_moved(self) -> dict[str, int]:
        if not self._gpu:
            return {}
        bus = self._gpu.bus
        return {"memory_to_device": bus.bytes_sent, "device_to_memory": bus.bytes_returned}

    def choose(self, source: Source, tasks: int, scores: int, seconds: float) -> None:
        """`seconds` is what the CPU would take for the work that a GPU can do in its place."""
        self._seconds_per_row = seconds / source.rows
        if self._gpu or self._on_workers or self.request.device == "cpu":
            return
        if self.request.device == "cuda":
            self._open(source, tasks, scores)
        elif seconds < WORTHWHILE_SECONDS:
            self.reason = "too small a job to repay any GPU"
        elif not libraries.has_driver():
            self.reason = "no GPU is present"
        else:
            try:
                self.reason = self._load_libraries() or ""
                if not self.reason:
                    self.reason = f"it takes over about {seconds:.0f} s of the CPU's work"
                    self._open(source, tasks, scores)
            except MemoryLimitError:
                self.reason = "the limits have no room for a GPU"

    def close(self) -> None:
        if self._gpu:
            self._gpu.close()

    def _load_libraries(self) -> str | None:
        """What stands in the way, if anything."""
        obstacle, taken = libraries.load(self._job)
        self.host_bytes += taken
        return obstacle

    def _open(self, source: Source, tasks: int, scores: int) -> None:
        from snugfit.linear.backends.gpu.backend import Gpu

        gpu = Gpu(self.request.memory_limit, source, tasks, scores)
        self.backend = self._gpu = gpu
        self.reason = f"{gpu.name}: {self.reason}"

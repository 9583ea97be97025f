"""Which device a fit runs on, and why."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from snugfit.data.source import Source
from snugfit.errors import InputError, MemoryLimitError
from snugfit.execution.shard import Shard
from snugfit.linear.backends.backend import Backend
from snugfit.memory import meter
from snugfit.memory.limits import MB, LimitSetting, check_device_limit
from snugfit.runtime.job import Job

if TYPE_CHECKING:
    from snugfit.linear.backends.gpu.backend import Gpu

DEVICES = ("auto", "cpu", "cuda")
WORTHWHILE_SECONDS = 20  # loading PyTorch, compiling and the transfers have to be repaid
# Of the process's memory. Both are well above what one machine took, since builds differ.
LIBRARY_BYTES = 1200 * MB  # PyTorch, Triton and the driver
WORKING_BYTES = 300 * MB  # what loads with the first launches, and the pinned buffers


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
        self._elsewhere = Use("cpu", "", 0)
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
        return WORKING_BYTES * bool(self._gpu)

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
        elif not _has_driver():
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
        if not (find_spec("torch") and find_spec("triton")):
            return "PyTorch or Triton is missing. Install them: pip install 'snugfit[gpu]'"
        if not (_has_driver() or os.environ.get("TRITON_INTERPRET")):
            return "no GPU is present"
        before, loaded = meter.resident(), "torch" in sys.modules and "triton" in sys.modules
        self._job.budget.require(
            WORKING_BYTES + LIBRARY_BYTES * (not loaded),
            "a GPU's libraries, which the CPU does without",
            later=self._job.later_bytes,
        )
        with self._job.timeline.phase("kernels"):
            from snugfit.linear.backends.gpu.device import obstacle

            found = obstacle()  # which starts the driver
        self.host_bytes += 0 if found else meter.resident() - before
        return found

    def _open(self, source: Source, tasks: int, scores: int) -> None:
        from snugfit.linear.backends.gpu.backend import Gpu

        gpu = Gpu(self.request.memory_limit, source, tasks, scores)
        self.backend = self._gpu = gpu
        self.reason = f"{gpu.name}: {self.reason}"


def _has_driver() -> bool:
    """Asked before PyTorch is loaded, which takes seconds and hundreds of MB."""
    for name in ("libcuda.so.1", "libamdhip64.so"):
        try:
            ctypes.CDLL(name)
        except OSError:
            continue
        return True
    return False

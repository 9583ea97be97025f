"""Which device a fit runs on, and why."""

import operator
from contextlib import suppress
from typing import NamedTuple

from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder
from snugfit.errors import InputError, MemoryLimitError
from snugfit.execution.columns import survey
from snugfit.execution.executor import Executor, Pass, executor_for
from snugfit.execution.footprint import Footprint
from snugfit.execution.gpu import libraries
from snugfit.execution.gpu.executor import GpuExecutor, NoGpuError, Use
from snugfit.execution.shard import Shard
from snugfit.memory.limits import LimitSetting, check_device_limit
from snugfit.runtime.job import Job

DEVICES = ("auto", "cpu", "cuda")
WORTHWHILE_SECONDS = 15  # loading PyTorch, compiling and sending the rows have to be repaid
_NO_ROOM = "the limits have no room for a GPU"
_REFUSAL = 'The device is "cuda", but {}. To do without a GPU, use "auto" or "cpu".'


class DeviceRequest(NamedTuple):
    device: str = "auto"
    memory_limit: LimitSetting = "auto"


class _Holding(Pass[None]):
    """Does nothing, beside what any pass does first: have the GPU hold the rows."""

    def run(self, shard: Shard) -> None:
        pass


class DeviceChoice:
    """On the CPU, until there is a reason for the GPU."""

    def __init__(self, request: DeviceRequest, job: Job, *, on_workers: bool = False) -> None:
        """A GPU here that is asked for by name and cannot be had is refused before any work."""
        if request.device not in DEVICES:
            raise InputError(
                f'The device is {request.device!r}. Use "auto", "cpu" or "cuda". '
                "CUDA_VISIBLE_DEVICES chooses among GPUs."
            )
        self._request, self._job, self.reason = request, job, "as asked"
        self.gpus: GpuExecutor | None = None
        self._source: Source | None = None
        self._is_settled = request.device == "cpu"
        self.host_bytes = 0  # that the GPU's libraries and its survey take of the limit
        if request.device == "cuda":
            check_device_limit(request.memory_limit)
            obstacle, self.host_bytes = (None, 0) if on_workers else libraries.load(job)
            if obstacle:
                raise InputError(_REFUSAL.format(obstacle))

    def executor(self, source: Source, encode: LabelEncoder) -> Executor:
        return self.gpus or executor_for(source, encode, self._job)

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def use(self) -> Use | None:
        return self.gpus.use if self.gpus else None

    def start(self, source: Source, encode: LabelEncoder | None, *, fits: bool = True) -> None:
        """Take the GPU at once, if the size of the job does not come into it."""
        if self._request.device == "cuda":
            self._open(source, encode, self.reason, fits)
        elif source.tensor is not None and not self._is_settled:
            self._open(source, encode, "the data is there", fits)

    def choose(self, source: Source, encode: LabelEncoder, core_seconds: float) -> None:
        """`core_seconds` is about what one of the CPU's cores would take."""
        if self._is_settled:
            return
        self.reason = "too small a job to repay any GPU"
        if core_seconds < WORTHWHILE_SECONDS:
            return
        threads, drivers = zip(
            *source.reduce(_threads_and_driver, operator.add, self._job), strict=True
        )
        if not all(drivers):
            self.reason, self._is_settled = "no GPU is present", True
        elif (seconds := core_seconds / sum(threads)) >= WORTHWHILE_SECONDS:
            self._open(source, encode, f"the CPU would take about {seconds:.0f} s")

    @property
    def may_give_up(self) -> bool:
        """Whether it has a GPU that was not asked for."""
        return bool(self.gpus) and self._request.device == "auto"

    def give_up(self) -> None:
        self.close()
        self.gpus, self.reason = None, _NO_ROOM

    def close(self) -> None:
        """A worker's GPU is closed with its rows."""
        if self._source and self._source.gpu:
            self._source.gpu.close()

    def _open(
        self, source: Source, encode: LabelEncoder | None, reason: str, fits: bool = True
    ) -> None:
        self._is_settled, self._source = True, source
        try:
            self.gpus = gpus = GpuExecutor(source, encode, self._job, self._request.memory_limit)
        except (NoGpuError, MemoryLimitError) as error:
            is_absent = isinstance(error, NoGpuError)
            if self._request.device == "cuda":
                raise InputError(_REFUSAL.format(error)) if is_absent else error from None
            self.reason = str(error) if is_absent else _NO_ROOM
            return
        self.reason = f"{', '.join(dict.fromkeys(each.name for each in gpus.budgets))}: {reason}"
        self.host_bytes += gpus.host_bytes * (not source.worker_room)
        with suppress(MemoryLimitError):  # the solver's refusal names a limit that is enough
            if fits:
                self.host_bytes += survey(source, gpus)
            else:
                gpus.run_once(_Holding(), Footprint(device=1), "scoring on a GPU")


def _threads_and_driver(source: Source, job: Job) -> list[tuple[int, bool]]:
    return [(job.threads, libraries.has_driver())]

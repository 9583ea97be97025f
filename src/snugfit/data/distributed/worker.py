"""What runs on a Dask worker: a job for each task or call, and the parts kept between them."""

import gc
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
from distributed import get_worker

from snugfit.data.distributed import peers
from snugfit.errors import MemoryLimitError
from snugfit.memory import heap, meter
from snugfit.memory.limits import Limit, LimitSetting, format_size
from snugfit.memory.system import allow_open_files
from snugfit.runtime.job import Job, start_job
from snugfit.runtime.progress import WARNING, Progress

VERSION = sys.modules["snugfit"].__version__
_BELOW_THE_SPILL = 0.95

_kept: dict[str, dict[object, Any]] = {}  # by client's key
_limits: dict[str, int] = {}
_released: deque[str] = deque(maxlen=1000)  # a task may outlast the release of its key


class LostError(Exception):
    """A worker is gone, or does not have its part."""


@dataclass(frozen=True)
class JobSettings:
    """The key of a client's job, and the memory limit that each worker is to keep for it."""

    key: str
    memory_limit: LimitSetting


@dataclass(frozen=True)
class WorkerReply:
    """A task's pickled result, with its worker's address and the notes for the user."""

    address: str
    result: bytes
    notes: list[str]


class _Notes(Progress):
    """A `Progress` that collects a worker's notes and warnings, for the client to show."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)

    def warn(self, text: str) -> None:
        self.note(WARNING + text)


def describe(settings: JobSettings, dask_worker: Any) -> tuple[str, int, list[str]]:
    """snugfit's version here, the limit, and the keys that have parts."""
    return VERSION, _limit(settings, dask_worker), list(_kept)


def serve(settings: JobSettings, work: bytes, *inputs: Any) -> WorkerReply:
    """A task: call `work` with the inputs and a job. Inputs that are bytes were pickled."""
    peers.listen(worker := get_worker())
    with job_on(worker, settings, len(work)) as (job, notes):
        given = [pickle.loads(each) if isinstance(each, bytes) else each for each in inputs]
        result = pickle.loads(work)(*given, job)
        return WorkerReply(worker.address, cloudpickle.dumps(result), notes)


@contextmanager
def job_on(
    worker: Any, settings: JobSettings, request_bytes: int
) -> Iterator[tuple[Job, list[str]]]:
    """A job under the worker's limit, and the notes that it makes."""
    progress, limit = _Notes(), _limit(settings, worker)
    try:
        # Dask starts its workers with a low threshold for trimming the heap.
        with heap.usual_thresholds(), start_job(limit, worker.state.nthreads, progress) as job:
            job.budget.require(request_bytes, "what the client sends")
            yield job, progress.notes
    except MemoryLimitError as error:
        advice = ""
        if limit == _dask_limit(worker):
            whole = int(error.needed * worker.memory_manager.memory_limit / limit)
            advice = f" Dask's limit sets this one: give each worker {format_size(whole)}."
        raise MemoryLimitError(f"On {worker.address}: {error}{advice}", error.needed) from None
    finally:
        meter.return_freed_memory()


def keep(key: str, name: object, source: Any) -> None:
    if earlier := _kept.setdefault(key, {}).get(name):
        earlier.close()
    _kept[key][name] = source
    allow_open_files(len(_kept[key]))
    if key in _released:
        release(key)


def kept(key: str, name: object) -> Any:
    try:
        return _kept[key][name]
    except KeyError:
        raise LostError from None


def parts_of(key: str) -> list[object]:
    return list(_kept.get(key, ()))


def reset(key: str) -> None:
    """Close the sources that join a job's partitions. Only a partition's name is a number."""
    kept = _kept.get(key, {})
    for name in [name for name in kept if not isinstance(name, int)]:
        kept.pop(name).close()
    gc.collect()  # an aborted pass's arrays are in cycles, through its error and its closures


def release(key: str) -> None:
    _released.append(key)
    peers.abort_all(key)
    _limits.pop(key, None)
    for source in _kept.pop(key, {}).values():
        source.close()


def _limit(settings: JobSettings, worker: Any) -> int:
    """The job's limit on this worker. It is settled once, or a relative one would climb."""
    if settings.key not in _limits:
        most = _dask_limit(worker) or Limit.parse("auto").ceiling
        stated = settings.memory_limit
        _limits[settings.key] = most if stated == "auto" else min(most, Limit.parse(stated).ceiling)
    return _limits[settings.key]


def _dask_limit(worker: Any) -> int:
    manager = worker.memory_manager
    share = manager.memory_spill_fraction or 0.7  # it may be switched off
    return int(_BELOW_THE_SPILL * share * (manager.memory_limit or 0))

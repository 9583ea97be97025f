"""What runs on a Dask worker: one job for each task, and the parts that it keeps between them."""

import pickle
import resource
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any

import cloudpickle
from distributed import get_worker

from snugfit.errors import MemoryLimitError
from snugfit.memory import meter
from snugfit.memory.limits import Limit, LimitSetting, format_size
from snugfit.runtime.job import start_job
from snugfit.runtime.progress import Progress

VERSION = sys.modules["snugfit"].__version__
_BELOW_THE_PAUSE = 0.95
_MANY_PARTS = 200

_kept: dict[str, dict[object, Any]] = {}  # by client's key
_limits: dict[str, int] = {}
_released: deque[str] = deque(maxlen=1000)  # a task may outlast the release of its key


class LostError(Exception):
    """This worker does not have the part."""


@dataclass(frozen=True)
class Terms:
    key: str
    memory_limit: LimitSetting


@dataclass(frozen=True)
class Reply:
    address: str
    result: bytes | None  # None: the part is not here
    notes: list[str]


class _Notes(Progress):
    def __init__(self) -> None:
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)


def describe(terms: Terms, dask_worker: Any) -> tuple[str, int, list[str]]:
    """snugfit's version here, the limit, and the keys that have parts."""
    return VERSION, _limit(terms, dask_worker), list(_kept)


def serve(terms: Terms, work: bytes, *inputs: Any) -> Reply:
    """Call `work` with the inputs and a job. Inputs that are bytes were pickled."""
    worker, progress = get_worker(), _Notes()
    limit = _limit(terms, worker)
    try:
        with start_job(limit, worker.state.nthreads, progress) as job:
            job.budget.require(len(work), "what the client sends")
            given = [pickle.loads(each) if isinstance(each, bytes) else each for each in inputs]
            result = cloudpickle.dumps(pickle.loads(work)(*given, job))
    except LostError:
        return Reply(worker.address, None, [])
    except MemoryLimitError as error:
        advice = ""
        if limit == _dask_limit(worker):
            whole = int(error.needed * worker.memory_manager.memory_limit / limit)
            advice = f" Dask's limit sets this one: give each worker {format_size(whole)}."
        raise MemoryLimitError(f"On {worker.address}: {error}{advice}", error.needed) from None
    finally:
        meter.return_freed_memory()
    return Reply(worker.address, result, progress.notes)


def keep(key: str, name: object, source: Any) -> None:
    if earlier := _kept.setdefault(key, {}).get(name):
        earlier.close()
    _kept[key][name] = source
    if len(_kept[key]) == _MANY_PARTS:  # each is an open file
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    if key in _released:
        release(key)


def kept(key: str, name: object) -> Any:
    try:
        return _kept[key][name]
    except KeyError:
        raise LostError from None


def release(key: str) -> None:
    _released.append(key)
    _limits.pop(key, None)
    for source in _kept.pop(key, {}).values():
        source.close()


def _limit(terms: Terms, worker: Any) -> int:
    """Settled once, or one that is relative would climb."""
    if terms.key not in _limits:
        most = _dask_limit(worker) or Limit.parse("auto").ceiling
        is_auto = terms.memory_limit == "auto"
        _limits[terms.key] = most if is_auto else min(most, Limit.parse(terms.memory_limit).ceiling)
    return _limits[terms.key]


def _dask_limit(worker: Any) -> int:
    manager = worker.memory_manager
    share = manager.memory_pause_fraction or 0.8  # it may be switched off
    return int(_BELOW_THE_PAUSE * share * (manager.memory_limit or 0))

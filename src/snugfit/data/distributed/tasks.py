"""The functions that a distributed source runs on a worker, to load and to reduce partitions."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from snugfit.data.distributed import worker
from snugfit.data.distributed.partitions import (
    Partition,
    PartitionSummary,
    SourceSettings,
    WorkerSource,
)
from snugfit.data.distributed.peers import Peers
from snugfit.data.source import Source
from snugfit.errors import InputError, NoRowsError
from snugfit.runtime.job import Job


def load_and_keep(
    key: str, load: Callable[..., Partition], within: str, number: int, *arguments: Any
) -> PartitionSummary | None:
    try:
        part = load(*arguments)
    except NoRowsError:
        return None
    except InputError as error:
        raise InputError(f"{within.format(number)}{error}") from None
    summary = part.summary()
    part.store.encoding = None  # which may take megabytes for each part
    worker.keep(key, number, part)
    return summary


class Reduction(NamedTuple):
    """A request for `Source.reduce`, as it is sent to every worker."""

    settings: worker.JobSettings
    shared: SourceSettings
    first_rows: list[dict[int, int]]  # of each rank's parts
    work: Callable[[Source, Job], Any]
    combine: Callable[[Any, Any], Any]
    finish: Callable[[Any, Source], Any] | None


class ReductionResult(NamedTuple):
    """The combined result of some workers, with the bytes that they read and their notes."""

    result: Any
    bytes_read: int
    notes: list[str]


def reduce_with(peers: Peers, request: bytes) -> ReductionResult:
    asked: Reduction = pickle.loads(request)
    source = _worker_source(asked.settings.key, asked.first_rows[peers.rank], asked.shared)
    source.follow(asked.shared)
    source.all_reduce = peers.all_reduce if asked.first_rows[1:] else None
    with worker.job_on(peers.worker, asked.settings, len(request)) as (job, notes):
        before, result = source.bytes_from_disk, asked.work(source, job)
        read = source.bytes_from_disk - before
        with job.budget.awaiting_others():
            for below in peers.results_below():
                result, read = asked.combine(result, below.result), read + below.bytes_read
                notes += below.notes
                del below
        if asked.finish and peers.rank == 0:
            result = asked.finish(result, source)
    return ReductionResult(result, read, notes)


def on_piece(
    work: Callable[[Source, Job], Iterable[Any]],
    part: int,
    piece: slice,
    source: Source,
    job: Job,
) -> list[Any]:
    """All that `work` yields for some blocks of one of the source's parts."""
    assert isinstance(source, WorkerSource)
    return list(work(source.piece(part, piece), job))


def _worker_source(key: str, first_rows: dict[int, int], shared: SourceSettings) -> WorkerSource:
    with suppress(worker.LostError):
        return worker.kept(key, tuple(first_rows))
    partitions = [worker.kept(key, number) for number in first_rows]
    source = WorkerSource(partitions, list(first_rows.values()), shared)
    worker.keep(key, tuple(first_rows), source)
    return source

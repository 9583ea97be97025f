"""What a distributed source asks of a worker: to load a part, and to work on its parts."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from snugfit.data.source import Source
from snugfit.data.spread import worker
from snugfit.data.spread.joined import Common, Joined, Partition, PartitionSummary
from snugfit.data.spread.peers import Peers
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
    """See `Source.reduce`."""

    terms: worker.JobSettings
    common: Common
    first_rows: list[dict[int, int]]  # of each rank's parts
    work: Callable[[Source, Job], Any]
    combine: Callable[[Any, Any], Any]
    finish: Callable[[Any, Source], Any] | None


class Total(NamedTuple):
    result: Any
    bytes_read: int
    notes: list[str]


def reduce_with(peers: Peers, request: bytes) -> Total:
    asked: Reduction = pickle.loads(request)
    source = _joined(asked.terms.key, asked.first_rows[peers.rank], asked.common)
    source.follow(asked.common)
    source.all_reduce = peers.all_reduce if asked.first_rows[1:] else None
    with worker.job_on(peers.worker, asked.terms, len(request)) as (job, notes):
        before, result = source.bytes_from_disk, asked.work(source, job)
        read = source.bytes_from_disk - before
        with job.budget.awaiting_others():
            for below in peers.results_below():
                result, read = asked.combine(result, below.result), read + below.bytes_read
                notes += below.notes
                del below
        if asked.finish and peers.rank == 0:
            result = asked.finish(result, source)
    return Total(result, read, notes)


def on_piece(
    work: Callable[[Source, Job], Iterable[Any]],
    part: int,
    piece: slice,
    source: Source,
    job: Job,
) -> list[Any]:
    """All that `work` yields for some blocks of one of the source's parts."""
    assert isinstance(source, Joined)
    return list(work(source.piece(part, piece), job))


def _joined(key: str, first_rows: dict[int, int], common: Common) -> Joined:
    with suppress(worker.LostError):
        return worker.kept(key, tuple(first_rows))
    source = Joined([worker.kept(key, n) for n in first_rows], list(first_rows.values()), common)
    worker.keep(key, tuple(first_rows), source)
    return source

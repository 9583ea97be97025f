"""What `Spread` asks of a worker: to load a part, and to run some work on those that it has."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from snugfit.data.source import Source
from snugfit.data.spread import worker
from snugfit.data.spread.joined import Common, Joined, Part, Summary
from snugfit.errors import InputError, NoRowsError
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result


def load_and_keep(
    key: str, load: Callable[..., Part], within: str, number: int, *arguments: Any
) -> Summary | None:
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


def visit(
    key: str,
    common: Common,
    work: Callable[[Source, Job], Result],
    first_rows: dict[int, int],
    piece: tuple[int, slice] | None,
    job: Job,
) -> tuple[Result, int]:
    """Returns the bytes read too. A `piece` is some blocks of one part."""
    if piece:
        store, blocks = worker.kept(key, piece[0])
        own = blocks[piece[1]]
        first = first_rows[piece[0]] + int(store.block_rows[blocks.start : own.start].sum())
        source = Joined([Part(store, own)], [first], common)
    else:
        source = _joined(key, first_rows, common)
    before = source.read_so_far()
    return work(source, job), source.read_so_far() - before


def _joined(key: str, first_rows: dict[int, int], common: Common) -> Joined:
    with suppress(worker.LostError):
        return worker.kept(key, tuple(first_rows))
    source = Joined([worker.kept(key, n) for n in first_rows], list(first_rows.values()), common)
    worker.keep(key, tuple(first_rows), source)
    return source


def listed(work: Callable[[Source, Job], Iterable[Result]], source: Source, job: Job) -> Any:
    return list(work(source, job))

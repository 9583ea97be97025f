"""A command's job, with its progress on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.data.formats import reader_bytes
from snugfit.report.display import progress_display
from snugfit.runtime.job import Job, start_job


@contextmanager
def running(
    data: object, memory_limit: str, threads: int | None, *, live: bool = True
) -> Iterator[Job]:
    """Commands import their work inside this block, once the limit is known to have room for it."""
    with (
        progress_display(live=live) as progress,
        start_job(memory_limit, threads, progress, reader_bytes=reader_bytes(data)) as job,
    ):
        yield job

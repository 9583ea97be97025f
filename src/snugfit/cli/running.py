"""A command's job, with its progress on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.data.formats import reader_bytes
from snugfit.report.display import progress_display
from snugfit.runtime.job import TYPICAL_FIT_BYTES, TYPICAL_WORK_BYTES, Job, start_job


@contextmanager
def running(
    data: object, memory_limit: str, threads: int | None, *, live: bool = True, fits: bool = False
) -> Iterator[Job]:
    """Commands import their work inside this block, once the limit is known to have room for it."""
    work = TYPICAL_FIT_BYTES if fits else TYPICAL_WORK_BYTES
    with (
        progress_display(live=live) as progress,
        start_job(memory_limit, threads, progress, None, reader_bytes(data), work) as job,
    ):
        yield job

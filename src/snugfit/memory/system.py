"""The other calls that only Linux has. Elsewhere, hints do nothing."""

import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def will_read(descriptor: int, start: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)


def allocate_on_disk(descriptor: int, size: int) -> None:
    """A mapped file needs this, or a full disk would be a SIGBUS."""
    os.posix_fallocate(descriptor, 0, size)


OPEN_FILES = "/proc/self/fd/"  # where a file without a name has a path

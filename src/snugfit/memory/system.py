"""The other calls that only Linux has. Elsewhere, hints do nothing."""

import os
import resource
import tempfile

_MANY_FILES = 200


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def will_read(descriptor: int, start: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)


def allocate_on_disk(descriptor: int, size: int) -> None:
    """A mapped file needs this, or a full disk would be a SIGBUS."""
    os.posix_fallocate(descriptor, 0, size)


def nameless_file() -> int:
    """The descriptor of a new file that, on Linux, needs no file system."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("snugfit")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


OPEN_FILES = "/proc/self/fd/"  # where a file without a name has a path


def allow_open_files(count: int) -> None:
    """So many are about to be open. If they are many, allow as many as the system lets us."""
    if count >= _MANY_FILES:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )

"""How much memory this process holds, and how much more the machine could give it."""

import ctypes
import functools
import io
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_STATUS = Path("/proc/self/status")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_NO_LIMIT = 2**62  # cgroup v1 has a number above this for none
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The controller's name in /proc/self/cgroup (empty in cgroup v2), then its files of limits and
# of usage, then the entries of memory.stat that count page cache, which the kernel can take back.
_CGROUP_FILES = {
    "": ("memory.max memory.high", "memory.current", r"(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file"),
}


def resident() -> int:
    return int(_process(os.getpid()).memory_info().rss)


_process = functools.cache(psutil.Process)


def unshared(pid: int | None) -> int:
    """What another process holds for itself alone. 0 if it has ended."""
    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_full_info().uss)
    return 0


def peak() -> int:
    """The most that this process has held since it started."""
    if found := re.search(r"VmHWM:\s*(\d+)", _read(_STATUS)):
        return 1024 * int(found[1])
    # For macOS and gVisor. On Linux this starts at the parent's size, so it comes second.
    unit = 1 if sys.platform == "darwin" else 1024
    return max(unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, resident())


def return_freed_memory() -> None:
    """Hand back what glibc keeps after `free`, so that it no longer counts as resident."""
    if hasattr(libc := _library(None), "malloc_trim"):
        libc.malloc_trim(0)


_library = functools.cache(ctypes.CDLL)


def available() -> int:
    """Free memory of the machine or of the tightest enclosing container."""
    return min([int(psutil.virtual_memory().available), *_container_headrooms()])


def _container_headrooms() -> Iterator[int]:
    for limit_file, usage_file, cache_entries in _limit_files(
        _CGROUP_ROOT, _read(_CGROUP_MEMBERSHIP)
    ):
        if (limit := _read(limit_file)).isdigit() and int(limit) < _NO_LIMIT:
            stat = _read(limit_file.with_name("memory.stat"))
            cache = sum(map(int, re.findall(rf"^{cache_entries} (\d+)", stat, re.MULTILINE)))
            yield max(0, int(limit) - int(_read(usage_file) or resident()) + cache)


@functools.cache
def _limit_files(root: Path, membership: str) -> list[tuple[Path, Path, str]]:
    found = []
    for line in membership.splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        names, usage, cache_entries = _CGROUP_FILES[controller]
        # Any ancestor may hold the limit, and a container may see only its own group, as root.
        group = Path(path.lstrip("/"))
        for folder in (root / controller / each for each in (group, *group.parents)):
            files = filter(_read, (folder / name for name in names.split()))
            found += [(each, folder / usage, cache_entries) for each in files]
    return found


def _read(path: Path) -> str:
    """Empty if the file is missing or hidden, as many are in a sandbox such as gVisor."""
    with suppress(OSError), io.FileIO(path) as file:
        return file.readall().decode(errors="surrogateescape").strip()
    return ""

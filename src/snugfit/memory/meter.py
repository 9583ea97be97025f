"""How much memory this process holds, and how much more the machine could give it."""

import ctypes
import functools
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_STATUS = Path("/proc/self/status")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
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
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def available() -> int:
    """Free memory of the machine or of the tightest enclosing container."""
    return min([int(psutil.virtual_memory().available), *_container_headrooms()])


def _container_headrooms() -> list[int]:
    headrooms = []
    for line in _read(_CGROUP_MEMBERSHIP).splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_files, usage_file, cache_entries = _CGROUP_FILES[controller]
        # Any ancestor may hold the limit, and a container may see only its own group, as root.
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _CGROUP_ROOT / controller / ancestor
            limits = (_read(folder / name) for name in limit_files.split())
            for limit in filter(str.isdigit, limits):
                stat = _read(folder / "memory.stat")
                cache = sum(map(int, re.findall(rf"^{cache_entries} (\d+)", stat, re.MULTILINE)))
                usage = int(_read(folder / usage_file) or resident())
                headrooms.append(max(0, int(limit) - usage + cache))
    return headrooms


def _read(path: Path) -> str:
    """Empty if the file is missing or hidden, as many are in a sandbox such as gVisor."""
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""

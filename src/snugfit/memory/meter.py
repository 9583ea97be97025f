"""How much memory this process holds, and how much more the machine could give it."""

import ctypes
import functools
import os
import re
import resource
from pathlib import Path

import psutil

_STATUS = Path("/proc/self/status")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The controller's name in /proc/self/cgroup (empty in cgroup v2), then its limit and usage
# files, then the entries of memory.stat that count page cache, which the kernel can take back.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", r"(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file"),
}


def resident() -> int:
    return int(_process(os.getpid()).memory_info().rss)


_process = functools.cache(psutil.Process)


def peak() -> int:
    """The most that this process has held since it started."""
    if _STATUS.exists():  # On Linux, ru_maxrss would start at the parent's size.
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", _STATUS.read_bytes())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS


def return_freed_memory() -> None:
    """Hand back what glibc keeps after `free`, so that it no longer counts as resident."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def available() -> int:
    """Free memory of the machine or of the tightest enclosing container."""
    return min([int(psutil.virtual_memory().available), *_container_headrooms()])


def _container_headrooms() -> list[int]:
    if not _CGROUP_MEMBERSHIP.exists():
        return []
    headrooms = []
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_entries = _CGROUP_FILES[controller]
        # Any ancestor may hold the limit, and a container may see only its own group, as root.
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _CGROUP_ROOT / controller / ancestor
            if not (folder / limit_file).exists():
                continue
            limit = (folder / limit_file).read_text().strip()
            if limit != "max":
                stat = (folder / "memory.stat").read_text()
                cache = sum(map(int, re.findall(rf"^{cache_entries} (\d+)", stat, re.MULTILINE)))
                headrooms.append(
                    max(0, int(limit) - int((folder / usage_file).read_text()) + cache)
                )
    return headrooms

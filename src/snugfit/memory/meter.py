"""How much memory this process holds, and how much more the machine could give it."""

import functools
import os
from contextlib import suppress

import psutil

from snugfit.memory import system
from snugfit.memory.cgroups import cgroup_limits

_process = functools.cache(psutil.Process)
_highest_reading = 0


def resident() -> int:
    """The process's resident set size in bytes, which Windows calls its working set."""
    global _highest_reading
    if (now := int(_process(os.getpid()).memory_info().rss)) > _highest_reading:
        _highest_reading = now
    return now


def unshared(pid: int | None) -> int:
    """The bytes that another process holds for itself alone. 0 if it has ended."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        with suppress(psutil.AccessDenied):  # on macOS, whose spawned children share little
            return int(process.memory_full_info().uss)
        return int(process.memory_info().rss)
    return 0


def peak() -> int:
    """The most that has been resident. If the system keeps no count, the highest reading."""
    now = resident()
    return max(now, system.peak_resident() or _highest_reading)


def return_freed_memory() -> None:
    """Make freed memory stop counting as resident, where the allocator can be asked to."""
    system.trim_heap()


def available() -> int:
    """Free memory of the machine or of the tightest enclosing container."""
    in_groups = (each.free for each in cgroup_limits(resident()))
    return min([int(psutil.virtual_memory().available), *in_groups])

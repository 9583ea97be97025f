"""The memory limits of the Linux control groups around this process, such as a container's."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from snugfit.memory import system
from snugfit.memory.system import kernel_text

_NO_LIMIT = 2**62  # cgroup v1 has a number above this for none
# The controller's name (empty in cgroup v2), then its files of limits and of usage, then the
# entries of memory.stat that count page cache, which the kernel can take back.
_FILES = {
    "": ("memory.max memory.high", "memory.current", r"(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file"),
}


class CgroupLimit(NamedTuple):
    file: Path  # that states it
    limit: int
    free: int


def cgroup_limits(own_bytes: int) -> Iterator[CgroupLimit]:
    """Each limit that applies. A group that hides its usage is taken to hold only `own_bytes`."""
    membership = kernel_text(system.PROCESS_FOLDER / "cgroup")
    for limit_file, usage_file, cache_entries in _limit_files(system.CGROUP_FOLDER, membership):
        if (text := kernel_text(limit_file)).isdigit() and (limit := int(text)) < _NO_LIMIT:
            stat = kernel_text(limit_file.with_name("memory.stat"))
            cache = sum(map(int, re.findall(rf"^{cache_entries} (\d+)", stat, re.MULTILINE)))
            used = int(kernel_text(usage_file) or own_bytes)
            yield CgroupLimit(limit_file, limit, max(0, limit - used + cache))


@functools.cache
def _limit_files(root: Path, membership: str) -> list[tuple[Path, Path, str]]:
    found = []
    for line in membership.splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        names, usage, cache_entries = _FILES[controller]
        # Any ancestor may hold the limit, and a container may see only its own group, as root.
        group = Path(path.lstrip("/"))
        for folder in (root / controller / each for each in (group, *group.parents)):
            files = filter(kernel_text, (folder / name for name in names.split()))
            found += [(each, folder / usage, cache_entries) for each in files]
    return found

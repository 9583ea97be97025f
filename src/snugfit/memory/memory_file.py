"""A file that lives in memory, for where no folder can be written."""

import errno
import io
import mmap
import os
from typing import Any

from snugfit.memory.system import nameless_file


class MemoryFile(io.FileIO):
    """A file without a name, whose writes fail as on a full disk beyond `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._mapping: mmap.mmap | None = None
        super().__init__(nameless_file(), "r+")

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(data)

    def count_as_resident(self) -> None:
        """Map and touch all its pages, since only then do they count towards the limit."""
        self._mapping = mmap.mmap(self.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapping[:: mmap.PAGESIZE]

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
        super().close()

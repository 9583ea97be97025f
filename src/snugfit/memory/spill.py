"""Long vectors that live in memory or, when it is short, in a file that vanishes with them."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np
import platformdirs

from snugfit.memory.arrays import Array, join_runs
from snugfit.memory.limits import format_size


def cache_folder() -> Path:
    """Where stores are cached and memory spills. Not /tmp, which is often memory itself."""
    chosen = os.environ.get("SNUGFIT_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("snugfit")


def write_at(descriptor: int, data: memoryview, at: int) -> None:
    rest = data.cast("B")
    while rest:  # a disk that is nearly full takes a part, and reports it next time
        written = os.pwrite(descriptor, rest, at)
        rest, at = rest[written:], at + written


class Vector(Protocol):
    """Starts as zeros. Threads may read and write separate ranges at once."""

    def read(self, start: int, out: Array) -> None: ...

    def write(self, start: int, values: Array) -> None: ...

    def read_runs(self, starts: Array, bounds: Array, out: Array) -> None:
        """Run k is from starts[k] on here, and from bounds[k] to bounds[k + 1] in `out`."""
        for start, (low, high) in zip(starts.tolist(), pairwise(bounds.tolist()), strict=True):
            self.read(start, out[low:high])

    def write_runs(self, starts: Array, bounds: Array, values: Array) -> None:
        for start, (low, high) in zip(starts.tolist(), pairwise(bounds.tolist()), strict=True):
            self.write(start, values[low:high])

    def close(self) -> None: ...


class ResidentVector(Vector):
    def __init__(self, length: int) -> None:
        self._values = np.zeros(length)

    def read(self, start: int, out: Array) -> None:
        out[:] = self._values[start : start + out.size]

    def write(self, start: int, values: Array) -> None:
        self._values[start : start + values.size] = values

    def read_runs(self, starts: Array, bounds: Array, out: Array) -> None:
        join_runs(self._values, starts, np.diff(bounds), out)

    def close(self) -> None:
        del self._values


class SpilledVector(Vector):
    """Items of eight bytes in a file that has no name, so not even a kill leaves it behind."""

    def __init__(self, length: int, folder: Path) -> None:
        self._folder = folder
        with self._advising(), ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(folder).free) < 8 * length:
                sizes = f"{format_size(8 * length)} has to go to disk, and {format_size(free)}"
                raise OSError(errno.ENOSPC, f"{sizes} is free")
            self._file = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
            self._file.truncate(8 * length)
            stack.pop_all()

    def read(self, start: int, out: Array) -> None:
        os.preadv(self._file.fileno(), [out.data], 8 * start)

    def write(self, start: int, values: Array) -> None:
        with self._advising():
            write_at(self._file.fileno(), values.data, 8 * start)

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "Raise the memory limit, or set SNUGFIT_CACHE_DIR to a folder with room"
            raise OSError(error.errno, f"{error.strerror}. {advice}", str(self._folder)) from error

"""Where memory spills to disk, and long vectors that are kept there when memory is short."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import platformdirs

from snugfit.memory.arrays import Array
from snugfit.memory.limits import format_size
from snugfit.memory.system import read_at, write_at


def cache_folder() -> Path:
    """Where stores are cached and memory spills. Not /tmp, which is often memory itself."""
    chosen = os.environ.get("SNUGFIT_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("snugfit")


class SpilledVector:
    """Items of eight bytes in a file that has no name, so not even a kill leaves it behind.

    They start as zeros. Threads may read and write separate ranges at once.
    """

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
        read_at(self._file.fileno(), out.data, 8 * start)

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

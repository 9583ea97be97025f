"""Values that wait on disk, for work that must not read its source twice."""

import pickle
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from snugfit.errors import InputError
from snugfit.memory.limits import MB
from snugfit.memory.spill import cache_folder
from snugfit.runtime.job import Job

_IN_MEMORY_BYTES = 4 * MB
_LEAST_FILE_BYTES, _FILE_SHARE = 16 * MB, 1 / 8  # of those before, so a terabyte takes 90 files


class Spool:
    """Its files have no names, so no one else can write to them, and no kill leaves them behind.

    Each is given up once it has been read, which makes room for what is written from it.
    """

    def __init__(self, job: Job) -> None:
        self._folder, self._in_memory = cache_folder(), _IN_MEMORY_BYTES
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError:  # a frame needs no disk, if it is small enough
            self._in_memory = max(self._in_memory, job.budget.require(0, "the table's cells") // 4)
        self._files, self._earlier_bytes = deque([self._new_file()]), 0

    def _new_file(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(self._in_memory, dir=str(self._folder))

    def add(self, value: Any) -> None:
        size = self._files[-1].tell()
        if size > max(self._in_memory, _LEAST_FILE_BYTES, _FILE_SHARE * self._earlier_bytes):
            self._earlier_bytes += size
            self._files.append(self._new_file())
        try:
            pickle.dump(value, self._files[-1], pickle.HIGHEST_PROTOCOL)
            self._files[-1].flush()
        except OSError as error:
            raise InputError(
                f"The cache in {self._folder} cannot be written: {error.strerror}. "
                "Set SNUGFIT_CACHE_DIR to a writable folder with room for the parsed data."
            ) from error

    def drain(self) -> Iterator[Any]:
        """Yield the values in their order."""
        while self._files:
            size = (file := self._files[0]).tell()
            file.seek(0)
            while file.tell() < size:
                yield pickle.load(file)
            self._files.popleft().close()

    def close(self) -> None:
        while self._files:
            with suppress(OSError):  # what could not be written has been reported
                self._files.pop().close()

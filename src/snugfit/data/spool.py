"""Values that wait on disk, for work that must not read its source twice."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from snugfit.errors import InputError
from snugfit.memory.limits import MB
from snugfit.memory.spill import cache_folder
from snugfit.runtime.job import Job

_IN_MEMORY_BYTES = 4 * MB


class Spool:
    """Its file has no name, so no one else can write to it, and no kill leaves it behind."""

    def __init__(self, job: Job) -> None:
        self._folder, size = cache_folder(), _IN_MEMORY_BYTES
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError:  # a frame needs no disk, if it is small enough
            size = max(size, job.budget.require(0, "the table's cells") // 4)
        self._file = tempfile.SpooledTemporaryFile(size, dir=str(self._folder))  # noqa: SIM115
        self._count = 0

    def add(self, value: Any) -> None:
        try:
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"The cache in {self._folder} cannot be written: {error.strerror}. "
                "Set SNUGFIT_CACHE_DIR to a writable folder with room for the parsed data."
            ) from error
        self._count += 1

    def drain(self) -> Iterator[Any]:
        """Yield the values in their order, and then close."""
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)
        self.close()

    def close(self) -> None:
        with suppress(OSError):  # what could not be written has been reported
            self._file.close()

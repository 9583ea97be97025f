"""Files as the slower tier of a CPU."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from snugfit.memory import pages, system
from snugfit.memory.pages import Span
from snugfit.memory.spill import write_at
from snugfit.memory.sweeper import Sweeper
from snugfit.nn.tiers.tier import Stashed, span_of

_MAPPED_NEARBY = 2 * 2**20  # touching a page of a file may map this much around it
_READ_AHEAD = 64 * 2**20


class Disk:
    """A home is a mapped file, so it is a valid tensor whether or not it is resident.

    No file has a name, so not even a kill leaves one behind.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._adopted = weakref.WeakKeyDictionary[torch.UntypedStorage, Span]()  # their mappings
        self._stashes: IO[bytes] | None = None
        self._end = 0
        self._homes = weakref.WeakSet[torch.UntypedStorage]()
        self._sweeper: Sweeper | None = None

    def new_home(self, like: Tensor) -> Tensor:
        with self._naming_the_folder(), self._new_file() as file:
            system.allocate_on_disk(file.fileno(), like.nbytes)
            storage: Any = torch.UntypedStorage.from_file(
                f"{system.OPEN_FILES}{file.fileno()}", True, like.nbytes
            )
        self._homes.add(storage)
        strides = torch.empty_like(like, device="meta").stride()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, strides)

    def is_home(self, tensor: Tensor) -> bool:
        return (tensor.untyped_storage().filename or "").startswith(system.OPEN_FILES)

    def adopt(self, tensor: Tensor) -> bool:
        span = span_of(tensor)
        for mapping in pages.file_mappings():
            if mapping.start <= span.start and span.end <= mapping.end:
                self._adopted[tensor.untyped_storage()] = mapping
                return pages.changed_pages(span).size <= 2  # its ends may be a neighbour's too
        return False

    def bring(self, home: Tensor) -> Tensor:
        return home

    def release(self, home: Tensor) -> None:
        storage, span = home.untyped_storage(), span_of(home)
        if self.is_home(home):
            pages.drop(span.widened(_MAPPED_NEARBY, _whole(storage)))
        elif mapping := self._adopted.get(storage):
            pages.drop_unchanged(span.widened(_MAPPED_NEARBY, mapping))

    def stash(self, data: Tensor) -> Stashed:
        with self._naming_the_folder():
            self._stashes = self._stashes or self._new_file()
            write_at(self._stashes.fileno(), data.numpy().data, start := self._end)
        self._end += data.numel()
        return _OnDisk(self._stashes, start, data.numel())

    def forget_stashes(self) -> None:
        self._end = 0  # writing over pages that are still cached is several times faster

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Saving a checkpoint between steps would otherwise make every home resident."""
        self._stop_sweeping()
        try:
            yield
        finally:
            if homes := list(map(weakref.ref, self._homes)):
                self._sweeper = Sweeper(partial(_drop_all, homes))

    def close(self) -> None:
        self._stop_sweeping()
        if self._stashes:
            self._stashes.close()
        self._stashes = None
        self._adopted.clear()

    def _stop_sweeping(self) -> None:
        if self._sweeper:
            self._sweeper.stop()
        self._sweeper = None

    def _new_file(self) -> IO[bytes]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._folder, buffering=0)

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = f"{error.strerror}. Free some space, or choose another spill_dir"
            raise OSError(error.errno, advice, str(self._folder)) from error


def _drop_all(homes: list[weakref.ref[torch.UntypedStorage]]) -> bool:
    alive = [storage for home in homes if (storage := home()) is not None]
    for storage in alive:
        if storage.filename:  # still a mapping of its file
            pages.drop(_whole(storage))
    return bool(alive)


def _whole(storage: torch.UntypedStorage) -> Span:
    return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


class _OnDisk:
    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def load(self) -> Tensor:
        descriptor, ahead = self._file.fileno(), min(self._start, _READ_AHEAD)
        if ahead:
            system.will_read(descriptor, self._start - ahead, ahead)
        data = torch.empty(self._size, dtype=torch.uint8)
        for at in range(0, self._size, _READ_AHEAD):
            os.preadv(descriptor, [data.numpy()[at : at + _READ_AHEAD].data], self._start + at)
        return data

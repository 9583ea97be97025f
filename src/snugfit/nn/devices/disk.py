"""Files as the slower tier of a CPU."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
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
from snugfit.nn.devices.tier import TierFullError, span_of

_MAPPED_NEARBY = 2 * 2**20  # touching a page of a file may map this much around it
_READ_AHEAD = 64 * 2**20
_SHARE_OF_FREE = 0.9


class Disk:
    """A stored tensor is a mapped file, so it is valid whether or not it is resident.

    No file has a name, so not even a kill leaves one behind.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._adopted = weakref.WeakKeyDictionary[torch.UntypedStorage, Span]()  # their mappings
        self._stashes: IO[bytes] | None = None
        self._end = 0
        self._stored = weakref.WeakSet[torch.UntypedStorage]()
        self._sweeper: Sweeper | None = None

    def free_bytes(self) -> float:
        folder = self._folder.absolute()
        existing = next(filter(Path.exists, (folder, *folder.parents)))
        return _SHARE_OF_FREE * shutil.disk_usage(existing).free

    def reserve(self, size: int) -> None:
        with self._naming_the_folder(), self._new_file() as file:
            system.allocate_on_disk(file.fileno(), size)

    def empty_like(self, like: Tensor) -> Tensor:
        with self._naming_the_folder(), self._new_file() as file:
            system.allocate_on_disk(file.fileno(), like.nbytes)
            storage: Any = torch.UntypedStorage.from_file(
                f"{system.OPEN_FILES}{file.fileno()}", True, like.nbytes
            )
        self._stored.add(storage)
        strides = torch.empty_like(like, device="meta").stride()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, strides)

    def holds(self, tensor: Tensor) -> bool:
        return (tensor.untyped_storage().filename or "").startswith(system.OPEN_FILES)

    owns = holds

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        dense = (each for each in tensors if each.layout == torch.strided)
        return sum(each.nbytes for each in dense if self.holds(each))

    def adopt(self, tensor: Tensor) -> bool:
        span = span_of(tensor)
        for mapping in pages.file_mappings():
            if mapping.start <= span.start and span.end <= mapping.end:
                self._adopted[tensor.untyped_storage()] = mapping
                return pages.changed_pages(span).size <= 2  # its ends may be a neighbour's too
        return False

    def fetch(self, stored: Tensor) -> Tensor:
        return stored

    def release(self, stored: Tensor) -> None:
        storage, span = stored.untyped_storage(), span_of(stored)
        if self.holds(stored):
            pages.drop(span.widened(_MAPPED_NEARBY, _whole(storage)))
        elif mapping := self._adopted.get(storage):
            pages.drop_unchanged(span.widened(_MAPPED_NEARBY, mapping))

    def stash(self, data: Tensor) -> Callable[[], Tensor]:
        with self._naming_the_folder():
            self._stashes = self._stashes or self._new_file()
            write_at(self._stashes.fileno(), data.numpy().data, start := self._end)
        self._end += data.numel()
        return partial(_load, self._stashes, start, data.numel())

    def forget_stashes(self) -> None:
        self._end = 0  # writing over pages that are still cached is several times faster

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Saving a checkpoint between steps would otherwise make all that is stored resident."""
        self._stop_sweeping()
        try:
            yield
        finally:
            if stored := list(map(weakref.ref, self._stored)):
                self._sweeper = Sweeper(partial(_drop_all, stored))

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
            raise TierFullError(
                f"writing to {self._folder} failed ({error.strerror}). "
                "Free some space, or choose another spill_dir"
            ) from error


def _drop_all(stored: list[weakref.ref[torch.UntypedStorage]]) -> bool:
    alive = [storage for each in stored if (storage := each()) is not None]
    for storage in alive:
        if storage.filename:  # still a mapping of its file
            pages.drop(_whole(storage))
    return bool(alive)


def _whole(storage: torch.UntypedStorage) -> Span:
    return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _load(file: IO[bytes], start: int, size: int) -> Tensor:
    if ahead := min(start, _READ_AHEAD):
        system.will_read(file.fileno(), start - ahead, ahead)
    data = torch.empty(size, dtype=torch.uint8)
    for at in range(0, size, _READ_AHEAD):
        os.preadv(file.fileno(), [data.numpy()[at : at + _READ_AHEAD].data], start + at)
    return data

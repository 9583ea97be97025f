"""Files as the slower tier of a CPU."""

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
from snugfit.memory.pages import AddressRange
from snugfit.memory.reclaimer import Reclaimer
from snugfit.nn.devices.tier import TierFullError, span_of

_MAPPED_NEARBY = 2 * 2**20  # touching a page of a file may map this much around it
_READ_AHEAD = 64 * 2**20
_SHARE_OF_FREE = 0.9
_OPEN_FILES = f"{system.PROCESS_FOLDER}/fd/"  # where a file without a name has a path


class Disk:
    """A stored tensor is a mapped file, so it is valid whether or not it is resident.

    That takes `system.CAN_DROP_PAGES`, while stashes are plain reads and writes, which work on any
    system. No file has a name, so not even a kill leaves one behind.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._adopted = weakref.WeakKeyDictionary[torch.UntypedStorage, AddressRange]()
        self._stashes: _File | None = None
        self._ends: list[tuple[int, Callable[[], object]]] = []  # of each, and its weak reference
        self._stored: set[weakref.ref[torch.UntypedStorage]] = set()
        self._reclaimer = Reclaimer(partial(_drop_all, self._stored), self._stored)
        self._depth = 0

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
                f"{_OPEN_FILES}{file.fileno()}", True, like.nbytes
            )
        self._stored.add(weakref.ref(storage, self._stored.discard))
        self._reclaim_outside_steps()
        strides = torch.empty_like(like, device="meta").stride()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, strides)

    def holds(self, tensor: Tensor) -> bool:
        return (tensor.untyped_storage().filename or "").startswith(_OPEN_FILES)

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
        """The file is a stack, since writing over cached pages is several times faster."""
        while self._ends and not self._ends[-1][1]():
            self._ends.pop()
        start = self._ends[-1][0] if self._ends else 0
        with self._naming_the_folder():
            self._stashes = self._stashes or _File(self._new_file())
            system.write_at(self._stashes.number, data.numpy().data, start)
        load = partial(_load, self._stashes, start, data.numel())
        self._ends.append((start + data.numel(), weakref.ref(load)))
        return load

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Outside a step, a thread drops the pages that the user's code reads or writes."""
        self._depth += 1
        self._reclaimer.pause()
        try:
            yield
        finally:
            self._depth -= 1
            self._reclaim_outside_steps()

    def close(self) -> None:
        """The file of stashes lasts as long as any of them, and stored tensors stay valid."""
        self._stashes, self._ends = None, []
        self._adopted.clear()

    def _reclaim_outside_steps(self) -> None:
        if self._stored and not self._depth:
            self._reclaimer.resume()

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


class _File:
    """It is closed when nothing refers to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.number = file.fileno()
        weakref.finalize(self, file.close)


def _drop_all(stored: set[weakref.ref[torch.UntypedStorage]]) -> None:
    for each in stored.copy():
        if (storage := each()) is not None and storage.filename:  # still a mapping of its file
            pages.drop(_whole(storage))


def _whole(storage: torch.UntypedStorage) -> AddressRange:
    return AddressRange(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _load(file: _File, start: int, size: int) -> Tensor:
    if ahead := min(start, _READ_AHEAD):
        system.will_read(file.number, start - ahead, ahead)
    data = torch.empty(size, dtype=torch.uint8)
    system.read_at(file.number, data.numpy(), start)
    return data

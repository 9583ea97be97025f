"""Stores kept from earlier runs, so that an unchanged file is parsed once."""

import hashlib
import os
import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from snugfit.data.inputs import InputFile
from snugfit.data.store.format import VERSION
from snugfit.data.store.reader import DamagedStoreError, Store
from snugfit.errors import InputError
from snugfit.memory.limits import format_size, parse_size
from snugfit.memory.memory_file import MemoryFile
from snugfit.memory.spill import cache_folder
from snugfit.memory.system import IS_WINDOWS, open_and_delete
from snugfit.runtime.files import remove_abandoned, write_atomically
from snugfit.runtime.job import Job

DEFAULT_SIZE = "20GB"
READER_REVISION = 4  # raise it when the same text would now give another store


class _UnwritableCacheError(InputError):
    """The cache's folder cannot take a new store."""


class HeldStore:
    """Keeps a store that has no name, until this is garbage."""

    def __init__(self, store: Store) -> None:
        self._descriptor, self._path = os.dup(store.fileno()), store.path
        weakref.finalize(self, os.close, self._descriptor)

    def __deepcopy__(self, _memo: object) -> "HeldStore":
        return self

    def __reduce__(self) -> str:
        raise TypeError("A Dataset that holds a stream's rows cannot be pickled. Use convert.")

    def open(self, job: Job) -> Store:
        return Store(self._path, job.budget, os.fdopen(os.dup(self._descriptor), "rb", 0))


def cache_limit() -> int:
    return parse_size(os.environ.get("SNUGFIT_CACHE_SIZE", DEFAULT_SIZE), "SNUGFIT_CACHE_SIZE")


def cache_size() -> int:
    return sum(status.st_size for _, status in _entries())


def clear_cache() -> int:
    """Delete the parsed copies of files that snugfit keeps in its cache folder.

    The next fit parses its files again. Fits that are running are not disturbed. The environment
    variable `SNUGFIT_CACHE_DIR` moves the folder.

    Returns
    -------
    int
        The number of bytes that were freed.

    Examples
    --------
    >>> import snugfit
    >>> freed = snugfit.clear_cache()
    >>> snugfit.clear_cache()
    0
    """
    return _shrink_to(0)


def find(files: list[InputFile], variant: object, job: Job) -> Store | None:
    """The store made from `files` as they are now, read in the way that `variant` stands for."""
    if not _can_be_kept(files):
        return None
    entry = _entry(files, variant)
    try:
        store = _open(entry, job)
    except (OSError, DamagedStoreError):
        return None
    return store


def add(
    files: list[InputFile], variant: object, write: Callable[[BinaryIO], None], job: Job
) -> Store:
    """The store that `write` makes, kept for `find` if there is room."""
    try:
        return _add_on_disk(files, variant, write, job)
    except _UnwritableCacheError as error:
        if files:
            raise
        try:
            return _in_memory(write, job)
        except OSError:
            raise error from None


def _add_on_disk(
    files: list[InputFile], variant: object, write: Callable[[BinaryIO], None], job: Job
) -> Store:
    limit, keep = cache_limit(), _can_be_kept(files)
    entry = _entry(files, variant) if keep else _folder() / f"{secrets.token_hex(16)}.store"
    with suppress(OSError):  # writing will say what is wrong with the folder
        if keep:
            paths, stamp, _ = entry.name.split("-")
            for other in _folder().glob(f"{paths}-*.store"):
                if other.name.split("-")[1] != stamp:
                    _delete(other)
        _shrink_to(limit)
    _write_entry(entry, write)
    if keep and entry.stat().st_size <= limit:
        store = _open(entry, job)
        _shrink_to(limit)
        return store
    if keep:
        job.progress.note(
            f"The parsed data is larger than the cache ({format_size(limit)}), so it will "
            "be parsed again next time. Convert it to a store, or raise SNUGFIT_CACHE_SIZE."
        )
    return _open(entry, job, open_and_delete(entry))


def _in_memory(write: Callable[[BinaryIO], None], job: Job) -> Store:
    """Rows that came from memory need no disk, if a quarter of the room holds them."""
    with ExitStack() as stack:
        file = stack.enter_context(MemoryFile(job.budget.require(0, "the encoded rows") // 4))
        write(file)
        file.count_as_resident()
        store = Store(Path("the encoded rows"), job.budget, file)
        stack.pop_all()
    return store


def settled_stamp(files: list[InputFile]) -> list[tuple[Any, ...]]:
    """What any later write to one of `files` is sure to change.

    No program can set a file's change time, but it moves in ticks, so this waits one out.
    """
    changed = max((ctime for *_, ctime in _stamp(files)), default=0)
    tick = 2.0 if changed % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))
    return _stamp(files)


def require_unchanged(files: list[InputFile], stamp: list[tuple[Any, ...]]) -> None:
    for file, before in zip(files, stamp, strict=True):
        if before != file.stamp(afresh=True):
            raise InputError(f"{file} changed while it was read. Try again when it is complete.")


def _stamp(files: list[InputFile]) -> list[tuple[Any, ...]]:
    return [file.stamp() for file in files]


def _can_be_kept(files: list[InputFile]) -> bool:
    """Nothing tells whether a frame or a pipe is the one that was read before."""
    return bool(files) and all(file.identity for file in files)


def _entry(files: list[InputFile], variant: object) -> Path:
    paths = [file.identity for file in files]
    stamp = [VERSION, READER_REVISION, settled_stamp(files)]
    return _folder() / f"{_digest(paths)}-{_digest(stamp)}-{_digest(variant)}.store"


def _open(entry: Path, job: Job, file: BinaryIO | None = None) -> Store:
    store = Store(entry, job.budget, file)
    store.remedy = "Run `snugfit cache --clear`, then try again."
    with suppress(OSError):  # a read-only cache still serves
        os.utime(entry, ns=(time.time_ns(),) * 2)  # the file system's own clock is too coarse
    return store


def _write_entry(entry: Path, write: Callable[[BinaryIO], None]) -> None:
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(entry, durable=False) as file:
            write(file)
    except OSError as error:
        if error.filename is None or not entry.is_relative_to(error.filename):
            raise
        if IS_WINDOWS and isinstance(error, PermissionError) and entry.exists():
            return  # another process has just made it, and Windows replaces no open file
        raise _UnwritableCacheError(
            f"The cache in {_folder()} cannot be written: {error.strerror}. "
            "Set SNUGFIT_CACHE_DIR to a writable folder with room for the parsed data."
        ) from error


def _folder() -> Path:
    return cache_folder() / "stores"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _entries() -> list[tuple[Path, os.stat_result]]:
    """The least recently used first."""
    entries = []
    for path in _folder().glob("*.store"):
        with suppress(FileNotFoundError):  # another process may be tidying too
            entries.append((path, path.stat()))
    return sorted(entries, key=lambda entry: entry[1].st_mtime_ns)


def _delete(entry: Path) -> bool:
    """False if it has to stay, as it does on Windows while a fit has it open."""
    try:
        entry.unlink(missing_ok=True)
    except PermissionError:
        if not IS_WINDOWS:
            raise
        return False
    return True


def _shrink_to(limit: int) -> int:
    entries = _entries()
    excess = sum(status.st_size for _, status in entries) - limit
    freed = 0
    for path, status in entries:
        if freed < excess and _delete(path):
            freed += status.st_size
    return freed + remove_abandoned(_folder()) + remove_abandoned(cache_folder())

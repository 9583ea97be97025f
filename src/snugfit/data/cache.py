"""Stores kept from earlier runs, so that an unchanged file is parsed once."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from snugfit.data.store.format import VERSION
from snugfit.data.store.reader import DamagedStoreError, Store
from snugfit.errors import InputError
from snugfit.memory.limits import format_size, parse_size
from snugfit.memory.spill import cache_folder
from snugfit.runtime.files import PARTIAL_SUFFIX, write_atomically
from snugfit.runtime.progress import Progress

DEFAULT_SIZE = "20GB"
READER_REVISION = 1  # raise it when the same text would now give another store
_ABANDONED_SECONDS = 3600  # a partial store that has not grown for this long has no writer


def cache_limit() -> int:
    return parse_size(os.environ.get("SNUGFIT_CACHE_SIZE", DEFAULT_SIZE), "SNUGFIT_CACHE_SIZE")


def cache_size() -> int:
    return sum(status.st_size for _, status in _entries())


def clear_cache() -> int:
    """Delete the cached stores, and return the bytes freed. Running fits are not disturbed."""
    return _shrink_to(0)


def cached_store(paths: list[Path], write: Callable[[BinaryIO], None], progress: Progress) -> Store:
    """The store that `write` makes from `paths`, made anew only if one of them has changed."""
    limit = cache_limit()
    files = _digest([str(path.resolve()) for path in paths])
    stamp = settled_stamp(paths)
    entry = _folder() / f"{files}-{_digest([VERSION, READER_REVISION, stamp])}.store"
    try:
        store = Store(entry)
        with suppress(OSError):  # a read-only cache still serves
            entry.touch()
    except (OSError, DamagedStoreError):
        for outdated in _folder().glob(f"{files}-*.store"):
            if outdated != entry:  # which another process may just have made
                outdated.unlink(missing_ok=True)
        _write_entry(entry, write)
        store = Store(entry)
        if store.disk_bytes > limit:
            entry.unlink(missing_ok=True)  # the open file lives on until this job closes it
            progress.note(
                f"The parsed data is larger than the cache ({format_size(limit)}), so it will "
                "be parsed again next time. Convert it to a store, or raise SNUGFIT_CACHE_SIZE."
            )
        _shrink_to(limit)
    store.remedy = "Run `snugfit cache --clear`, then try again."
    return store


def settled_stamp(paths: list[Path]) -> list[tuple[int, ...]]:
    """What any later write to one of `paths` is sure to change.

    No program can set a file's change time, but it moves in ticks, so this waits one out.
    """
    stamp = _stamp(paths)
    changed = max(ctime for *_, ctime in stamp)
    tick = 2.0 if changed % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, changed / 1e9 + tick - time.time())))
    return _stamp(paths)


def require_unchanged(paths: list[Path], stamp: list[tuple[int, ...]]) -> None:
    for path, before, now in zip(paths, stamp, _stamp(paths), strict=True):
        if before != now:
            raise InputError(f"{path} changed while it was read. Try again when it is complete.")


def _stamp(paths: list[Path]) -> list[tuple[int, ...]]:
    return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)]


def _write_entry(entry: Path, write: Callable[[BinaryIO], None]) -> None:
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(entry, durable=False) as file:
            write(file)
    except OSError as error:
        if error.filename is None or not entry.is_relative_to(error.filename):
            raise
        raise InputError(
            f"The cache in {_folder()} cannot be written: {error.strerror}. "
            "Set SNUGFIT_CACHE_DIR to a writable folder with room for the parsed data."
        ) from error


def _folder() -> Path:
    return cache_folder() / "stores"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _entries() -> list[tuple[Path, os.stat_result]]:
    """Whole and abandoned stores, the least recently used first."""
    entries = []
    for path in [*_folder().glob("*.store"), *_folder().glob(f".*{PARTIAL_SUFFIX}")]:
        with suppress(FileNotFoundError):  # another process may be tidying too
            status = path.stat()
            if path.suffix == ".store" or status.st_mtime < time.time() - _ABANDONED_SECONDS:
                entries.append((path, status))
    return sorted(entries, key=lambda entry: entry[1].st_mtime_ns)


def _shrink_to(limit: int) -> int:
    entries = _entries()
    excess = sum(status.st_size for _, status in entries) - limit
    freed = 0
    for path, status in entries:
        if freed < excess or path.suffix == PARTIAL_SUFFIX:
            path.unlink(missing_ok=True)
            freed += status.st_size
    return freed

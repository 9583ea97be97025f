"""Every call that Linux, macOS and Windows do not share, each with a portable fallback.

No other source file may make such a call, and `make lint` checks that. Setting SNUGFIT_PORTABLE=1
before snugfit is imported forces all the fallbacks, so that they can be tested on Linux.
"""

import ctypes
import io
import mmap
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

IS_FORCED = os.environ.get("SNUGFIT_PORTABLE", "0") not in ("", "0")
IS_LINUX = sys.platform == "linux" and not IS_FORCED  # whether Linux's own calls are in use
IS_WINDOWS = sys.platform == "win32"


def _optional(owner: object, name: str) -> Any:
    return None if IS_FORCED else getattr(owner, name, None)


_resource: Any = None
if sys.platform != "win32" and not IS_FORCED:
    import resource

    _resource = resource

_libc: Any = ctypes.CDLL(None) if IS_LINUX else None


# Processes and threads

YIELD_FUNCTION = "SwitchToThread" if IS_WINDOWS else "sched_yield"  # in C, for kernels to call
_MANY_FILES, _MOST_FILES_ON_MACOS = 200, 10240


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`. It does nothing on a system that cannot fork."""
    if register := getattr(os, "register_at_fork", None):
        register(**hooks)


def usable_cores() -> int:
    """How many cores this process may run on."""
    affinity = _optional(os, "sched_getaffinity")
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def allow_open_files(count: int) -> None:
    """If `count` open files are many, raise the process's limit on them as far as it goes."""
    if _resource and count >= _MANY_FILES:
        soft, hard = _resource.getrlimit(_resource.RLIMIT_NOFILE)
        # macOS states no hard limit, but refuses to lift the soft one altogether.
        most = max(soft, _MOST_FILES_ON_MACOS) if hard == _resource.RLIM_INFINITY else hard
        _resource.setrlimit(_resource.RLIMIT_NOFILE, (most, hard))


# Readings of memory

PROCESS_FOLDER, CGROUP_FOLDER = Path("/proc/self"), Path("/sys/fs/cgroup")


def kernel_text(path: Path) -> str:
    """A file under one of those two folders. Empty without Linux, or if a sandbox hides it."""
    if IS_LINUX:
        with suppress(OSError), io.FileIO(path) as file:
            return file.readall().decode(errors="surrogateescape").strip()
    return ""


def peak_resident() -> int | None:
    """The most bytes that this process has had resident, if the system keeps count."""
    if found := re.search(r"VmHWM:\s*(\d+)", kernel_text(PROCESS_FOLDER / "status")):
        return 1024 * int(found[1])
    if _resource:  # for macOS and gVisor. On Linux it starts at the parent's size
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * _resource.getrusage(_resource.RUSAGE_SELF).ru_maxrss
    import psutil  # only now, since a model that only predicts imports this file

    return _optional(psutil.Process().memory_info(), "peak_wset")


def address_space_limit() -> int | None:
    """What `ulimit -v` allows, in bytes, if it is set."""
    soft = _resource and _resource.getrlimit(_resource.RLIMIT_AS)[0]
    return soft if _resource and soft != _resource.RLIM_INFINITY else None


# Files

_MOST_AT_ONCE = 2**30  # systems refuse, or cut short, a read or a write of 2GB
_preadv, _pwrite = _optional(os, "preadv"), _optional(os, "pwrite")
_fadvise, _fallocate = _optional(os, "posix_fadvise"), _optional(os, "posix_fallocate")
_WILL_NEED = _optional(os, "POSIX_FADV_WILLNEED")
_seeking = threading.Lock()  # one for all files, since duplicated descriptors share a position


def _renew_lock() -> None:
    global _seeking
    _seeking = threading.Lock()


at_fork(after_in_child=_renew_lock)


def read_at(descriptor: int, out: Any, start: int) -> int:
    """Fill the buffer `out` from this place in a file, on any thread. Returns the bytes read."""
    rest, done = memoryview(out), 0
    rest = rest.cast("B") if rest.nbytes else memoryview(b"")
    while rest and (count := _read_some(descriptor, rest[:_MOST_AT_ONCE], start + done)):
        rest, done = rest[count:], done + count
    return done


def _read_some(descriptor: int, out: memoryview, start: int) -> int:
    if _preadv:
        return _preadv(descriptor, [out], start)
    with _seeking, io.FileIO(descriptor, closefd=False) as file:
        file.seek(start)
        return file.readinto(out)


def write_at(descriptor: int, data: memoryview, start: int) -> None:
    """Write all of `data` at this place in a file, on any thread."""
    rest = data.cast("B")
    while rest:  # a disk that is nearly full takes a part, and reports it next time
        count = _write_some(descriptor, rest[:_MOST_AT_ONCE], start)
        rest, start = rest[count:], start + count


def _write_some(descriptor: int, data: memoryview, start: int) -> int:
    if _pwrite:
        return _pwrite(descriptor, data, start)
    with _seeking:
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.write(descriptor, data)


def will_read(descriptor: int, start: int, size: int) -> None:
    """A hint to bring this part of a file into the page cache."""
    if _fadvise:
        _fadvise(descriptor, start, size, _WILL_NEED)


def allocate_on_disk(descriptor: int, size: int) -> None:
    """Fail now if the disk is too full, where the system can tell. Mapped files need this."""
    if _fallocate:
        _fallocate(descriptor, 0, size)


def nameless_file() -> int:
    """The descriptor of a new file that, on Linux, needs no file system."""
    if create := _optional(os, "memfd_create"):
        return create("snugfit")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def open_and_delete(path: Path) -> BinaryIO:
    """Open a file for reading, so that it is gone once it is closed or the process is killed."""
    if sys.platform == "win32":
        return os.fdopen(os.open(path, os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY), "rb", 0)
    file = path.open("rb", buffering=0)
    path.unlink(missing_ok=True)
    return file


def change_time(status: os.stat_result) -> int:
    """When a file last changed, in nanoseconds. On Windows, `st_ctime` is when it was made."""
    return status.st_mtime_ns if IS_WINDOWS else status.st_ctime_ns


# Mapped pages

CAN_DROP_PAGES = IS_LINUX  # from resident memory, while their file stays mapped
Advice = Literal["DONTNEED", "RANDOM", "HUGEPAGE", "NOHUGEPAGE"]


def advise(start: int, end: int, advice: Advice) -> None:
    """Tell Linux how the pages between these addresses will be used."""
    if IS_LINUX:
        start -= start % mmap.PAGESIZE
        code = getattr(mmap, f"MADV_{advice}")
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), code)


def drop_mapping(mapping: mmap.mmap) -> None:
    """Its pages stop counting as resident, if `CAN_DROP_PAGES`. It must not be copy-on-write."""
    if sys.platform == "linux" and CAN_DROP_PAGES:
        mapping.madvise(mmap.MADV_DONTNEED)


def page_table(first: int, count: int) -> bytes | None:
    """Eight bytes of flags for each of these pages. None without Linux, or under gVisor."""
    if IS_LINUX:
        with suppress(OSError), (PROCESS_FOLDER / "pagemap").open("rb", buffering=0) as table:
            table.seek(8 * first)
            return table.read(8 * count)
    return None


# glibc's malloc. Only `trim_heap` and `heap_statistics` may be called without it.

HAS_GLIBC = hasattr(_libc, "gnu_get_libc_version")
_MALLOC_OPTIONS = {"trim_threshold": -1, "mmap_threshold": -3, "mmap_max": -4}
malloc, realloc, free = (_optional(_libc, name) for name in ("malloc", "realloc", "free"))
if HAS_GLIBC:
    malloc.restype, malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    realloc.restype, realloc.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
    free.restype, free.argtypes = None, [ctypes.c_void_p]


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def configure_malloc(**options: int) -> None:
    """Set `trim_threshold`, `mmap_threshold` or `mmap_max`, as mallopt(3) describes them."""
    for name, value in options.items():
        _libc.mallopt(_MALLOC_OPTIONS[name], value)


def trim_heap() -> None:
    """Give the system the freed memory that glibc has kept."""
    if HAS_GLIBC:
        _libc.malloc_trim(0)


def heap_statistics() -> tuple[int, int] | None:
    """The bytes that malloc has handed out, and the free ones it keeps. It takes glibc 2.33."""
    if not hasattr(_libc, "mallinfo2"):
        return None
    _libc.mallinfo2.restype = _MallocInfo
    found = _libc.mallinfo2()
    return found.uordblks + found.hblkhd, found.fordblks

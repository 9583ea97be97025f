"""glibc's heap, where freed memory stays resident: its size, and keeping large blocks out."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.memory import meter, pages

USUAL_THRESHOLD = 32 * 2**20  # where glibc's own ends up, once it has seen large blocks freed
_FIRST_THRESHOLD = 2**17
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 2**16
_IS_MAPPED = 2  # in the word before a block
_LARGEST_PLUG = 2**28

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.restype, _libc.free.argtypes = None, [ctypes.c_void_p]
_libc.realloc.restype, _libc.realloc.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
_holes: list[pages.AddressRange] = []  # that `_widen` has made, which last as long as the process
IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


class _Statistics(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def used_and_free() -> tuple[int, int]:
    """The bytes that malloc has handed out, and those that it keeps. It takes glibc 2.33."""
    if not hasattr(_libc, "mallinfo2"):
        return meter.resident(), 0
    _libc.mallinfo2.restype = _Statistics
    found = _libc.mallinfo2()
    return found.uordblks + found.hblkhd, found.fordblks


@contextmanager
def usual_thresholds() -> Iterator[None]:
    """Set aside MALLOC_TRIM_THRESHOLD_, under which each temporary array costs page faults."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not (IS_GLIBC and trim.isdigit()) or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    _set_thresholds(USUAL_THRESHOLD, 2 * USUAL_THRESHOLD)
    try:
        yield
    finally:
        _set_thresholds(_FIRST_THRESHOLD, int(trim))


def _set_thresholds(mapped: int, trimmed: int) -> None:
    _libc.mallopt(_M_MMAP_THRESHOLD, mapped)
    _libc.mallopt(_M_TRIM_THRESHOLD, trimmed)


def _widen(size: int) -> None:
    """Leave holes of this size in all in the heap. Only the main thread's heap can grow so."""
    size -= sum(end - start for start, end in _holes)
    if size <= 0 or threading.current_thread() is not threading.main_thread():
        return
    size = max(size, _LARGEST_PLUG)
    _libc.mallopt(_M_MMAP_MAX, 0)
    block, stop = _libc.malloc(size), _libc.malloc(size)
    _libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
    if block and stop:
        _libc.realloc(stop, 1)  # it stays, or the hole would be given back as the heap's top
        _holes.append(pages.AddressRange(block, block + size))
    _libc.free(block)


class Heap:
    """glibc stops adapting its threshold once it is set, and that cannot be undone."""

    def __init__(self) -> None:
        self._threshold: int | None = None
        self._plugs: list[int] = []

    def keep_below(self, threshold: int | None) -> None:
        """Map each block of this size or more by itself, so that freeing it returns it.

        None goes back to the usual.
        """
        if IS_GLIBC and (threshold or self._threshold):
            self._set(threshold or USUAL_THRESHOLD)
            self._plug_holes(threshold or _LARGEST_PLUG + 1)
        self._threshold = threshold

    @contextmanager
    def reusing(self, size: int) -> Iterator[None]:
        """In this block, blocks of any size come from a heap with room for `size` bytes.

        What is freed stays resident, and is used again without page faults, until a trim.
        """
        _widen(size)
        self._unplug()
        for each in _holes:
            pages.prefer_huge(each)
        try:
            yield
        finally:
            for each in _holes:  # or each plug would bring in a huge page
                pages.prefer_huge(each, wanted=False)
            self.keep_below(self._threshold)

    def _unplug(self) -> None:
        while self._plugs:
            _libc.free(self._plugs.pop())

    def _set(self, threshold: int) -> None:
        self._unplug()
        _set_thresholds(threshold, 2 * threshold)
        meter.return_freed_memory()

    def _plug_holes(self, threshold: int) -> None:
        """A hole takes any block that fits it. A plug is never touched, and so is not resident."""
        size = _LARGEST_PLUG
        while size >= threshold:
            block = _libc.malloc(size)
            if block and not ctypes.c_size_t.from_address(block - 8).value & _IS_MAPPED:
                self._plugs.append(block)
            else:
                _libc.free(block)
                size //= 2

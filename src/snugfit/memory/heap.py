"""glibc's heap, where freed memory stays resident: its size, and keeping large blocks out.

malloc serves a block from the heap if it is below the mmap threshold, or if it fits a hole (a free
gap) there. Any other block gets a mapping of its own, which `free` returns to the system at once.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.memory import meter, pages, system
from snugfit.memory.system import HAS_GLIBC

USUAL_THRESHOLD = 32 * 2**20  # where glibc's own ends up, once it has seen large blocks freed
_FIRST_THRESHOLD = 2**17
_USUAL_MMAP_MAX = 2**16
_IS_MAPPED = 2  # a bit in the word before a block
_LARGEST_FILLER = 2**28

_holes: list[pages.AddressRange] = []  # that `_grow` has made, which last as long as the process


def used_and_free() -> tuple[int, int]:
    """The bytes that malloc has handed out, and the free ones it keeps.

    Where malloc does not tell, all that is resident counts as handed out.
    """
    return system.heap_statistics() or (meter.resident(), 0)


@contextmanager
def usual_thresholds() -> Iterator[None]:
    """Set aside MALLOC_TRIM_THRESHOLD_, under which each temporary array costs page faults."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not (HAS_GLIBC and trim.isdigit()) or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    system.configure_malloc(mmap_threshold=USUAL_THRESHOLD, trim_threshold=2 * USUAL_THRESHOLD)
    try:
        yield
    finally:
        system.configure_malloc(mmap_threshold=_FIRST_THRESHOLD, trim_threshold=int(trim))


def _grow(size: int) -> None:
    """Leave holes of this size in all in the heap. Only the main thread's heap can grow so."""
    size -= sum(end - start for start, end in _holes)
    if size <= 0 or threading.current_thread() is not threading.main_thread():
        return
    size = max(size, _LARGEST_FILLER)
    system.configure_malloc(mmap_max=0)
    block, stop = system.malloc(size), system.malloc(size)
    system.configure_malloc(mmap_max=_USUAL_MMAP_MAX)
    if block and stop:
        system.realloc(stop, 1)  # it stays, or the hole would be given back as the heap's top
        _holes.append(pages.AddressRange(block, block + size))
    system.free(block)


class Heap:
    """Decides which blocks come from the heap.

    glibc stops adapting its mmap threshold once that is set, which cannot be undone.
    """

    def __init__(self) -> None:
        self._threshold: int | None = None
        self._fillers: list[int] = []  # blocks that take up holes. Never touched, so not resident

    def keep_below(self, threshold: int | None) -> None:
        """Map each block of this size or more by itself, so that freeing it returns it.

        None goes back to the usual threshold.
        """
        if HAS_GLIBC and (threshold or self._threshold):
            self._set(threshold or USUAL_THRESHOLD)
            self._fill_holes(threshold or _LARGEST_FILLER + 1)
        self._threshold = threshold

    @contextmanager
    def reusing(self, size: int) -> Iterator[None]:
        """In this block, blocks of any size come from a heap with room for `size` bytes.

        What is freed stays resident, and is used again without page faults, until a trim.
        It takes glibc.
        """
        _grow(size)
        self._free_fillers()
        for each in _holes:
            pages.prefer_huge(each)
        try:
            yield
        finally:
            for each in _holes:  # or each filler would bring in a huge page
                pages.prefer_huge(each, wanted=False)
            self.keep_below(self._threshold)

    def _free_fillers(self) -> None:
        while self._fillers:
            system.free(self._fillers.pop())

    def _set(self, threshold: int) -> None:
        self._free_fillers()
        system.configure_malloc(mmap_threshold=threshold, trim_threshold=2 * threshold)
        meter.return_freed_memory()

    def _fill_holes(self, threshold: int) -> None:
        size = _LARGEST_FILLER
        while size >= threshold:
            block = system.malloc(size)
            if block and not ctypes.c_size_t.from_address(block - 8).value & _IS_MAPPED:
                self._fillers.append(block)
            else:
                system.free(block)
                size //= 2

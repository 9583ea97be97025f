"""Reading a memory map without letting its pages pile up as resident memory."""

import ctypes
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from snugfit.memory.arrays import Array

# One touch can map a whole huge page, so a read makes this much resident at each of its ends.
TOUCH_BYTES = 2 * 2**20
COLUMNS_AT_ONCE = 2


def _memmap_behind(array: object) -> np.memmap | None:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def is_releasable(array: Array) -> bool:
    """Whether `array` views a file whose pages can be dropped and read again.

    A copy-on-write map is not: dropping its pages would undo the caller's changes.
    """
    memmap = _memmap_behind(array)
    return memmap is not None and memmap.mode != "c"


def unread_bytes(array: Array) -> int:
    """The most that reading all of `array` can add to resident memory for good."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return array.nbytes if isinstance(owner, mmap.mmap) and not is_releasable(array) else 0


def read(view: Array) -> Array:
    """`view` itself if it is in memory. From a memory map, a copy that leaves no pages behind."""
    memmap = _memmap_behind(view)
    if memmap is None or memmap.mode == "c":
        return view
    mapping = memmap.base
    assert isinstance(mapping, mmap.mmap)
    copy = np.empty(view.shape, view.dtype)
    for part in _compact_parts(view):
        copy[part] = view[part]
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy


def releaser(files: list[str]) -> Callable[[], None]:
    """A function that drops the pages of another library's read-only maps of these files."""
    wanted, madvise = set(map(os.path.realpath, files)), ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def release() -> None:
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            addresses, modes, *_, path = line.split(maxsplit=5)
            if path in wanted and "w" not in modes:
                start, end = (int(each, 16) for each in addresses.split("-"))
                madvise(start, end - start, mmap.MADV_DONTNEED)

    return release


def _compact_parts(view: Array) -> list[tuple[slice, ...]]:
    """Cut `view` along its widest stride, into parts that each touch little of the file."""
    axis = int(np.argmax(np.abs(view.strides)))
    step = max(COLUMNS_AT_ONCE, TOUCH_BYTES // max(1, abs(view.strides[axis])))
    before = (slice(None),) * axis
    return [(*before, slice(at, at + step)) for at in range(0, view.shape[axis], step)]

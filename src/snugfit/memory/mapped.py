"""Reading a memory map without letting its pages pile up as resident memory."""

import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np

from snugfit.memory import system
from snugfit.memory.arrays import Array

# One touch can map a whole huge page, so a read makes this much resident at each of its ends.
TOUCH_BYTES = 2 * 2**20
_LEAST_SLICES, _COMPARED_BYTES = 2, 4096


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
    if memmap is None or memmap.mode == "c":
        return False
    return system.CAN_DROP_PAGES or _can_map_again(memmap)


def _can_map_again(memmap: np.memmap) -> bool:
    """Whether its file still has its name, going by the size and by the array's two ends."""
    mapping, own = memmap.base, memmap.reshape(-1, order="A").view(np.uint8)
    assert isinstance(mapping, mmap.mmap)
    with suppress(OSError), Path(memmap.filename or "").open("rb") as file:
        for start in (0, max(0, own.size - _COMPARED_BYTES)):
            file.seek(memmap.offset + start)
            if file.read(len(end := own[start : start + _COMPARED_BYTES])) != end.tobytes():
                return False
        return file.seek(0, 2) == mapping.size()
    return False


def unread_bytes(array: Array) -> int:
    """The most that reading all of `array` can add to resident memory for good."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return array.nbytes if isinstance(owner, mmap.mmap) and not is_releasable(array) else 0


def read(view: Array) -> Array:
    """`view` itself if it is in memory. From a memory map, a copy that leaves no pages behind."""
    memmap = _memmap_behind(view)
    if memmap is None or not view.size or not is_releasable(view):
        return view
    mapping = memmap.base
    assert isinstance(mapping, mmap.mmap)
    copy = np.empty(view.shape, view.dtype)
    for part in _compact_parts(view):
        if system.CAN_DROP_PAGES:
            copy[part] = view[part]
            system.drop_mapping(mapping)
        else:
            copy[part] = _mapped_again(view[part], memmap)
    return copy


def _mapped_again(view: Array, memmap: np.memmap) -> Array:
    """The same items in a new mapping. Its pages go with the result, on any system."""
    whole = np.memmap(memmap.filename or "", np.uint8, "r")
    start = memmap.offset + view.ctypes.data - memmap.ctypes.data
    return np.ndarray(view.shape, view.dtype, whole, start, view.strides)


def _compact_parts(view: Array) -> list[tuple[slice, ...]]:
    """Cut `view` along its widest stride, into parts that each touch little of the file."""
    axis = int(np.argmax(np.abs(view.strides)))
    step = max(_LEAST_SLICES, TOUCH_BYTES // max(1, abs(view.strides[axis])))
    before = (slice(None),) * axis
    return [(*before, slice(at, at + step)) for at in range(0, view.shape[axis], step)]

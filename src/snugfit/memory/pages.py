"""Pages of this process by address: which are resident, and dropping those that a file backs."""

import ctypes
import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_libc = ctypes.CDLL(None)


class Span(NamedTuple):
    start: int
    end: int

    def widened(self, by: int, within: "Span") -> "Span":
        return Span(max(self.start - by, within.start), min(self.end + by, within.end))


def file_mappings() -> list[Span]:
    lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [
        Span(*(int(edge, 16) for edge in addresses.split(b"-")))
        for addresses, _, _, _, inode, *_ in lines
        if int(inode)
    ]


def resident_bytes(span: Span) -> int:
    pages = int(np.count_nonzero(_flags(span) & _PRESENT))
    return min(pages * mmap.PAGESIZE, span.end - span.start)


def changed_pages(span: Span) -> Array:
    """The addresses of those in a private mapping of a file that now exist nowhere else."""
    flags = _flags(span)
    changed = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_A_FILE == 0)
    return (span.start // mmap.PAGESIZE + np.flatnonzero(changed)) * mmap.PAGESIZE


def drop_unchanged(span: Span) -> None:
    changed = changed_pages(span)
    starts, ends = np.append(span.start, changed + mmap.PAGESIZE), np.append(changed, span.end)
    for start, end in np.column_stack([starts, ends])[starts < ends].tolist():
        drop(Span(start, end))


def drop(span: Span) -> None:
    """The pages stop counting as resident, and are read from their file when next touched."""
    start = span.start - span.start % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(span.end - start), mmap.MADV_DONTNEED)


def _flags(span: Span) -> Array:
    first, end = span.start // mmap.PAGESIZE, -(-span.end // mmap.PAGESIZE)
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        table.seek(8 * first)
        return np.frombuffer(table.read(8 * (end - first)), np.uint64)

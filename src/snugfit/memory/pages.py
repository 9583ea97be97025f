"""Pages of this process by address: which are resident, and dropping those that a file backs."""

import ctypes
import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_PAGEMAP = Path("/proc/self/pagemap")
_libc = ctypes.CDLL(None)


class AddressRange(NamedTuple):
    start: int
    end: int

    def widened(self, by: int, within: "AddressRange") -> "AddressRange":
        return AddressRange(max(self.start - by, within.start), min(self.end + by, within.end))


def file_mappings(pattern: bytes = b"") -> list[AddressRange]:
    """Those in whose line of /proc/self/maps the pattern is found."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    return [
        AddressRange(*(int(edge, 16) for edge in addresses.split(b"-")))
        for addresses, _, _, _, inode, *_ in (x.split() for x in lines if re.search(pattern, x))
        if int(inode)
    ]


def drop_library(name: str) -> None:
    """Its code and constants stop counting as resident, until they are next used."""
    with suppress(OSError):
        for span in file_mappings(rf" r-.p .*/lib{name}[^/]*$".encode()):
            drop_unchanged(span)


def resident_bytes(span: AddressRange) -> int:
    if (flags := _flags(span)) is None:  # the cautious guess: a file's pages are still to be read
        is_mapped = any(each.start <= span.start < each.end for each in file_mappings())
        return 0 if is_mapped else span.end - span.start
    pages = int(np.count_nonzero(flags & _PRESENT))
    return min(pages * mmap.PAGESIZE, span.end - span.start)


def changed_pages(span: AddressRange) -> Array:
    """The addresses of those in a private mapping of a file that now exist nowhere else."""
    if (flags := _flags(span)) is None:  # any may be, so none can be dropped
        return np.arange(span.start - span.start % mmap.PAGESIZE, span.end, mmap.PAGESIZE)
    changed = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_A_FILE == 0)
    return (span.start // mmap.PAGESIZE + np.flatnonzero(changed)) * mmap.PAGESIZE


def drop_unchanged(span: AddressRange) -> None:
    changed = changed_pages(span)
    starts, ends = np.append(span.start, changed + mmap.PAGESIZE), np.append(changed, span.end)
    for start, end in np.column_stack([starts, ends])[starts < ends].tolist():
        drop(AddressRange(start, end))


def drop(span: AddressRange) -> None:
    """The pages stop counting as resident, and are read from their file when next touched."""
    _advise(span, mmap.MADV_DONTNEED)


def keep_small(span: AddressRange) -> None:
    """Touching a page of this new file maps little else, so reading it takes memory slowly."""
    _advise(span, mmap.MADV_RANDOM)


def prefer_huge(span: AddressRange, *, wanted: bool = True) -> None:
    """One fault then brings in 2MB, where the kernel has transparent huge pages."""
    _advise(span, mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


def _advise(span: AddressRange, advice: int) -> None:
    start = span.start - span.start % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(span.end - start), advice)


def _flags(span: AddressRange) -> Array | None:
    """None where the kernel does not tell, as under gVisor."""
    first, end = span.start // mmap.PAGESIZE, -(-span.end // mmap.PAGESIZE)
    with suppress(OSError), _PAGEMAP.open("rb", buffering=0) as table:
        table.seek(8 * first)
        return np.frombuffer(table.read(8 * (end - first)), np.uint64)
    return None

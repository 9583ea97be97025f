"""Pages of this process by address: which are resident, and dropping those that a file backs.

Without `system.CAN_DROP_PAGES`, no mapping is known and nothing is dropped.
"""

import ctypes
import mmap
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from snugfit.memory import meter, system
from snugfit.memory.arrays import Array

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_TOUCHED_AT_ONCE = 4 * 2**20


class AddressRange(NamedTuple):
    start: int
    end: int

    def widened(self, by: int, within: "AddressRange") -> "AddressRange":
        return AddressRange(max(self.start - by, within.start), min(self.end + by, within.end))


def file_mappings(pattern: str = "") -> list[AddressRange]:
    """The mappings of files whose line in Linux's list of them matches the pattern."""
    lines = system.kernel_text(system.PROCESS_FOLDER / "maps").split("\n")
    return [
        AddressRange(*(int(edge, 16) for edge in addresses.split("-")))
        for addresses, _, _, _, inode, *_ in (
            line.split() for line in filter(re.compile(pattern).search, filter(None, lines))
        )
        if int(inode)
    ]


def drop_library(name: str) -> None:
    """A shared library's code and constants stop counting as resident, until they are next used."""
    for span in file_mappings(rf" r-.p .*/lib{name}[^/]*$"):
        drop_unchanged(span)


def drop_files(paths: Iterable[str]) -> None:
    """Drop the pages of all read-only mappings of these files, whichever library made them."""
    names = "|".join(re.escape(os.path.realpath(each)) for each in paths)
    for span in file_mappings(rf"^\S+ r-\S+ \S+ \S+ \d+ +(?:{names})$") if names else ():
        drop(span)


def resident_bytes(spans: Iterable[AddressRange], ceiling: int) -> int:
    """How much of these ranges is resident.

    Without Linux, this reads them and sees how far the process grows, up to `ceiling` bytes.
    """
    return sum(map(_in_page_table, spans)) if system.IS_LINUX else _by_touching(spans, ceiling)


def _in_page_table(span: AddressRange) -> int:
    if (flags := _flags(span)) is None:  # the cautious guess: a file's pages are still to be read
        is_mapped = any(each.start <= span.start < each.end for each in file_mappings())
        return 0 if is_mapped else span.end - span.start
    pages = int(np.count_nonzero(flags & _PRESENT))
    return min(pages * mmap.PAGESIZE, span.end - span.start)


def _by_touching(spans: Iterable[AddressRange], ceiling: int) -> int:
    """Pages that it brings in stay resident. Their use would have brought them in anyway."""
    before, touched = meter.resident(), 0
    most = max(ceiling - 2 * _TOUCHED_AT_ONCE, before + _TOUCHED_AT_ONCE)
    parts = ((at, end) for start, end in spans for at in range(start, end, _TOUCHED_AT_ONCE))
    for at, end in parts:
        touched += (size := min(_TOUCHED_AT_ONCE, end - at))
        part = memoryview((ctypes.c_char * _TOUCHED_AT_ONCE).from_address(at))
        np.frombuffer(part, np.uint8, size)[:: mmap.PAGESIZE].max()
        if meter.resident() > most:
            break
    return max(0, touched - max(0, meter.resident() - before))


def changed_pages(span: AddressRange) -> Array:
    """The addresses of the pages in a private mapping of a file that now exist nowhere else."""
    if (flags := _flags(span)) is None:  # any may be, so none can be dropped
        return np.arange(span.start - span.start % mmap.PAGESIZE, span.end, mmap.PAGESIZE)
    changed = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_A_FILE == 0)
    return (span.start // mmap.PAGESIZE + np.flatnonzero(changed)) * mmap.PAGESIZE


def drop_unchanged(span: AddressRange) -> None:
    """As `drop`, for a private mapping, whose changed pages must stay."""
    changed = changed_pages(span)
    starts, ends = np.append(span.start, changed + mmap.PAGESIZE), np.append(changed, span.end)
    for start, end in np.column_stack([starts, ends])[starts < ends].tolist():
        drop(AddressRange(start, end))


def drop(span: AddressRange) -> None:
    """The pages stop counting as resident, and are read from their file when next touched."""
    system.advise(*span, "DONTNEED")


def keep_small(span: AddressRange) -> None:
    """Touching a page of this new file maps little else, so reading it takes memory slowly."""
    system.advise(*span, "RANDOM")


def prefer_huge(span: AddressRange, *, wanted: bool = True) -> None:
    """One fault then brings in 2MB, where the kernel has transparent huge pages."""
    system.advise(*span, "HUGEPAGE" if wanted else "NOHUGEPAGE")


def _flags(span: AddressRange) -> Array | None:
    first, end = span.start // mmap.PAGESIZE, -(-span.end // mmap.PAGESIZE)
    table = system.page_table(first, end - first)
    return None if table is None else np.frombuffer(table, np.uint64)

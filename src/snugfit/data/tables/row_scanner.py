"""Where the rows of delimited text end, when quoted cells may hold line breaks."""

from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel

_LF, _CR, _SPACE, _QUOTE = b'\n\r "'


class Syntax(NamedTuple):
    separator: int
    quotes: bool
    padded_quotes: bool
    suspect_width: int = 0  # quoted lines of this many cells are taken for swallowed rows


@kernel
def scan_rows(text: Array, syntax: Any, ends: Array, widths: Array) -> tuple[int, int, bool]:
    """Note the end and the number of cells of as many rows as `ends` has room for.

    Returns the whole rows, where the last of them ends, and whether the next has a stray quote:
    one that runs over a line break and then closes in the middle of a cell, or that
    swallows several lines which all look like rows.
    """
    rows = last_end = at = 0
    width, cell_start = 1, True
    while at < text.size:
        byte = text[at]
        at += 1
        if byte == _QUOTE and cell_start and syntax.quotes:
            breaks = row_like = separators = 0
            while at < text.size:
                at += 1
                if text[at - 1] != _QUOTE:
                    separators += text[at - 1] == syntax.separator
                    if text[at - 1] == _LF:
                        row_like += breaks > 0 and separators + 1 == syntax.suspect_width
                        breaks, separators = breaks + 1, 0
                elif at < text.size and text[at] == _QUOTE:
                    at += 1
                else:
                    break
            closes_cell = at == text.size or text[at] in (syntax.separator, _LF, _CR, _SPACE)
            if (breaks and not closes_cell) or (row_like >= 2 and row_like == breaks - 1):
                return rows, last_end, True
            cell_start = False
        elif byte == syntax.separator:
            width, cell_start = width + 1, True
        elif byte == _LF or (byte == _CR and at < text.size and text[at] != _LF):
            if rows < ends.size:
                ends[rows], widths[rows] = at, width
            rows, last_end, width, cell_start = rows + 1, at, 1, True
        else:
            cell_start = cell_start and byte == _SPACE and syntax.padded_quotes
    return rows, last_end, False


def last_row_end(text: bytes, syntax: Syntax) -> tuple[int, bool]:
    """Where the last whole row ends, and whether the next has a stray quote."""
    nothing = np.empty(0, np.int64)
    return scan_rows(np.frombuffer(text, np.uint8), syntax, nothing, nothing)[1:]


def row_table(text: bytes, syntax: Syntax) -> tuple[Array, Array]:
    """Each row's start, then the end of the last; and each row's number of cells."""
    most = text.count(b"\n") + text.count(b"\r")
    ends, widths = np.empty(most, np.int64), np.empty(most, np.int64)
    rows = scan_rows(np.frombuffer(text, np.uint8), syntax, ends, widths)[0]
    return np.append(0, ends[:rows]), widths[:rows]

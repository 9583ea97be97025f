"""The CSV tokeniser: kernels that find rows and cells, where quoted cells may hold line breaks."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import (
    exact_kernel,
    inlined,
    large,
    matching_bytes,
)

_TAB, _LF, _CR, _SPACE, _QUOTE = b'\t\n\r "'
_NONE, _ONE, _BOM_BYTES, _STRIDE = map(np.uint64, (0, 1, 3, 64))


class CsvSyntax(NamedTuple):
    """The separator and the quoting rules of a delimited file, in the form that kernels take."""

    separator: int
    quotes: bool
    padded_quotes: bool
    aligned: bool = False  # runs of spaces separate the cells
    suspect_width: int = 0  # quoted lines of this many cells are taken for swallowed rows


class ScanFault(IntEnum):
    """Why `split_rows` stopped early, if it did."""

    NONE = 0
    OPEN_QUOTE = 1
    RAGGED = 2


class RowScan(NamedTuple):
    """What `split_rows` found in a chunk: counts of rows, and its first error."""

    rows: int
    blank_rows: int
    headers: int
    last_start: Any  # of the last row of data
    fault: ScanFault
    fault_line: Any  # from 0
    fault_cells: int


@inlined
def _is_break(byte: Any) -> Any:
    return byte == _LF or byte == _CR


@inlined
def _find(text: Array, at: Any, wanted: Any, known: tuple[Any, Any]) -> tuple[Any, tuple[Any, Any]]:
    """The next line break or `wanted` byte, or the end. `known` is what the last call returned.

    That is a position, and a bit for each of the 64 bytes from there on.
    """
    base, bits = known
    rest = bits >> (at - base) if at - base < _STRIDE else _NONE
    while rest == _NONE and at + _STRIDE <= np.uint64(text.size):
        base, bits = at, matching_bytes(text, at, wanted, _LF, _CR)
        rest = bits
        at += _NONE if rest else _STRIDE
    if rest:
        return at + trailing_zeros(rest), (base, bits)
    while at < text.size and text[at] != wanted and not _is_break(text[at]):
        at += _ONE
    return at, (base, bits)


@inlined
def _quoted(text: Array, at: Any, syntax: Any) -> tuple[Any, int, bool, bool]:
    """From an opening quote: the closing one, the line breaks, and whether quotes are doubled.

    Last, whether the quote is a stray one: it runs over a line break and then closes in the
    middle of a cell, or swallows several lines which all look like rows.
    """
    breaks = row_like = 0
    doubled, known = False, (at, _NONE)
    line_start = at = at + _ONE
    while True:
        at, known = _find(text, at, _QUOTE, known)
        if at + _ONE >= text.size:
            return np.uint64(text.size), breaks, doubled, False
        if text[at] == _QUOTE:
            if text[at + _ONE] != _QUOTE:
                break
            doubled, at = True, at + _ONE
        elif text[at] == _LF or text[at + _ONE] != _LF:
            cells = 1
            for place in range(line_start, at):
                cells += text[place] == syntax.separator
            row_like += breaks > 0 and cells == syntax.suspect_width
            breaks, line_start = breaks + 1, at
        at += _ONE
    after = text[at + _ONE]
    closes = after == syntax.separator or after == _SPACE or _is_break(after)
    stray = (breaks > 0 and not closes) or (row_like >= 2 and row_like == breaks - 1)
    return at, breaks, doubled, stray


@inlined
def _opens_quote(text: Array, at: Any, syntax: Any) -> bool:
    while syntax.padded_quotes and at and text[at - _ONE] == _SPACE:
        at -= _ONE
    return not at or text[at - _ONE] == syntax.separator or _is_break(text[at - _ONE])


@exact_kernel
def _last_row_end(text: Array, syntax: Any) -> tuple[Any, bool]:
    at = last_end = _NONE
    known = (at, _NONE)
    while True:
        at, known = _find(text, at, _QUOTE, known)
        if at >= text.size:
            return last_end, False
        if text[at] == _LF or (
            text[at] == _CR and at + _ONE < text.size and text[at + _ONE] != _LF
        ):
            last_end = at + _ONE
        elif text[at] == _QUOTE and _opens_quote(text, at, syntax):
            at, _, _, stray = _quoted(text, at, syntax)
            if stray or at >= text.size:
                return last_end, stray
        at += _ONE


def last_row_end(text: bytes, syntax: CsvSyntax) -> tuple[int, bool]:
    """Where the last whole row ends, and whether the next has a stray quote."""
    return _last_row_end(np.frombuffer(text, np.uint8), syntax)


@exact_kernel
def _lines_in(text: Array) -> int:
    lines, at, known = 0, _NONE, (_NONE, _NONE)
    while True:
        at, known = _find(text, at, _LF, known)
        if at >= text.size:
            return lines
        lines += text[at] == _LF or at + _ONE == text.size or text[at + _ONE] != _LF
        at += _ONE


def lines_in(text: bytes) -> int:
    """How many line breaks it has."""
    return _lines_in(np.frombuffer(text, np.uint8))


@inlined
def _unquote(text: Array, start: Any, closing: Any, end: Any, out: Array) -> Any:
    """Write the cell without its quotes into `out`, from `start`. Returns its new end."""
    to = at = start
    while at < end:
        if at != closing:
            out[to] = text[at]
            to += _ONE
        at += _ONE + np.uint64(at < closing and text[at] == _QUOTE)
    return to


@inlined
def _after_header(text: Array, at: Any, header: Array) -> Any:
    """The end of the line at `at` if that is the header again, as `cat` leaves it. Or else 0."""
    if text[at] == 0xEF and at + _BOM_BYTES < text.size and text[at + _ONE] == 0xBB:
        at += _BOM_BYTES
    for byte in header:
        if at + _ONE >= text.size or text[at] != byte:
            return _NONE
        at += _ONE
    return at if header.size and _is_break(text[at]) else _NONE


@inlined
def _is_blank(text: Array, start: Any, end: Any, syntax: Any) -> bool:
    for at in range(start, end):
        byte = text[np.uint64(at)]
        is_quote = byte == _QUOTE and syntax.quotes
        if not (byte == syntax.separator or byte == _SPACE or byte == _TAB or is_quote):
            return False
    return True


@large
@exact_kernel
def split_rows(
    text: Array, syntax: Any, header: Array, slots: Array, out: tuple[Array, Array, Array, Array]
) -> RowScan:
    """Note the cells of `text`, which ends with a line break, up to its first fault.

    `out` has the cells' starts and ends, in which `slots` gives each column a row; each row's
    line; and, if there are quotes, a copy of the text to take them out of. All must have room
    for one row more than there are.
    """
    starts, ends, lines, copy = out
    rows = line = blank_rows = headers = 0
    at = last_start = _NONE
    known = (at, _NONE)
    while at < text.size:
        row_start, row, cells, lines[rows] = at, np.uint64(rows), 0, line
        header_end = _after_header(text, at, header)
        while not header_end:
            start = first = at
            if text[at] <= _QUOTE:
                while text[first] == _SPACE and (syntax.padded_quotes or syntax.aligned):
                    first += _ONE
                if syntax.aligned:
                    start = at = first
                    if _is_break(text[at]):
                        break
            if text[first] == _QUOTE and syntax.quotes:
                closing, breaks, doubled, stray = _quoted(text, first, syntax)
                if stray or closing >= text.size:
                    return RowScan(rows, 0, 0, 0, ScanFault.OPEN_QUOTE, np.int64(lines[rows]), 0)
                at, known = _find(text, closing, syntax.separator, known)
                start, end, line = first + _ONE, closing, line + breaks
                if doubled or at > closing + _ONE:
                    end = _unquote(text, start, closing, at, copy)
            else:
                at, known = _find(text, at, syntax.separator, known)
                end = at
            if cells < slots.size:
                slot = slots[np.uint64(cells)]
                starts[slot, row], ends[slot, row] = start, end
            cells += 1
            if text[at] != syntax.separator:
                break
            at += _ONE
        if header_end:
            at, headers = header_end, headers + 1
        elif _is_blank(text, row_start, at, syntax):
            blank_rows += cells > 1 or slots.size == 1
        elif cells != slots.size:
            return RowScan(rows, 0, 0, 0, ScanFault.RAGGED, np.int64(lines[rows]), cells)
        else:
            rows, last_start = rows + 1, row_start
        at, line = at + _ONE, line + 1
        if at < text.size and text[at] == _LF and text[at - _ONE] == _CR:
            at += _ONE
    return RowScan(rows, blank_rows, headers, np.int64(last_start), ScanFault.NONE, 0, 0)

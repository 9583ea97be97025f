"""The compiled parser of `label [qid:n] index:value ... [# comment]` lines."""

import ctypes
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from snugfit.memory.arrays import Array
from snugfit.runtime.interpreter import in_python
from snugfit.runtime.kernels import eight_bytes, exact_kernel, inlined, large

_ONE, _EIGHT = np.uint64(1), np.uint64(8)
_EACH_BYTE = 0x0101_0101_0101_0101
_TAB, _LF, _CR, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _COLON = b"\t\n\r #+-.0:"
_E, _Q, _I, _D = b"eqid"
_LOWER_CASE_BIT = 0x20
# Up to 15 digits and these powers are exact in float64, so one operation rounds correctly.
_EXACT_DIGITS = 15
_EXACT_POWERS = np.array([float(10**k) for k in range(23)])
_strtod = types.ExternalFunction("strtod", types.float64(types.uintp, types.uintp))


def _strtod_in_python(start: Any, end_address: Any) -> float:
    size = 0
    while ctypes.string_at(int(start) + size, 1) in b"0123456789+-.eE":
        size += 1
    ctypes.c_size_t.from_address(end_address).value = int(start) + size
    return float(ctypes.string_at(int(start), size))


in_python(_strtod, _strtod_in_python)


class ParseFault(IntEnum):
    """Why `parse` stopped early, if it did."""

    NONE = 0
    LABEL = 1
    PAIR = 2
    VALUE = 3
    INDEX_TOO_LARGE = 4
    REPEATED_INDEX = 5


class ParseBuffers(NamedTuple):
    """The output arrays of `parse`, sized for the worst case. Only what is used is resident."""

    labels: Array  # NaN for a row without one
    lines: Array  # of each row, from 0
    offsets: Array
    indices: Array
    values: Array
    number_end: Array  # where strtod says that it stopped

    @classmethod
    def for_text(cls, size: int) -> "ParseBuffers":
        rows, entries = size // 2 + 1, size // 4 + 1
        return cls(
            np.empty(rows),
            np.empty(rows, np.uint32),
            np.zeros(rows + 1, np.uint32),
            np.empty(entries, np.uint32),
            np.empty(entries),
            np.zeros(1, np.uintp),
        )


@inlined
def _is_digit(byte: Any) -> Any:
    return _ZERO <= byte <= _ZERO + 9


@inlined
def _ends_line(byte: Any) -> Any:
    return byte == _LF or byte == _CR


@inlined
def _ends_word(byte: Any) -> Any:
    return byte == _SPACE or _ends_line(byte) or byte == _TAB or byte == _HASH


@inlined
def _skip_blanks(text: Array, at: Any) -> Any:
    while text[at] == _SPACE or text[at] == _TAB:
        at += _ONE
    return at


@inlined
def _digits(text: Array, at: Any, number: Any) -> tuple[Any, Any]:
    """Append the digits at `at` to `number`, which stops growing long before it can overflow."""
    while _is_digit(text[at]):
        if number < 10**17:
            number = 10 * number + (np.int64(text[at]) - _ZERO)
        at += _ONE
    return number, at


@inlined
def _index(text: Array, at: Any) -> tuple[Any, Any]:
    """As `_digits`. Up to seven are read at once, since a loop would mispredict their count."""
    if at + _EIGHT > np.uint64(text.size):
        return _digits(text, at, 0)
    word = eight_bytes(text, at) ^ np.uint64(_ZERO * _EACH_BYTE)
    above_nine = (word | (word + np.uint64(118 * _EACH_BYTE))) & np.uint64(128 * _EACH_BYTE)
    count = trailing_zeros(above_nine) // _EIGHT
    if count == 0 or count == _EIGHT:
        return _digits(text, at, 0)
    word <<= _EIGHT * (_EIGHT - count)
    # Neighbours join into numbers of two digits, then of four, then of eight.
    word = (word * np.uint64(10) + (word >> _EIGHT)) & np.uint64(0x00FF_00FF_00FF_00FF)
    word = (word * np.uint64(100) + (word >> np.uint64(16))) & np.uint64(0x0000_FFFF_0000_FFFF)
    word = (word * np.uint64(10_000) + (word >> np.uint64(32))) & np.uint64(0xFFFF_FFFF)
    return np.int64(word), at + count


@inlined
def _number(text: Array, start: Any, number_end: Array) -> tuple[float, Any]:
    """The decimal number that fills the word at `start`, or NaN, and where it ends."""
    if _is_digit(text[start]) and text[start + _ONE] == _SPACE:
        return np.float64(np.int64(text[start]) - _ZERO), start + _ONE
    first = start + np.uint64(text[start] == _MINUS or text[start] == _PLUS)
    mantissa, at = _digits(text, first, 0)
    digits, exponent = np.int64(at - first), np.int64(0)
    if text[at] == _POINT:
        first = at + _ONE
        mantissa, at = _digits(text, first, mantissa)
        exponent = -np.int64(at - first)
        digits -= exponent
    if text[at] | _LOWER_CASE_BIT == _E:
        negative = text[at + _ONE] == _MINUS
        first = at + _ONE + np.uint64(negative or text[at + _ONE] == _PLUS)
        power, at = _digits(text, first, 0)
        if at == first:
            return np.nan, at
        exponent += -power if negative else power
    if digits == 0 or not _ends_word(text[at]):
        return np.nan, at
    if mantissa >= 10**_EXACT_DIGITS or abs(exponent) >= _EXACT_POWERS.size:
        value = _strtod(text.ctypes.data + start, number_end.ctypes.data)
        # strtod follows the locale, where it might stop at the point.
        return (value if number_end[0] == text.ctypes.data + at else np.nan), at
    value = np.float64(mantissa)
    if exponent:
        scale = _EXACT_POWERS[abs(exponent)]
        value = value * scale if exponent > 0 else value / scale
    return (-value if text[start] == _MINUS else value), at


@inlined
def _sort_entries(indices: Array, values: Array, start: int, end: int) -> Any:
    """Shell sort by index. Returns an index that is repeated, or -1."""
    gap = end - start
    while gap > 1:
        gap = max(1, gap * 4 // 9)
        for k in range(start + gap, end):
            index, value, to = indices[k], values[k], k
            while to - gap >= start and indices[to - gap] > index:
                indices[to], values[to] = indices[to - gap], values[to - gap]
                to -= gap
            indices[to], values[to] = index, value
    for k in range(start + 1, end):
        if indices[k] == indices[k - 1]:
            return np.int64(indices[k])
    return -1


@inlined
def _is_qid(text: Array, at: Any) -> Any:
    return (
        text[at] | _LOWER_CASE_BIT == _Q
        and text[at + _ONE] | _LOWER_CASE_BIT == _I
        and text[at + np.uint64(2)] | _LOWER_CASE_BIT == _D
        and text[at + np.uint64(3)] == _COLON
        and _is_digit(text[at + np.uint64(4)])
    )


@large
@exact_kernel
def parse(text: Array, max_index: int, out: ParseBuffers) -> tuple[int, int, ParseFault, Any]:
    """Parse `text`, which ends with a line break, up to its first fault.

    Returns the rows, the whole lines, the fault, and the position of the word at fault (or the
    index that is repeated).
    """
    indices, values, number_end = out.indices, out.values, out.number_end
    at = np.uint64(0)
    rows = lines = entries = 0
    while at < text.size:
        at = _skip_blanks(text, at)
        if not _ends_word(text[at]):
            word, label = at, np.nan
            if text[_digits(text, at, 0)[1]] != _COLON and not _is_qid(text, at):
                label, at = _number(text, at, number_end)
                if not np.isfinite(label):
                    return rows, lines, ParseFault.LABEL, np.int64(word)
                at = _skip_blanks(text, at)
            if _is_qid(text, at):
                word, at = at, _digits(text, at + np.uint64(4), 0)[1]
                if not _ends_word(text[at]):
                    return rows, lines, ParseFault.PAIR, np.int64(word)
                at = _skip_blanks(text, at)
            row_start, previous, ascending = entries, -1, True
            while not _ends_word(text[at]):
                word = at
                index, at = _index(text, at)
                if at == word or text[at] != _COLON:
                    return rows, lines, ParseFault.PAIR, np.int64(word)
                if index > max_index:
                    return rows, lines, ParseFault.INDEX_TOO_LARGE, np.int64(word)
                value, at = _number(text, at + _ONE, number_end)
                if not np.isfinite(value):
                    return rows, lines, ParseFault.VALUE, np.int64(word)
                indices[np.uint64(entries)], values[np.uint64(entries)] = index, value
                entries += 1
                ascending &= index > previous
                previous = index
                at = _skip_blanks(text, at)
            if not ascending:
                repeated = _sort_entries(indices, values, row_start, entries)
                if repeated >= 0:
                    return rows, lines, ParseFault.REPEATED_INDEX, repeated
            out.labels[rows], out.lines[rows], out.offsets[rows + 1] = label, lines, entries
            rows += 1
        while not _ends_line(text[at]):
            at += _ONE
        at += _ONE
        if text[at - _ONE] == _CR and at < text.size and text[at] == _LF:
            at += _ONE
        lines += 1
    return rows, lines, ParseFault.NONE, 0

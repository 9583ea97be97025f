"""Vectorised parsing of numbers, with their thousands separators, decimal marks and units."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from snugfit.data.tables.cell_format import CellError, CellFormat
from snugfit.data.tables.cells import Texts, as_strings, as_texts, bytes_in
from snugfit.data.tables.number_formats import known_decimal_mark, normalised_number
from snugfit.data.tables.patterns import digit_patterns
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact, exact_kernel, inlined

_ONE = np.uint64(1)
_SPACE, _PLUS, _MINUS, _ZERO = b" +-0"
_EXACT_DIGITS = 15  # these and their power of ten are exact, so one division rounds correctly
_POWERS = 10.0 ** np.arange(_EXACT_DIGITS + 1)


def parse_numbers(strings: Any, cell_format: CellFormat) -> tuple[Array, Array]:
    """The value and the unit of each of some trimmed strings."""
    patterns, codes, digits = digit_patterns(strings)
    templates, units = [], []
    for code, pattern in enumerate(patterns):
        try:
            number, unit = normalised_number(pattern, cell_format)
        except CellError as error:
            error.cell = int((codes == code).argmax())
            raise _in_its_own_digits(error, strings[error.cell].as_py(), cell_format) from None
        # Each digit gets a place. Those of a unit come last, and are cut off.
        templates.append(re.sub("[0-9]", "#", number) + "#" * len(re.findall("[0-9]", unit)))
        units.append(unit)
    blanks = as_texts(pa.array(templates, pa.string()).take(codes))
    data = bytes_in(blanks).copy()
    data[data == ord("#")] = digits
    surplus = np.array([len(re.findall("[0-9]", unit)) for unit in units], np.uint32)
    filled = as_strings(Texts(data, blanks.starts, blanks.ends - surplus[codes]))
    return filled.cast(pa.float64()).to_numpy(), np.array(units, str)[codes]


def _in_its_own_digits(error: CellError, text: str, cell_format: CellFormat) -> CellError:
    try:
        normalised_number(text, cell_format)
    except CellError as own:
        own.cell = error.cell
        return own
    return error


def short_numbers(texts: Texts, cell_format: CellFormat) -> Array:
    """Read the cells such as -12.5. An empty one gives NaN, and any other infinity."""
    out = np.empty(len(texts))
    _short_numbers(*texts.arrays, ord(known_decimal_mark(cell_format) or "0"), out)
    return out


@exact
def _quotient(digits: Any, power: float) -> float:
    return digits / power


@inlined
def _short_number(data: Array, at: Any, end: Any, mark: int) -> float:
    is_negative, first = data[at] == _MINUS, at
    at += np.uint64(is_negative or data[at] == _PLUS)
    value, count, point = np.int64(0), 0, -1
    while at < end:
        if _ZERO <= data[at] <= _ZERO + 9:
            value, count = 10 * value + (np.int64(data[at]) - _ZERO), count + 1
        elif data[at] == mark and point < 0:
            point = count
        else:
            return np.inf
        at += _ONE
    may_be_a_code = point < 0 and count > 1 and (data[first] == _ZERO or data[first] == _PLUS)
    if may_be_a_code or not 0 < count <= _EXACT_DIGITS:
        return np.inf
    number = _quotient(value, _POWERS[0 if point < 0 else count - point])
    return -number if is_negative else number


@exact_kernel
def _short_numbers(data: Array, starts: Array, ends: Array, mark: int, out: Array) -> None:
    for cell in range(out.size):
        at, end = np.uint64(starts[cell]), np.uint64(ends[cell])
        while at < end and data[at] == _SPACE:
            at += _ONE
        if end - at > _EXACT_DIGITS + 2:
            out[cell] = np.inf
        else:
            out[cell] = _short_number(data, at, end, mark) if at < end else np.nan

"""Cells of any type as numbers, dates and hours. One that does not fit raises `CellError`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.encoding import texts
from snugfit.data.encoding.schema import CellRules
from snugfit.data.tables.cell_format import AmbiguousCellError, CellError, CellFormat
from snugfit.data.tables.cells import Cells, as_texts, bytes_in, is_date_type, is_number_type
from snugfit.data.tables.dates import HOURS, hours_of_day, parse_dates
from snugfit.data.tables.number_formats import (
    CODE,
    LARGEST_NUMBER,
    NO_PERCENT_SIGN,
    NOT_A_NUMBER,
    known_decimal_mark,
    numeric_markers,
)
from snugfit.data.tables.numbers import parse_numbers, short_numbers
from snugfit.memory.arrays import Array

_UTC_OFFSET = r"(:[0-9.]+)(Z|[-+][0-9:]+)$"


class CodeError(CellError):
    """A column that was guessed to be numeric has turned out to hold a code such as 00123."""


@contextmanager
def _among(places: Array) -> Iterator[None]:
    """Renumber the cell of a `CellError` that is raised while reading those at these places."""
    try:
        yield
    except CellError as error:
        error.cell = int(places[error.cell])
        raise


def _refuse_any(faults: Array, error: CellError) -> None:
    if faults.any():
        error.cell = int(faults.argmax())
        raise error


def numbers(
    cells: Cells, cell_format: CellFormat, rules: CellRules, units: Array, guessed: Array
) -> Array:
    """The cells as numbers, or NaN. `units` and `guessed` (its kind) have a value a column."""
    rows = len(cells) // units.size
    is_bare = np.ones(len(cells), bool)
    if is_number_type(cells.type) or pa.types.is_boolean(cells.type):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        suspects = np.flatnonzero(not pa.types.is_floating(cells.type) and values >= 1e15)
    else:
        cells = as_texts(cells)
        values = short_numbers(cells, cell_format)
        suspects = np.flatnonzero(values == np.inf)
        if suspects.size:
            places, strings = texts.present(cells.take(suspects), rules)
            values[suspects], places = np.nan, suspects[places]
            with _among(places):
                values[places], is_bare[places] = _written(
                    strings, cell_format, units[places // rows]
                )
    for marker in numeric_markers(rules.missing, cell_format):
        values = np.where(values == marker, np.nan, values)
    if (in_percent := units == "%").any():
        is_bare &= in_percent.repeat(rows) & (np.abs(values) > 0)
        _refuse_any(is_bare, AmbiguousCellError(NO_PERCENT_SIGN))
    _refuse_any(np.abs(values) > LARGEST_NUMBER, CellError("which is too large"))
    whole = values[suspects]
    suspects = suspects[(whole >= 1) & (whole == np.floor(whole)) & guessed[suspects // rows]]
    if suspects.size:
        strings = texts.trimmed(cells.take(suspects))
        is_code = pc.match_substring_regex(strings, f"^({CODE.pattern})$").to_numpy(False)
        with _among(suspects):
            _refuse_any(is_code, CodeError("which looks like a code, among numbers"))
    return values


def _written(strings: Any, cell_format: CellFormat, units: Array) -> tuple[Array, Any]:
    """Parse strings as numbers. Also returns whether each is without a unit."""
    if (
        known_decimal_mark(cell_format) == "."
        or not (bytes_in(as_texts(strings)) == ord(".")).any()
    ):
        with suppress(pa.ArrowInvalid):
            return strings.cast(pa.float64()).to_numpy(), True
    try:
        values, found = parse_numbers(strings, cell_format)
    except CellError as error:
        _written(strings[: error.cell], cell_format, units[: error.cell])  # an earlier fault first
        raise
    _refuse_any((found != "") & (found != units), CellError(NOT_A_NUMBER))
    return values, found == ""


def dates(cells: Cells, cell_format: CellFormat, rules: CellRules, zones: Array) -> Array:
    """The cells as dates to the hour, or NaT. `zones` has each column's time zone, if any."""
    times = np.full(len(cells), "NaT", HOURS)
    if not is_date_type(cells.type):
        places, strings = texts.present(cells, rules)
        with _among(places):
            times[places] = _written_dates(strings, cell_format)
    elif own_zone := getattr(cells.type, "tz", None):
        for zone in set(zones.tolist()):
            which = (zones == zone).repeat(len(cells) // zones.size)
            moved = cells.filter(which).cast(pa.timestamp(cells.type.unit, zone or own_zone))
            times[which] = pc.local_timestamp(moved).to_numpy(zero_copy_only=False)
    else:
        times[:] = cells.to_numpy(zero_copy_only=False)
    return times


def _written_dates(strings: Any, cell_format: CellFormat) -> Array:
    """Parse strings as dates. Arrow is faster with ISO 8601, but slow to fail on anything else."""
    is_iso = pc.all(pc.match_like(strings, "____-__-__%"), min_count=0).as_py()
    for offset in (None, _UTC_OFFSET) if is_iso else ():
        local = pc.replace_substring_regex(strings, offset, r"\1") if offset else strings
        with suppress(pa.ArrowInvalid):
            return local.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)
    return parse_dates(strings, cell_format)


def hours(cells: Cells, rules: CellRules) -> Array:
    """The cells as hours of the day, or -1 for a missing value."""
    places, strings = texts.present(cells, rules)
    found = np.full(len(cells), -1)
    if places.size:
        found[places] = hours_of_day(strings)
        with _among(places):
            _refuse_any(found[places] < 0, CellError("which is not a time of day"))
    return found

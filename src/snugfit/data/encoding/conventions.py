"""How a model's data wrote its codes and its times, which new data must keep to."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from snugfit.data.encoding.schema import Field
from snugfit.data.names import quoted
from snugfit.data.tables.date_formats import utc_offset
from snugfit.data.tables.number_formats import CODE


def codes_of(encoder: Any) -> list[str]:
    """The encoder's levels that are digits but no quantity, such as 00123."""
    return sorted(filter(CODE.fullmatch, encoder.levels))


def lost_code(codes: list[str], kind: str) -> str | None:
    """The first code that would be altered as a number of this type, by Arrow's name for it."""
    if kind not in ("halffloat", "float", "double"):
        return next((code for code in codes if code[0] == "0"), None)
    lost = (x for x in codes if x[0] in "0+" or kind != "double" or float(x) >= 2**53)
    return next(lost, None)


def zone_of(name: str) -> tzinfo:
    """The time zone that Arrow names so: Europe/Paris, or +01:00."""
    if name == "UTC" or re.match("[-+]", name):
        return timezone(timedelta(minutes=utc_offset(f":00{name}") or 0))
    return ZoneInfo(name)


def time_zone_warning(field: Field, text: str) -> str | None:
    """A warning, if the time has a UTC offset that the training data's clock cannot have."""
    if not (field.unit or field.utc_offsets) or (offset := utc_offset(text)) is None:
        return None
    if field.unit:
        seasons = (zone_of(field.unit).utcoffset(datetime(2025, month, 1)) for month in (1, 7))
        is_known = timedelta(minutes=offset) in seasons
    else:  # the first rows of the training data may all have been of one season
        leeway = 60 * (len(field.utc_offsets) == 1 and field.utc_offsets != (0,) and offset != 0)
        is_known = any(abs(offset - each) <= leeway for each in field.utc_offsets)
    if is_known:
        return None
    return (
        f"Column {quoted(field.name)} has times at {timezone(timedelta(minutes=offset))}, which "
        "training had not. Hours count as they are written, so convert them to the training "
        "data's zone."
    )

"""Numbers as people write them, one cell at a time."""

import math
import re
import unicodedata
from typing import NamedTuple

from snugfit.data.tables.spelling import AmbiguousCellError, CellError, Spelling

_QUANTITY = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?\s*(?P<prefix>[$€£¥₹])?\s*(?P<sign2>-)?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?\.?)(?P<power>[eE][-+]?[0-9]+)?"
    r"\s*(?P<suffix>%|[$€£¥₹]|°?[^\W\d_][^\W\d]{0,7}(?:/\w{1,3})?)?(?P<trailing>-)?(?(open)\))"
)
_GROUPED = r"[1-9][0-9]{{0,2}}(?:(?:,[0-9]{{2}})*[{}' ][0-9]{{3}})+"  # 1,234,567 or 12,34,567
_BY_MARK = {
    mark: re.compile(rf"(?:{_GROUPED.format(group)}|[0-9]*)(?:[{mark}][0-9]*)?")
    for mark, group in ((".", ","), (",", "."))
}


BARE_AMONG_PERCENTAGES = "which has no % sign, in a column of percentages. Write it with one"


class Quantity(NamedTuple):
    by_mark: dict[str, float]  # its value for each decimal mark under which it is well formed
    unit: str


def quantity(text: str) -> Quantity | None:
    plain = (
        unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\u2019", "'")
    )
    if not (match := _QUANTITY.fullmatch(plain.strip())):
        return None
    negative = match["open"] or match["sign"] == "-" or match["sign2"] or match["trailing"]
    unit = (match["prefix"] or "") + (match["suffix"] or "")
    scale = -1 if negative else 1
    by_mark = {
        mark: scale
        * float(
            re.sub(f"[^0-9{mark}]", "", match["digits"]).replace(",", ".") + (match["power"] or "")
        )
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(match["digits"]) and match["digits"].count(mark) <= 1
    }
    return Quantity(by_mark, unit) if by_mark else None


def parse_number(text: str, spelling: Spelling, unit: str = "") -> float:
    found = quantity(text)
    if not found or found.unit not in ("", unit):
        raise CellError("which is not a finite number")
    values = found.by_mark
    if unit == "%" and not found.unit and any(values.values()):
        raise AmbiguousCellError(BARE_AMONG_PERCENTAGES)
    mark = spelling.decimal or (
        "." if "." in text and not spelling.doubt_points and "." in values else None
    )
    if mark is None and len(set(values.values())) > 1:
        raise AmbiguousCellError(
            f"which could be {values['.']:g} or {values[',']:g}. "
            'Pass --decimal "." or --decimal ","'
        )
    if mark is not None and mark not in values:
        raise CellError(f'which is not a number if the decimal mark (--decimal) is "{mark}"')
    value = values[mark] if mark else next(iter(values.values()))
    if not math.isfinite(value):
        raise CellError("which is not a finite number")
    return value

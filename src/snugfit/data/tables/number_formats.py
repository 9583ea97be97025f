"""The formats of numbers that are recognised, such as $1,234.50, matched one string at a time."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from snugfit.data.tables.cell_format import AmbiguousCellError, CellError, CellFormat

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
NOT_A_NUMBER = "which is not a finite number"
CODE = re.compile(r"0[0-9]+|[0-9]{16,}|\+[0-9]{10,}")  # digits that stand for no quantity
LARGEST_NUMBER = 1e150  # its square must stay finite
NO_PERCENT_SIGN = "which has no % sign, in a column of percentages. Write it with one"


class Quantity(NamedTuple):
    """A number's possible readings, by decimal mark, and its unit."""

    by_mark: dict[str, str]  # for each decimal mark under which it is well formed, as Python has it
    unit: str


def quantity(text: str) -> Quantity | None:
    plain = (
        unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\u2019", "'")
    )
    if not (match := _QUANTITY.fullmatch(plain.strip())):
        return None
    sign = "-" * bool(match["open"] or match["sign"] == "-" or match["sign2"] or match["trailing"])
    unit = (match["prefix"] or "") + (match["suffix"] or "")
    by_mark = {
        mark: sign
        + re.sub(f"[^0-9{mark}]", "", match["digits"]).replace(",", ".")
        + (match["power"] or "")
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(match["digits"]) and match["digits"].count(mark) <= 1
    }
    return Quantity(by_mark, unit) if by_mark else None


def normalised_number(text: str, cell_format: CellFormat) -> tuple[str, str]:
    """The number as Python writes it, and its unit."""
    if not (found := quantity(text)):
        raise CellError(NOT_A_NUMBER)
    readings = found.by_mark
    mark = cell_format.decimal or (
        "." if "." in text and not cell_format.ambiguous_points and "." in readings else None
    )
    if mark is None and len(set(readings.values())) > 1:
        raise AmbiguousCellError(
            f"which could be {float(readings['.']):g} or {float(readings[',']):g}. "
            'Pass --decimal "." or --decimal ","'
        )
    if mark is not None and mark not in readings:
        raise CellError(f'which is not a number if the decimal mark (--decimal) is "{mark}"')
    return readings[mark] if mark else next(iter(readings.values())), found.unit


def known_decimal_mark(cell_format: CellFormat) -> str:
    """The decimal mark that is beyond doubt, if any."""
    return cell_format.decimal or ("" if cell_format.ambiguous_points else ".")


def numeric_markers(missing: list[str], cell_format: CellFormat) -> Iterator[float]:
    """The numbers among the words for a missing value."""
    for marker in missing:
        if found := quantity(marker):
            readings = found.by_mark
            yield float(readings.get(cell_format.decimal or ".") or min(readings.values()))
        elif re.fullmatch("-?inf(inity)?", marker):
            yield float(marker)

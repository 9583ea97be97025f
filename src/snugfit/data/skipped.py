"""Why a table's rows may be left out. Stores and reports count them by these reasons."""

from collections.abc import Mapping

TITLE = "above the table"
BLANK = "without any value"
HEADER = "repeating the header"
UNLABELLED = "without a label"


def described(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} row{'s' * (n != 1)} {reason}" for reason, n in sorted(counts.items()))

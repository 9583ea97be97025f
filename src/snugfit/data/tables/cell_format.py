"""How a file writes its numbers and dates, and what a cell that defies that raises."""

from typing import NamedTuple, SupportsInt


class CellFormat(NamedTuple):
    """How one file writes numbers and dates. None is unknown."""

    decimal: str | None = None
    day_first: bool | None = None
    ambiguous_points: bool = False  # whether 1.234 might be a thousand, failing other evidence


class CellError(ValueError):
    """A cell cannot be read. The message finishes "... holds X, "."""

    def __init__(self, complaint: str, cell: SupportsInt = 0) -> None:
        super().__init__(complaint)
        self.cell = int(cell)  # its place among those that were being read


class AmbiguousCellError(CellError):
    """The message names the option that settles it."""

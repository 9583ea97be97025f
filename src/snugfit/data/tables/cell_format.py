"""A file's format for numbers and dates, and the errors for a cell that does not follow it."""

from typing import NamedTuple, SupportsInt


class CellFormat(NamedTuple):
    """How one file writes numbers and dates, as a locale would say. None is unknown."""

    decimal: str | None = None
    day_first: bool | None = None
    ambiguous_points: bool = False  # whether 1.234 might be a thousand, failing other evidence


class CellError(ValueError):
    """A cell cannot be read. The message finishes "... holds X, "."""

    def __init__(self, complaint: str, cell: SupportsInt = 0) -> None:
        super().__init__(complaint)
        self.cell = int(cell)  # its place among those that were being read


class AmbiguousCellError(CellError):
    """A cell can be read in two ways. The message names the option that settles it."""

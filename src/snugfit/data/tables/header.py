"""Which of a text table's first rows is its header, if any, and where its data starts."""

import itertools
import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from snugfit.data.encoding.schema import SavedDialect
from snugfit.data.names import folded
from snugfit.data.tables.number_formats import quantity
from snugfit.errors import InputError

MAX_TITLE_ROWS = 100
_CELLS_SEARCHED = 20_000  # for names. That is fewer rows of a wide table
_YEAR = re.compile(r"\s*(1[89]|2[01])[0-9]{2}\s*")

Row = list[str]


class HeaderHints(NamedTuple):
    """What the caller knows of a text table, which helps to find its header and its separator."""

    names: list[str]  # some of its columns
    target_position: int | None = None  # if the target was given so, there may be no header
    headerless_width: int | None = None  # of the model's training data, if that had no header
    labelled: bool = True  # a row that is not data would then spoil the result
    dialect: SavedDialect = SavedDialect()  # of the model's training data


def names_found(rows: list[Row], wanted: set[str]) -> Iterator[int]:
    """How many of the `wanted` folded names each of the first rows has."""
    searched = 0
    for place, cells in enumerate(rows[:MAX_TITLE_ROWS] if wanted else ()):
        if searched > _CELLS_SEARCHED and place > 2:
            return
        searched += len(cells)
        yield len(wanted.intersection(map(folded, set(cells))))


def header_place(rows: list[Row], wanted: set[str]) -> int:
    """The first row that is too full for a title, by preference one with a wanted name."""
    filled = [sum(map(bool, map(str.strip, cells))) for cells in rows[:MAX_TITLE_ROWS]]
    usual = max(statistics.median_high(filled), min(2, max(filled)))
    full = [place for place, count in enumerate(filled) if 2 * count > usual]
    named = (k for k, count in enumerate(names_found(rows, wanted)) if count and k in full)
    return next(named, full[0])


def is_header(cells: Row, data: list[Row], hints: HeaderHints) -> bool:
    if [cell.strip() for cell in cells] == list(map(str, range(len(cells)))) and cells[2:]:
        return True  # as pandas writes columns that have no names
    if hints.headerless_width:
        return False
    if _counts_years(cells) and not any(map(_counts_years, data)):
        return True
    position = hints.target_position
    if position is not None and position < len(cells):
        others = (folded(row[position]) for row in data if position < len(row))
        return not quantity(cells[position]) and folded(cells[position]) not in others
    names = {*map(folded, hints.names), *([] if position is None else [str(position)])}
    if names.intersection(map(folded, cells)):
        return True
    return 2 * sum(bool(quantity(cell)) for cell in cells) < sum(map(bool, cells))


def _counts_years(cells: Row) -> bool:
    """Whether its only numbers are years in even steps, as in name,1990,1995,2000."""
    years = [int(cell) for cell in cells if _YEAR.fullmatch(cell)]
    steps = {later - year for year, later in itertools.pairwise(years)}
    if len(steps) != 1 or not 0 < abs(step := steps.pop()) <= (10 if years[2:] else 1):
        return False
    return bool(years[2:] or step == 1) and sum(map(bool, map(quantity, cells))) == len(years)


def first_of_data(rows: list[Row], place: int) -> int:
    """The first row of data in a file without a header, whose first full row is at `place`.

    A sparse row above that is a title if it has another number of cells, or words where the full
    row has a number.
    """
    full = rows[place]

    def is_title(cells: Row) -> bool:
        return len(cells) != len(full) or any(
            re.search(r"[^\W\d]{4}", cell) and not quantity(cell) and quantity(below)
            for cell, below in zip(cells, full, strict=True)
        )

    return next(k for k, cells in enumerate(rows) if k == place or not is_title(cells))


def names_for(header: Row, data: list[Row], width: int, is_sure: bool, name: str) -> list[str]:
    """A name for each of `width` columns, if the header can be made to fit.

    `is_sure` that a header which is one name short stands above row names, as its quotes show.
    """
    names = [cell.strip() for cell in header]
    shorter, longer = sorted((len(names), width))
    if not any(cell.strip() for cells in (names, *data) for cell in cells[shorter:longer]):
        return (names + [""] * width)[:width]  # a separator ends the header's line, or the others
    if all(len(cells) == len(names) + 1 for cells in data):
        if not is_sure or len({cells[0] for cells in data}) < len(data):
            raise InputError(
                f"{name} has a header of {len(names)} names above rows of {width} cells. If the "
                "first cells are row names, pass --header. If not, add the "
                "name that is missing."
            )
        return ["", *names]  # as R's write.table leaves it
    return names

"""A batch: some consecutive rows of a table, before their cells are parsed."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from snugfit.data.tables.cell_format import CellFormat
from snugfit.data.tables.cells import Cells, Group, as_strings
from snugfit.memory.arrays import Array


@dataclass
class RowLocations:
    """The line or row number that each of a batch's rows has in its source, for messages."""

    prefix: str  # such as "sales.csv, line"
    numbers: Array

    def __call__(self, row: int) -> str:
        return f"{self.prefix} {self.numbers[row]}"


@dataclass
class Batch:
    """Some consecutive rows of a table. All the columns of one type share an array, or group."""

    groups: list[Cells]
    slots: Array  # for each column, its group and its place in that
    place: RowLocations
    is_typed: bool  # whether its source tells a null from a text
    skipped: Counter[str] = field(default_factory=Counter)  # rows that were left out, by reason
    cell_format: CellFormat = CellFormat()  # noqa: RUF009  # immutable

    @staticmethod
    def of(groups: list[Group], place: RowLocations, *, is_typed: bool) -> "Batch":
        slots = np.empty((sum(len(columns) for columns, _ in groups), 2), np.int32)
        for number, (columns, _) in enumerate(groups):
            slots[columns, 0], slots[columns, 1] = number, np.arange(len(columns))
        return Batch([cells for _, cells in groups], slots, place, is_typed)

    @property
    def size(self) -> int:
        return self.place.numbers.size

    def select(self, columns: Array) -> Iterator[tuple[Array, Cells]]:
        """For each type among `columns`: which of them have it, and their cells."""
        groups, places = self.slots[columns].T
        for number, cells in enumerate(self.groups):
            if not (which := np.flatnonzero(groups == number)).size:
                continue
            chosen = places[which]
            if (np.diff(chosen) == 1).all():
                yield which, cells.slice(int(chosen[0]) * self.size, chosen.size * self.size)
            else:
                yield which, cells.take(self._cells_at(chosen, np.arange(self.size)))

    def column(self, column: int) -> Cells:
        group, place = self.slots[column].tolist()
        return self.groups[group].slice(place * self.size, self.size)

    def text_at(self, column: int, row: int) -> str:
        return (as_strings(self.column(column).slice(row, 1))[0].as_py() or "").strip()

    def only(self, keep: Array) -> "Batch":
        rows = np.flatnonzero(keep)
        groups = [
            cells.take(self._cells_at(np.arange(len(cells) // self.size), rows))
            for cells in self.groups
        ]
        place = RowLocations(self.place.prefix, self.place.numbers[rows])
        return dataclasses.replace(self, groups=groups, place=place)

    def _cells_at(self, places: Array, rows: Array) -> Array:
        return (places[:, np.newaxis] * self.size + rows).ravel()

"""Rows of numbers in bounded memory: as more come, neighbours are merged."""

from collections.abc import Callable

Row = tuple[float, ...]

_MOST_ROWS = 256


class Series:
    def __init__(self, merge: Callable[[Row, Row], Row]) -> None:
        self._merge = merge
        self.rows: list[Row] = []
        self._each, self._in_last = 1, 1  # how many added rows a kept one stands for

    def add(self, row: Row) -> None:
        if self._in_last < self._each:
            self.rows[-1] = self._merge(self.rows[-1], row)
            self._in_last += 1
            return
        if len(self.rows) == _MOST_ROWS:
            self.rows = list(map(self._merge, self.rows[::2], self.rows[1::2]))
            self._each *= 2
        self.rows.append(row)
        self._in_last = 1


def sums(left: Row, right: Row) -> Row:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def lowest(left: Row, right: Row) -> Row:
    """Rows start with their place, which is not compared."""
    return left if left[1] <= right[1] else right


def highest(left: Row, right: Row) -> Row:
    return left if sum(left[1:]) >= sum(right[1:]) else right

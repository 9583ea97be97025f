"""Sums over the labels of a share of the rows, for each fold."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, LabelWindow, WindowShape, in_order
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

Counts = Callable[[Array], Array]  # from rows' split keys to how often each row is taken

LABELS_AT_ONCE = 2**15
_CELL_BYTES = 16  # a row's float64 for one fold or one score, and its copy


class LabelMoments(NamedTuple):
    """For each fold, the weighted sum and sum of squares of the targets, about an `origin`."""

    totals: Array  # of the weights
    origin: Array  # which keeps the digits of targets that are large and close together
    sums: Array
    squares: Array

    def plus(self, other: "LabelMoments") -> "LabelMoments":
        shift, totals = other.origin - self.origin, other.totals[:, np.newaxis]
        squares = self.squares + other.squares + shift * (2 * other.sums + totals * shift)
        sums = self.sums + other.sums + totals * shift
        return LabelMoments(self.totals + other.totals, self.origin, sums, squares)


class LabelSums(NamedTuple):
    """Passes over the labels alone, which give each fold's class totals or target moments."""

    encode: LabelEncoder
    columns: Array | None  # a regression's targets, if there are several
    scores: int
    folds: list[Counts | None]

    def by_class(self, classes: int, source: Source, job: Job) -> Array:
        totals = np.zeros((len(self.folds), classes))
        for _, places, weights in self._weighted(source, job):
            totals += [np.bincount(places.astype(np.intp), each, classes) for each in weights]
        return totals

    @np.errstate(over="ignore", invalid="ignore")
    def moments(self, least: float, source: Source, job: Job) -> LabelMoments:
        found = None
        for numbers, labels, weights in self._weighted(source, job):
            targets = of_rows(self.columns, labels, numbers).reshape(labels.size, -1)
            require_range(source, numbers, targets, least)
            origin = found.origin if found else targets[0].copy()
            sums = (np.einsum("fi,ik", weights, (targets - origin) ** power) for power in (1, 2))
            own = LabelMoments(weights.sum(axis=1), origin, *sums)
            found = found.plus(own) if found else own
        assert found is not None
        return found

    def _weighted(self, source: Source, job: Job) -> Iterator[tuple[Array, Array, Array]]:
        """Row numbers, labels, and a row of weights for each fold."""
        row_bytes = _CELL_BYTES * (len(self.folds) + self.scores)
        for window in label_windows(source, self.encode, job, row_bytes):
            keys = window.split_keys()
            weights = [window.weights * (fold(keys) if fold else 1) for fold in self.folds]
            yield window.row_numbers(), window.targets, np.array(weights)


def label_windows(
    source: Source, encode: LabelEncoder | None, job: Job, row_bytes: int = 0
) -> Iterator[LabelWindow]:
    """Yield the labels of all the rows, in order. The caller needs `row_bytes` for each row."""
    blocks = max(1, LABELS_AT_ONCE // int(source.block_rows.max()))
    shape = WindowShape(blocks, blocks * int(source.block_rows.max()), 0, 0)
    size = (LabelWindow.MOST_ROW_BYTES + row_bytes) * shape.rows + source.read_bytes
    with job.budget.reserve(size, "the labels"):
        window = LabelWindow(source, shape, encode)
        for some in in_order(source.block_rows.size, blocks):
            window.fill(some)
            yield window


def of_rows(columns: Array | None, labels: Array, row_numbers: Array) -> Array:
    return labels if columns is None else columns[row_numbers].astype(float)


def require_range(source: Source, row_numbers: Array, targets: Array, least: float) -> None:
    """Refuse a target below `least`, which is minus infinity, 0, or the least number above 0."""
    if not (valid := np.isfinite(targets) & (targets >= least)).all():
        row, column = np.argwhere(~valid)[0].tolist()
        label = float(targets[row, column])
        place = source.labels.first_places.get(label) or f"{source.name}, row {row_numbers[row]}"
        wanted = "an amount above 0" if least else "a count or an amount of 0 or more"
        wanted = "a finite number, not NaN or infinity" if least < 0 else wanted
        raise InputError(f"{place}: the label {label:g} must be {wanted}. Fix it, or drop the row.")

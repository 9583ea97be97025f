"""A source's labels as a model needs them: classes or numbers, weighted, whole or by fold."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.labels import MAX_DISTINCT, Label, show_label
from snugfit.data.names import folded, listed
from snugfit.data.source import Source
from snugfit.data.windows import LabelWindow, WindowShape, in_order
from snugfit.errors import InputError
from snugfit.linear.model import encoded_labels
from snugfit.linear.settings import Settings
from snugfit.linear.solvers.task import OVERFLOW, View
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

Counts = Callable[[Array], Array]  # from row numbers to how often each row is taken

_LABELS_AT_ONCE = 2**15
_ROW_BYTES = 64
_FEW_CLASSES = 100


class Output(NamedTuple):
    """What one task fits: some of the model's scores."""

    view: View
    scores: list[int]


class Targets:
    def __init__(self, source: Source, settings: Settings, job: Job, columns: Array | None) -> None:
        """`columns` are a regression's targets, if there are several."""
        source.labels.require_all()
        self._source, self._settings, self._job, self._columns = source, settings, job, columns
        if settings.family.classifies:
            self.classes = _classes(source)
            self.scores = 1 if len(self.classes) == 2 else len(self.classes)
        else:
            require_numbers(source)
            self.classes, self.scores = [], 1 if columns is None else columns.shape[1]
        self.encode = partial(encoded_labels, classes=self.classes)

    def of_rows(self, labels: Array, row_numbers: Array) -> Array:
        return labels if self._columns is None else self._columns[row_numbers].astype(float)

    def digest(self) -> list[Label] | str:
        """Of what the source's own digest leaves out."""
        if self._columns is None:
            return self.classes
        digest = xxhash.xxh3_128()
        for start in range(0, len(self._columns), _LABELS_AT_ONCE):
            digest.update(self._columns[start : start + _LABELS_AT_ONCE].astype(float).tobytes())
        return digest.hexdigest()

    def outputs(self, folds: list[Counts | None]) -> list[list[Output]]:
        """For each fold, or None for all the rows."""
        if self.classes:
            whole, *totals = self._class_totals([None, *filter(None, folds)])
            factors, by_fold = self._class_factors(whole), iter(totals)
            return [
                self._by_class(next(by_fold) if fold else whole, factors, fold) for fold in folds
            ]
        return list(map(self._by_target, self._moments(folds), folds))

    def _weighted_labels(self, folds: list[Counts | None]) -> Iterator[tuple[Array, Array, Array]]:
        """Row numbers, labels, and a row of weights for each fold."""
        source, row_bytes = self._source, _ROW_BYTES + 16 * (len(folds) + self.scores)
        blocks = max(1, _LABELS_AT_ONCE // int(source.block_rows.max()))
        shape = WindowShape(blocks, blocks * int(source.block_rows.max()), 0, 0)
        with self._job.budget.reserve(row_bytes * shape.rows + source.read_bytes, "the labels"):
            window = LabelWindow(source, shape, self.encode)
            for hand in in_order(source.block_rows.size, blocks):
                window.fill(hand)
                numbers = window.row_numbers()
                weights = [window.weights * (fold(numbers) if fold else 1) for fold in folds]
                yield numbers, window.targets, np.array(weights)

    def _class_totals(self, folds: list[Counts | None]) -> Array:
        source, count = self._source, len(self.classes)
        if folds == [None] and not (source.weighted or source.share):
            return np.array([[source.labels.counts[label] for label in self.classes]], float)
        totals = np.zeros((len(folds), count))
        for _, places, weights in self._weighted_labels(folds):
            totals += [np.bincount(places.astype(np.intp), each, count) for each in weights]
        return totals

    def _moments(self, folds: list[Counts | None]) -> list[tuple[float, Array, Array]]:
        """Each fold's weight, and its targets' means and deviations."""
        totals, (sums, squares) = np.zeros(len(folds)), np.zeros((2, len(folds), self.scores))
        origin: Any = None  # which keeps the digits of targets that are large and close together
        for numbers, labels, weights in self._weighted_labels(folds):
            targets = self.of_rows(labels, numbers).reshape(labels.size, -1)
            require_range(self._source, numbers, targets, counts=self._settings.loss == "poisson")
            origin = targets[0].copy() if origin is None else origin
            totals += weights.sum(axis=1)
            with np.errstate(over="ignore", invalid="ignore"):
                sums += np.einsum("fi,ik", weights, targets - origin)
                squares += np.einsum("fi,ik", weights, (targets - origin) ** 2)
        if not totals.all():
            raise InputError("The weights are all zero. Give at least one row a weight above zero.")
        if not np.isfinite(squares).all():
            raise InputError(OVERFLOW)
        means = sums / totals[:, np.newaxis]
        deviations = np.sqrt(np.maximum(squares / totals[:, np.newaxis] - means**2, 0))
        return list(zip(totals.tolist(), means + origin, deviations, strict=True))

    def _by_target(self, moments: tuple[float, Array, Array], fold: Counts | None) -> list[Output]:
        total, means, deviations = moments
        outputs = []
        for score, (mean, deviation) in enumerate(
            zip(means.tolist(), deviations.tolist(), strict=True)
        ):
            if self._settings.loss == "poisson" and mean == 0 and self._settings.fit_intercept:
                raise InputError("The counts are all 0, so no intercept is low enough. Check them.")
            spread = min(deviation, mean) if self._settings.loss == "poisson" else deviation
            view = View(
                np.array([mean - spread, mean + spread]), np.full(2, total / 2), counts_of=fold
            )
            if self._columns is not None:
                view.targets_of = partial(_column, self._columns, score)
            outputs.append(Output(view, [score]))
        return outputs

    def _by_class(self, totals: Array, factors: Array, fold: Counts | None) -> list[Output]:
        places = np.arange(len(self.classes))
        present = np.flatnonzero(totals * factors).tolist()
        if len(present) < 2:
            where = " of a fold" if fold else ""
            raise InputError(
                f"The rows{where} whose weight is above zero have {len(present)} class"
                f"{'' if present else 'es'}, and a classifier needs two. Check the weights."
            )

        def view(targets: Array, weights: Array) -> View:
            used, given = totals * weights > 0, self._settings.class_weight is not None
            typical = targets[used], (totals * weights)[used]
            return View(*typical, targets, weights if given else None, counts_of=fold)

        if self.scores == 1:
            return [Output(view(2.0 * places - 1, factors), [0])]
        if not self._settings.fit_intercept:
            present = places.tolist()  # else an absent class's intercept is -∞
        if self._settings.model == "logistic":
            return [
                Output(
                    view(np.searchsorted(present, places) % len(present) * 1.0, factors), present
                )
            ]
        # As in LIBLINEAR, a class's weight counts only where it stands against the rest.
        return [
            Output(view(np.where(places == k, 1.0, -1), np.where(places == k, factors, 1)), [k])
            for k in present
        ]

    def _class_factors(self, totals: Array) -> Array:
        given, factors = self._settings.class_weight, np.ones(totals.size)
        if isinstance(given, str):
            return np.divide(totals.mean(), totals, out=np.zeros(totals.size), where=totals > 0)
        # A table's labels are matched as its cells are, and the command line has only text.
        spelled = {folded(show_label(label)): k for k, label in enumerate(self.classes)}
        exact = {label: k for k, label in enumerate(self.classes)}
        for label, factor in given or ():
            if (place := exact.get(label, spelled.get(folded(show_label(label))))) is None:
                raise InputError(
                    f"class_weight names {label!r}, which is not among the classes: "
                    f"{listed(list(map(show_label, self.classes)))}."
                )
            factors[place] = factor
        return factors


def require_numbers(source: Source) -> None:
    if words := [label for label in source.labels.counts if isinstance(label, str)]:
        places = source.labels.first_places
        label = next((word for word in words if not _is_number(word)), words[0])
        remedy = (
            "If all are amounts, name the target in --numeric" if source.encoding else "Convert y"
        )
        raise InputError(
            f"{places[label]}: the label {label!r} is text, and a regression needs numbers. "
            f"Mend it, or choose a classifier. {remedy}."
        )


def require_range(source: Source, row_numbers: Array, targets: Array, *, counts: bool) -> None:
    if not (sound := np.isfinite(targets) & ((targets >= 0) | (not counts))).all():
        row, column = np.argwhere(~sound)[0].tolist()
        label = float(targets[row, column])
        place = source.labels.first_places.get(label) or f"{source.name}, row {row_numbers[row]}"
        wanted = "a count of 0 or more" if counts else "a finite number, not NaN or infinity"
        raise InputError(
            f"{place}: the label {label:g} must be {wanted}. Mend it, or drop the row."
        )


def _is_number(label: Label) -> bool:
    return str(label).lstrip("+-").replace(".", "", 1).isdigit()


def _column(columns: Array, score: int, row_numbers: Array) -> Array:
    return columns[row_numbers, score].astype(float)


def _classes(source: Source) -> list[Label]:
    census = source.labels
    if len(census.counts) == 1 and np.inf not in census.counts:
        raise InputError(
            f"{source.name} has only one class: every row has the label "
            f"{show_label(*census.counts)}. A classifier needs rows of two classes."
        )
    for label in census.counts.keys() & {np.inf, -np.inf}:
        raise InputError(
            f"{census.first_places[label]}: the label is infinity. Mend it, or drop the row."
        )
    fractions = [x for x in census.counts if isinstance(x, float) and not x.is_integer()]
    if fractions and len(census.counts) > 2:
        raise InputError(
            f"{census.first_places[fractions[0]]}: the label {fractions[0]} makes the labels look "
            "continuous, which a classifier cannot take. Mend it, or "
            "choose a regression."
        )
    if census.overflowed:
        raise InputError(
            f"{source.name} has over {MAX_DISTINCT} distinct labels, which is the most classes "
            "that a classifier takes. Check the target, or choose a regression."
        )
    if len(census.counts) > max(_FEW_CLASSES, source.rows / 2):
        raise InputError(
            f"{source.name} has {len(census.counts)} distinct labels in {source.rows} rows, so "
            "they look like amounts and not classes. Choose a regression, such as --model ridge."
        )
    classes = sorted(
        census.counts, key=lambda x: x.lower() if source.encoding and isinstance(x, str) else x
    )
    whole = all(isinstance(label, float) and label.is_integer() for label in classes)
    return list(map(int, classes)) if source.encoding and whole else classes

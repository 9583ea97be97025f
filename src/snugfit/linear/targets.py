"""A source's labels as a model needs them: classes or numbers, weighted, whole or by fold."""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.label_sums import LABELS_AT_ONCE, Counts, LabelMoments, LabelSums, of_rows
from snugfit.data.labels import MAX_DISTINCT, Label, LabelCounts, show_label
from snugfit.data.names import folded, listed, quoted
from snugfit.data.source import Source
from snugfit.errors import InputError
from snugfit.linear.model import encoded_labels
from snugfit.linear.settings import Settings
from snugfit.linear.solvers.task import OVERFLOW, View
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_FEW_CLASSES, _FEW_NUMBERS = 100, 20
_OF_THE_MEAN = 0.9  # the furthest that a typical target lies below it, if 0 is not allowed
_STRAY_ROWS, _STRAY_SHARE = 5, 0.03  # of an average class


class Output(NamedTuple):
    """What one task fits: some of the model's scores."""

    view: View
    scores: list[int]
    stated_weight: float | None = None  # of the rows, if an offset has changed the view's

    @property
    def total_weight(self) -> float:
        return self.stated_weight or self.view.total_weight


class Targets:
    def __init__(self, source: Source, settings: Settings, job: Job, columns: Array | None) -> None:
        """`columns` are a regression's targets, if there are several."""
        source.labels.require_all()
        self._source, self.settings, self._job, self.columns = source, settings, job, columns
        self._loss = settings.loss_function()
        if settings.family.classifies:
            self.classes = _classes(source)
            if warning := about_amounts(self.classes) or _about_a_stray_class(source.labels):
                job.progress.warn(warning)
            self.scores = 1 if len(self.classes) == 2 else len(self.classes)
        else:
            require_numbers(source)
            self.classes, self.scores = [], 1 if columns is None else columns.shape[1]
        self.encode = partial(encoded_labels, classes=self.classes)
        self.of_rows = partial(of_rows, columns)

    def digest(self) -> list[Label] | str:
        """Of what the source's own digest leaves out."""
        if self.columns is None:
            return self.classes
        digest = xxhash.xxh3_128()
        for start in range(0, len(self.columns), LABELS_AT_ONCE):
            digest.update(self.columns[start : start + LABELS_AT_ONCE].astype(float).tobytes())
        return digest.hexdigest()

    def outputs(self, folds: list[Counts | None]) -> list[list[Output]]:
        """For each fold, or None for all the rows."""
        if self.classes:
            whole, *totals = self._class_totals([None, *filter(None, folds)])
            factors, by_fold = self._class_factors(whole), iter(totals)
            return [
                self._by_class(next(by_fold) if fold else whole, factors, fold) for fold in folds
            ]
        with self._source.offset_left_in():
            moments = self._moments(folds)
        if not self._source.offset:
            return list(map(self._by_target, moments, folds))
        return [
            [each._replace(stated_weight=total) for each in self._by_target(absorbed, fold)]
            for (total, *_), absorbed, fold in zip(
                moments, self._moments(folds), folds, strict=True
            )
        ]

    def _sums(self, folds: list[Counts | None]) -> LabelSums:
        return LabelSums(self.encode, self.columns, self.scores, folds)

    def _class_totals(self, folds: list[Counts | None]) -> Array:
        source, count = self._source, len(self.classes)
        if folds == [None] and not (source.weighted or source.share):
            return np.array([[source.labels.counts[label] for label in self.classes]], float)
        return source.reduce(partial(self._sums(folds).by_class, count), operator.add, self._job)

    def _moments(self, folds: list[Counts | None]) -> list[tuple[float, Array, Array]]:
        """Each fold's weight, and its targets' means and deviations."""
        work = partial(self._sums(folds).moments, self._loss.least_target)
        with np.errstate(over="ignore", invalid="ignore"):
            totals, origin, sums, squares = self._source.reduce(work, LabelMoments.plus, self._job)
        if not totals.all():
            raise InputError("The weights are all zero. Give at least one row a weight above zero.")
        if not np.isfinite(squares).all():
            raise InputError(OVERFLOW)
        means = sums / totals[:, np.newaxis]
        deviations = np.sqrt(np.maximum(squares / totals[:, np.newaxis] - means**2, 0))
        return list(zip(totals.tolist(), means + origin, deviations, strict=True))

    def _by_target(self, moments: tuple[float, Array, Array], fold: Counts | None) -> list[Output]:
        total, means, deviations = moments
        outputs, least = [], self._loss.least_target
        for score, mean in enumerate(means.tolist()):
            if mean <= 0 and self._loss.has_deviance and self.settings.fit_intercept:
                fault = "counts are all 0" if least == 0 else "labels' mean is not above 0"
                raise InputError(f"The {fault}, so no intercept is low enough. Check them.")
            step = min(deviations[score], _OF_THE_MEAN * mean if least > 0 else mean - least)
            view = View(np.array([mean - step, mean + step]), np.full(2, total / 2), counts_of=fold)
            if self.columns is not None:
                view.targets_of = partial(_column, self.columns, score)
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
            used, given = totals * weights > 0, self.settings.class_weight is not None
            typical = targets[used], (totals * weights)[used]
            return View(*typical, targets, weights if given else None, counts_of=fold)

        if self.scores == 1:
            return [Output(view(2.0 * places - 1, factors), [0])]
        if not self.settings.fit_intercept:
            present = places.tolist()  # else an absent class's intercept is -∞
        if self._loss.multi_class:
            among_present = np.searchsorted(present, places) % len(present)
            return [Output(view(among_present.astype(float), factors), present)]
        # As in LIBLINEAR, a class's weight counts only where it stands against the rest.
        return [
            Output(view(np.where(places == k, 1.0, -1), np.where(places == k, factors, 1)), [k])
            for k in present
        ]

    def _class_factors(self, totals: Array) -> Array:
        given, factors = self.settings.class_weight, np.ones(totals.size)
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
        in_a_table = "If all are amounts, name the target in --numeric"
        advice = in_a_table if source.has_labels_as_cells else "Convert y"
        raise InputError(
            f"{places[label]}: the label {label!r} is text, and a regression needs numbers. "
            f"Fix it, or choose a classifier. {advice}."
        )


def about_amounts(classes: list[Any]) -> str | None:
    """Many classes that are numbers are usually numbered from 0 or 1."""
    if (
        len(classes) <= _FEW_NUMBERS
        or isinstance(classes[0], str)
        or 0 <= classes[0] <= classes[-1] <= 1.1 * len(classes)
    ):
        return None
    return (
        f"The labels are {len(classes)} numbers from {show_label(classes[0])} to "
        f"{show_label(classes[-1])}, and each is taken for a class. If they are amounts, choose a "
        "regression, such as --model ridge."
    )


def _about_a_stray_class(census: LabelCounts) -> str | None:
    counts = census.counts
    rarest = min(counts, key=counts.__getitem__)
    few = min(_STRAY_ROWS, _STRAY_SHARE * sum(counts.values()) / len(counts))
    if len(counts) <= 2 or counts[rarest] > few:
        return None
    return (
        f"{census.first_places[rarest]}: the label {quoted(show_label(rarest))} is in only "
        f"{counts[rarest]} of the rows, and makes one of {len(counts)} classes. "
        "Fix it if it is a slip."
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
            f"{census.first_places[label]}: the label is infinity. Fix it, or drop the row."
        )
    fractions = [x for x in census.counts if isinstance(x, float) and not x.is_integer()]
    if fractions and len(census.counts) > 2:
        raise InputError(
            f"{census.first_places[fractions[0]]}: the label {fractions[0]} makes the labels look "
            "continuous, which a classifier cannot take. Fix it, or "
            "choose a regression, such as --model ridge."
        )
    if census.overflowed:
        raise InputError(
            f"{source.name} has over {MAX_DISTINCT} distinct labels, which is the most classes "
            "that a classifier takes. Check the target, or choose a regression, such as "
            "--model ridge."
        )
    if len(census.counts) > max(_FEW_CLASSES, source.rows / 2):
        raise InputError(
            f"{source.name} has {len(census.counts)} distinct labels in {source.rows} rows, so "
            "they look like amounts and not classes. Choose a regression, such as --model ridge."
        )
    classes = sorted(
        census.counts,
        key=lambda x: x.lower() if source.has_labels_as_cells and isinstance(x, str) else x,
    )
    whole = all(isinstance(label, float) and label.is_integer() for label in classes)
    return list(map(int, classes)) if source.has_labels_as_cells and whole else classes

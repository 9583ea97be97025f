"""What each column and each pair adds to a table model's scores, on a sample of rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from snugfit.data.encoding.encoders import Hashed
from snugfit.data.encoding.schema import OFFSETS
from snugfit.data.expansion.expander import Expander
from snugfit.data.expansion.terms import Basis, Expansion, Variable
from snugfit.data.expansion.variables import feature_counts, values_of, variables_of
from snugfit.data.source import Source, joined_blocks
from snugfit.data.store.reader import Store
from snugfit.execution.sampling import drawn_sample
from snugfit.linear.model import LinearModel, encoded_labels
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

MOST_CHARTED = 64
_ROWS, _ENTRIES, _SCORES = 20_000, 600_000, 200_000  # the most of each in the sample
_ENTRY_BYTES, _FEATURE_BYTES, _SCORE_BYTES = 40, 24, 48
_RIDGE_ROWS = 10
_TAIL = 0.005  # of the rows, left off either end of a curve
_MOST_BARS, _MOST_IN_ORDER, _MOST_CELLS, _FEW_CELLS = 15, 31, 12, 4


class Curve(NamedTuple):
    """A chart of what a number adds to the score, across its range."""

    variable: Variable
    points: Array  # the values of its stored feature
    effects: Array
    values: Array  # of the sample's rows that have one


class Bars(NamedTuple):
    """A chart of what each level or word adds to the score."""

    title: str
    names: list[str]
    effects: Array
    shares: Array  # of the rows


class HeatMap(NamedTuple):
    """A chart of what a pair or a triple adds to the score."""

    sides: list[tuple[str, list[str]]]  # each variable's name, and those of its cells
    effects: Array  # NaN for a cell without rows


class Effect(NamedTuple):
    """How much one column or pair moves the score, and the charts that show how."""

    name: str
    spread: float  # the standard deviation of what it adds to the score
    score: int  # which it moves the most, and its charts are for
    charts: list[Curve | Bars | HeatMap]


def effects_of(model: LinearModel, source: Source, job: Job) -> list[Effect]:
    """The effect of each column and pair, the largest first. `source` loses its expansion."""
    rows = min(_ROWS, _ENTRIES * source.rows / source.entries, _SCORES / len(model.coef))
    source.expand(None)
    encode = partial(encoded_labels, classes=model.classes)
    with closing(drawn_sample(source, encode, model.classes, job, rows)) as sample:
        return _Decomposition(model, sample, job).effects()


class _Decomposition:
    """A functional ANOVA of a model's scores on a sample, into columns and pairs.

    A pair keeps only what neither of its variables can explain alone. The fit itself shares a
    variable's own effect among its curve and all its pairs.
    """

    def __init__(self, model: LinearModel, sample: Store, job: Job) -> None:
        assert model.encoding is not None
        matrix = _ENTRY_BYTES * _ENTRIES + _FEATURE_BYTES * model.coef.shape[1]
        job.budget.require(matrix + _SCORE_BYTES * _SCORES, "the report's charts")
        self._model, self._encoding, self._sample, self._job = model, model.encoding, sample, job
        self._expansion = expansion = model.expansion or Expansion(model.coef.shape[1])
        block = joined_blocks(list(map(sample.read, range(sample.block_rows.size))))
        offsets, indices, values = Expander(expansion).expanded(block.rows)
        parts: Any = values[: offsets[-1]], indices[: offsets[-1]], offsets.astype(np.int32)  # type: ignore[index]
        self._X = scipy.sparse.csr_array(parts, (block.size, expansion.starts[-1])).tocsc()
        weights = np.ones(block.size) if block.weights is None else block.weights.astype(float)
        self._weights = weights / weights.sum()
        self._variables = variables_of(self._encoding, feature_counts(sample, job))
        needed = expansion.variables
        self._known = dict(zip(needed, values_of(sample, needed, job), strict=True))
        # By a variable's name: the bases of its curve and of its pairs, with their coefficients.
        self._own: dict[str, list[tuple[Basis, Array]]] = defaultdict(list)

    def effects(self) -> list[Effect]:
        expansion, found = self._expansion, list[Effect]()
        for grid, first, end in zip(
            expansion.grids, expansion.starts, expansion.starts[1:], strict=False
        ):
            if not grid.bases[1:]:
                coef = grid.scale * self._model.coef[:, first:end].T
                self._own[grid.variables[0].name].append((grid.bases[0], coef))
        found += map(self._of_pair, expansion.terms(2) + expansion.terms(3))
        fields = [k for k, each in enumerate(self._encoding.fields) if each.kind not in OFFSETS]
        by_field = defaultdict(list)
        for variable in expansion.variables:
            by_field[variable.field].append(variable)
        columns = [(self._of_column(k, by_field[k]), k) for k in fields]
        columns.sort(key=lambda each: -each[0].spread)
        for effect, field in columns[:MOST_CHARTED]:
            effect.charts.extend(self._charts(field, effect.score) if effect.spread else ())
        return sorted([*found, *(effect for effect, _ in columns)], key=lambda x: -x.spread)

    def _sum(self, first: int, end: int) -> Array:
        """The sum of these features' terms, for each row and score."""
        return self._X[:, first:end] @ self._model.coef[:, first:end].T

    def _values(self, variable: Variable) -> Array:
        if variable in self._known:
            return self._known[variable]
        return next(values_of(self._sample, [variable], self._job))

    def _effect(self, name: str, terms: Array) -> Effect:
        variances = self._weights @ (terms - terms[0] - self._weights @ (terms - terms[0])) ** 2
        return Effect(name, math.sqrt(variances.sum()), int(variances.argmax()), [])

    def _of_pair(self, pair: tuple[Variable, ...]) -> Effect:
        grids, starts = self._expansion.grids, self._expansion.starts
        own = [k for k, x in enumerate(grids) if x.variables == pair]
        values = list(map(self._values, pair))
        terms = self._sum(starts[own[0]], starts[own[-1] + 1])

        def moved(bases: tuple[Basis, ...], coefs: list[Array]) -> Array:
            for basis, coef in zip(bases, coefs, strict=True):
                self._own[basis.variable.name].append((basis, coef))
            parts = zip(map(_design, bases, values), coefs, strict=True)
            return np.sum([design @ coef for design, coef in parts], axis=0)

        # Averaging over the other variables is exact for independent ones, and adds no noise.
        for k in own:
            table = grids[k].scale * self._model.coef[:, starts[k] : starts[k + 1]].T
            means = [self._weights @ x for x in map(_design, grids[k].bases, values)]
            terms -= moved(grids[k].bases, _margins(table.reshape(*grids[k].shape, -1), means))
        # What their correlation leaves is then fitted coarsely.
        bases = grids[own[0]].bases
        design = scipy.sparse.hstack(list(map(_design, bases, values)), "csr")
        weighted = design.T * self._weights
        ridge = _RIDGE_ROWS / len(terms) * np.eye(design.shape[1])
        terms -= self._weights @ terms
        coef = np.linalg.solve((weighted @ design).toarray() + ridge, weighted @ terms)
        terms -= moved(bases, np.split(coef, np.cumsum([each.size for each in bases[:-1]])))
        effect = self._effect(" × ".join(each.name for each in pair), terms)
        return effect._replace(charts=[self._heat_map(pair, values, terms[:, effect.score])])

    def _heat_map(self, pair: tuple[Variable, ...], values: list[Array], terms: Array) -> HeatMap:
        """A triple's second and third variables share the columns, with a few cells each."""
        counts = [_MOST_CELLS, *[_FEW_CELLS if pair[2:] else _MOST_CELLS] * 2]
        (rows, first), (columns, second), *third = map(self._cells, pair, values, counts)
        for layers, names in third:
            columns = np.where((columns < 0) | (layers < 0), -1, columns * len(names) + layers)
            second = list(map(", ".join, itertools.product(second, names)))
        shown, shape = (rows >= 0) & (columns >= 0), (len(first), len(second))
        totals, sums, cells = np.zeros(shape), np.zeros(shape), (rows[shown], columns[shown])
        np.add.at(totals, cells, self._weights[shown])
        np.add.at(sums, cells, (self._weights * terms)[shown])
        means = np.divide(sums, totals, out=np.full(shape, np.nan), where=totals > 0)
        across = ", ".join(each.name for each in pair[1:])
        return HeatMap([(pair[0].name, first), (across, second)], means)

    def _of_column(self, field: int, variables: list[Variable]) -> Effect:
        terms = self._sum(*self._encoding.starts[field : field + 2])
        for variable in variables:
            terms = terms + self._of_bases(variable.name, self._values(variable))
        return self._effect(self._encoding.fields[field].name, terms)

    def _of_bases(self, name: str, values: Array) -> Array:
        nothing = np.zeros((values.size, len(self._model.coef)))
        return sum((_design(basis, values) @ coef for basis, coef in self._own[name]), nothing)

    def _charts(self, field: int, score: int) -> Iterator[Curve | Bars]:
        if self._encoding.fields[field].kind == "text":
            yield self._words(field, score)
        for variable in (each for each in self._variables if each.field == field):
            values = self._values(variable)
            if not variable.is_number:
                yield self._levels(variable, values, score)
            elif np.unique(values[~np.isnan(values)]).size > 1:
                yield self._curve(variable, values, score)

    def _curve(self, variable: Variable, values: Array, score: int) -> Curve:
        knots = [knot for basis, _ in self._own[variable.name] for knot in basis.knots]
        curves = [x.bases[0].knots for x in self._expansion.grids if x.variables == (variable,)]
        ends = (curves[0][0], curves[0][-1]) if curves else (-np.inf, np.inf)
        slope = self._model.coef[score, variable.features[0]]

        def at(points: Array) -> Array:
            return slope * points.clip(*ends) + self._of_bases(variable.name, points)[:, score]

        weights, values = self._weights[~np.isnan(values)], values[~np.isnan(values)]
        low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
        low, high = (low, high) if low < high else (values.min(), values.max())
        points = np.unique(np.clip([low, high, *knots], low, high))
        return Curve(variable, points, at(points) - np.average(at(values), weights=weights), values)

    def _levels(self, variable: Variable, values: Array, score: int) -> Bars:
        features = np.array(variable.features)
        is_listed = ~np.isnan(values)
        effects = self._model.coef[score, features]
        for basis, coef in self._own[variable.name]:
            places = {feature: place for place, feature in enumerate(basis.variable.features)}
            effects = effects + coef[[places.get(each, -1) for each in variable.features], score]
        shares = np.bincount(values[is_listed].astype(int), self._weights[is_listed], features.size)
        shown = self._shown_levels(variable, values, _MOST_BARS)
        names = [self._level_name(variable, feature) for feature in features[shown].tolist()]
        centred = effects - shares @ effects / shares.sum()
        return Bars(variable.name, names, centred[shown], shares[shown])

    def _words(self, field: int, score: int) -> Bars:
        """The words that move the score most, each with what it adds to a row that has it."""
        encoder: Any = self._encoding.encoders[field]
        features = self._encoding.starts[field] + np.array(encoder.named())
        own, coef = self._X[:, features], self._model.coef[score, features]
        shares, means = self._weights @ (own != 0), self._weights @ own
        spreads = np.abs(coef) * np.sqrt(np.maximum(self._weights @ own**2 - means**2, 0))
        most = min(2 * _MOST_BARS, int(np.count_nonzero(spreads)))
        shown = np.argsort(-spreads, kind="stable")[:most]
        effects = coef[shown] * means[shown] / shares[shown]
        column = self._encoding.fields[field].name
        order = effects.argsort()[::-1]
        names = [self._encoding.feature_name(each) for each in features[shown][order].tolist()]
        names = [each.removeprefix(f"{column} ").removeprefix("has ") for each in names]
        return Bars(column, names, effects[order], shares[shown][order])

    def _shown_levels(self, variable: Variable, values: Array, most: int) -> Array:
        """The places of the most frequent named levels. Hours and the like keep their order."""
        levels = values[~np.isnan(values)].astype(int)
        counts = np.bincount(levels, minlength=len(variable.features))
        encoder = self._encoding.encoders[variable.field]
        first = self._encoding.starts[variable.field]
        if isinstance(encoder, Hashed):
            counts *= np.isin(np.subtract(variable.features, first), encoder.named())
        has_order = self._encoding.fields[variable.field].kind in ("date", "time", "bin")
        most = _MOST_IN_ORDER if has_order and most > _FEW_CELLS else most
        most = min(most, int(np.count_nonzero(counts)))
        shown = np.argsort(-counts, kind="stable")[:most]
        return np.sort(shown) if has_order else shown

    def _level_name(self, variable: Variable, feature: int) -> str:
        name = self._encoding.feature_name(feature)
        name = name.removeprefix(self._encoding.fields[variable.field].name)
        return name[1:] if name.startswith("=") else name.split(" ", 2)[2]

    def _cells(self, variable: Variable, values: Array, most: int) -> tuple[Array, list[str]]:
        """Each row's place along one side of a heat map, or -1, and the names of those places."""
        is_present = ~np.isnan(values)
        if variable.is_number:
            shares = np.arange(most) / most
            present = values[is_present]
            lows = np.unique(np.quantile(present, shares, method="lower") if present.size else [])
            encoder: Any = self._encoding.encoders[variable.field]
            names = [f"from {encoder.shown(low)}" for low in lows.tolist()]
            return np.where(is_present, lows.searchsorted(values, "right") - 1, -1), names
        shown = self._shown_levels(variable, values, most)
        places = np.full(len(variable.features) + 1, -1)
        places[shown] = np.arange(shown.size)
        names = [self._level_name(variable, variable.features[k]) for k in shown.tolist()]
        return places[np.where(is_present, values, -1).astype(int)], names


def _margins(table: Array, means: list[Array]) -> list[Array]:
    """For each of its axes but the last, the table's average over the others."""
    found = []
    for kept in range(len(means)):
        rest = np.moveaxis(table, kept, -2)
        for mean in means[:kept] + means[kept + 1 :]:
            rest = np.tensordot(mean, rest, 1)
        found.append(rest)
    return found


def _design(basis: Basis, values: Array) -> Any:
    """The basis's functions at each value."""
    places = np.interp(values, basis.knots, range(len(basis.knots))) if basis.knots else values
    cells, shares = np.divmod(np.where(np.isnan(places), basis.size - 1, places), 1)
    columns = np.minimum(np.append(cells, cells + 1), basis.size - 1).astype(int)
    entries = np.append(1 - shares, shares), (np.tile(np.arange(values.size), 2), columns)
    return scipy.sparse.csr_array(entries, (values.size, basis.size))

"""A model's scores, as an expression of a row's raw columns."""

import itertools
import math
from typing import Any

import numpy as np

from snugfit.data.encoding.encoders import Calendar, Hashed
from snugfit.data.encoding.schema import OFFSETS, Encoding, Field
from snugfit.data.expansion.terms import Basis, Expansion, Variable
from snugfit.data.names import listed
from snugfit.data.records.cells import CellReader
from snugfit.errors import InputError
from snugfit.exporting.categories import Categories, KeyedFeatures
from snugfit.exporting.columns import InputColumns, is_absent
from snugfit.exporting.expressions import (
    Formula,
    Node,
    apply,
    clip,
    lookup,
    table_of,
    where,
)
from snugfit.linear.model import LinearModel
from snugfit.memory.arrays import Array

_NULLS = frozenset(["", "nan"])


def formula_of(model: LinearModel, *, takes_matrix: bool) -> Formula:
    """`takes_matrix`: whether the format can take the columns that have no names as one input."""
    if model.encoding:
        _refuse_hashed(model.encoding)
        return _TableFormula(model, model.encoding).whole()
    if takes_matrix and not model.column_names:
        return Formula(apply("product", data=model.coef) + model.intercept, [])
    columns, terms = InputColumns(_NULLS, frozenset()), []
    for k in (
        range(model.coef.shape[1]) if model.column_names else np.flatnonzero(model.coef.any(0))
    ):
        number = columns.number(name := model.column_names[k] if model.column_names else f"x{k}")
        columns.require(~is_absent(number), name, "a number")
        terms.append(where(is_absent(number), 0, number) * model.coef[:, k])
    return Formula(apply("sum", model.intercept, *terms), columns.checks)


def _refuse_hashed(encoding: Encoding) -> None:
    pairs = zip(encoding.fields, encoding.encoders, strict=True)
    hashed, advice = [field for field, encoder in pairs if isinstance(encoder, Hashed)], []
    if names := [field.name for field in hashed if field.kind != "text"]:
        advice.append(
            f"The levels of {listed(names)} are hashed, which cannot be exported. Train with "
            "--max-levels above their number, which `snugfit inspect DATA` shows, or --ignore them."
        )
    if names := [field.name for field in hashed if field.kind == "text"]:
        advice.append(
            f"The words of {listed(names)} are hashed, which cannot be exported. Train with "
            "--categorical if whole texts repeat, or else with --ignore."
        )
    if advice:
        raise InputError(" ".join(advice))


class _TableFormula:
    def __init__(self, model: LinearModel, encoding: Encoding) -> None:
        self._model, self._encoding, cells = model, encoding, CellReader(encoding)
        self._columns = InputColumns(cells.missing, cells.missing_numbers)
        self._categories = Categories(self._columns, cells, encoding.rules.keep_case)
        self._expansion = expansion = model.expansion or Expansion(encoding.starts[-1])
        self._clips = {x.features[0]: expansion.range_of(x) for (x,) in expansion.terms(1)}
        self._numbers: dict[int, tuple[Node, Node]] = {}  # by feature: is it missing, and its value
        self._choices: dict[int, list[KeyedFeatures]] = {}  # by field
        self._positions: dict[Basis, tuple[Node, Node | None]] = {}

    def whole(self) -> Formula:
        terms = [x for number in range(len(self._encoding.fields)) for x in self._of_field(number)]
        terms += (self._of_term(x) for order in (1, 2, 3) for x in self._expansion.terms(order))
        return Formula(apply("sum", self._model.intercept, *terms), self._columns.checks)

    def _of_field(self, number: int) -> list[Node]:
        encoding = self._encoding
        field, start, end = encoding.fields[number], *encoding.starts[number : number + 2]
        encoder: Any = encoding.encoders[number]
        weights, terms = self._model.coef[:, start:end].T, []
        if field.kind in OFFSETS:
            return [self._offset(field) * weights[0]]
        if field.kind == "numeric":
            value = self._columns.number(field.name)
            is_missing = is_absent(value)
            value = (where(is_missing, encoder.mean, value) - encoder.mean) / encoder.scale
            return [where(is_missing, weights[1], self._line(start, is_missing, value))]
        if field.kind == "date":
            date = self._columns.date(field.name)
            self._choices[number] = self._of_calendar(field, encoder)
            trend: Any = 0 * weights[0]
            if encoder.trend:
                first, last = encoder.trend
                hours = date.days * 24 + date.hour
                value = (hours * 2 - (first + last)) / max(1, last - first)
                trend = self._line(end - 1, date.is_missing, value)
            terms.append(where(date.is_missing, weights[0], trend))
        else:
            self._choices[number] = [self._categories.choice(field, encoder)]
        return terms + [each.of(weights, 0 * weights[0]) for each in self._choices[number]]

    def _line(self, feature: int, is_missing: Node, value: Node) -> Node:
        self._numbers[feature] = is_missing, value
        value = clip(value, *self._clips[feature]) if feature in self._clips else value
        return value * self._model.coef[:, feature]

    def _offset(self, field: Field) -> Node:
        value, is_exposure = self._columns.number(field.name), field.kind == "exposure"
        is_sound = ~is_absent(value) & (value > 0) if is_exposure else ~is_absent(value)
        self._columns.require(is_sound, field.name, "a number" + " above 0" * is_exposure)
        value = where(is_sound, value, 1)
        return apply("log", value) if is_exposure else value

    def _of_calendar(self, field: Field, encoder: Calendar) -> list[KeyedFeatures]:
        date, before = self._columns.date(field.name), encoder.first_year - 1
        parts: list[tuple[Node, int, Any]] = [
            (date.month, 1, range(Calendar.MONTH, Calendar.DAY)),
            (date.day, 1, range(Calendar.DAY, Calendar.WEEKDAY)),
            ((date.days + 3) % 7, 0, range(Calendar.WEEKDAY, Calendar.HOUR)),  # from a Thursday
            (clip(date.year, before, before + encoder.years + 1), before, encoder.year_features()),
            (date.hour, 0, range(Calendar.HOUR, Calendar.YEAR)),
        ]
        return [
            KeyedFeatures(
                where(date.is_missing, -1, key), dict(enumerate(map(int, features), first))
            )
            for key, first, features in parts[: 4 + encoder.has_hours]
        ]

    def _of_term(self, variables: tuple[Variable, ...]) -> Node:
        """A curve's, a pair's or a triple's grids, as one grid that has all their knots."""
        expansion, coef = self._expansion, self._model.coef
        grids = [
            x
            for x in zip(expansion.grids, expansion.starts, strict=False)
            if x[0].variables == variables
        ]
        bases = [
            Basis(variable, tuple(sorted({x for grid, _ in grids for x in grid.bases[k].knots})))
            for k, variable in enumerate(variables)
        ]
        total = np.zeros([*(basis.size for basis in bases), len(coef)])
        for grid, start in grids:
            cells = coef[:, start : start + math.prod(grid.shape)].T.reshape(*grid.shape, -1)
            for axis, (own, finer) in enumerate(zip(grid.bases, bases, strict=True)):
                cells = (
                    np.apply_along_axis(_at_knots, axis, cells, own, finer) if own.knots else cells
                )
            total += grid.scale * cells
        rows = total.reshape(-1, len(coef))
        table = table_of(range(len(rows)), rows, 0 * rows[0])
        strides = [math.prod(total.shape[k + 1 : -1]) for k in range(len(bases))]
        firsts, shares = zip(*map(self._position, bases), strict=True)
        first, corners = apply("sum", *(x * n for x, n in zip(firsts, strides, strict=True))), []
        for steps in itertools.product(*(range(basis.entries) for basis in bases)):
            corners.append(lookup(first + int(np.dot(steps, strides)), table))
            for step, share in zip(steps, shares, strict=True):
                if share:
                    corners[-1] *= share if step else 1 - share
        return apply("sum", *corners)

    def _position(self, basis: Basis) -> tuple[Node, Node | None]:
        """The first of its functions that is not 0, and for a number the value of the next."""
        variable, last = basis.variable, basis.size - 1
        if basis in self._positions:
            return self._positions[basis]
        if variable.is_number:
            is_missing, value = self._numbers[variable.features[0]]
            place = where(is_missing, last, apply("position", value, data=np.array(basis.knots)))
            self._positions[basis] = (cell := apply("floor", place)), place - cell
            return self._positions[basis]
        start, end = self._encoding.starts[variable.field : variable.field + 2]
        own, cells = np.array(variable.features) - start, np.full((end - start, 1), float(last))
        cells[own, 0] = np.arange(last)
        choice = next(x for x in self._choices[variable.field] if {*own} & {*x.features.values()})
        self._positions[basis] = choice.of(cells, np.array([float(last)])), None
        return self._positions[basis]


def _at_knots(weights: Array, own: Basis, finer: Basis) -> Array:
    return np.append(np.interp(finer.knots, own.knots, weights[:-1]), weights[-1])

"""A formula as one query, in the SQL that DuckDB, PostgreSQL and SQLite have in common."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.names import quoted
from snugfit.errors import InputError
from snugfit.exporting.expressions import ABSENT, Formula, LookupTable, Node, apply, uses_in, where
from snugfit.linear.model import LinearModel

# SQLite joins up to 64 tables and parses to a depth of 100, and PostgreSQL selects 1664 columns.
_MOST_JOINS, _MOST_DEPTH, _MOST_TERMS, MOST_COLUMNS = 40, 6, 30, 1600
_MOST_CASES = 12  # a longer table is joined
_LEAST_POWER = -700.0  # PostgreSQL takes an underflow for an error
_TEXT = "coalesce(trim(CAST(source.{} AS TEXT), ' \t\n\r'), '')"
# SQLite casts any text, by as much of its start as makes a number. So its form is checked first.
_IS_NUMBER = (
    "ltrim(replace(replace(substr({0}, 2), 'e-', 'e0'), 'e+', 'e0'), '0123456789.e') = '' "
    "AND ltrim(substr(ltrim({0}, '+-.') || 'x', 1, 1), '0123456789') = '' "
    "AND rtrim({0}, 'e+-') = {0} "
    "AND {0} NOT LIKE '%.%.%' AND {0} NOT LIKE '%e%.%' AND {0} NOT LIKE '%e%e%'"
)
_TEMPLATES = {
    "-": "({} - {})",
    "*": "({} * {})",
    "/": "({} / {})",
    "<": "({} < {})",
    "not": "(NOT {})",
    "where": "CASE WHEN {} THEN {} ELSE {} END",
    "floor": "floor({})",
    "abs": "abs({})",
    "log": "ln({})",
    "exp": "exp({})",
    "lower": "lower({})",
    "year": "CAST(substr({}, 1, 4) AS DOUBLE PRECISION)",
    "month": "CAST(substr({}, 6, 2) AS DOUBLE PRECISION)",
    "day": "CAST(substr({}, 9, 2) AS DOUBLE PRECISION)",
    "hour": "CAST(substr({} || ' 00', 12, 2) AS DOUBLE PRECISION)",
    "clock": "CAST(rtrim(substr({}, 1, 2), ':') AS DOUBLE PRECISION)",
    "if": "CASE WHEN {} THEN {} END",
}
_JOINED_BY = {"sum": " + ", "all": " AND ", "any": " OR "}


def query(model: LinearModel, formula: Formula, table: str, keep: list[str]) -> str:
    """It gives the columns of `snugfit predict`, which are null for a row that cannot be read."""
    if clash := {x.lower() for x in keep} & {x.lower() for x in model.result_names}:
        raise InputError(
            f"--keep names {quoted(clash.pop())}, which the output has too. Rename it."
        )
    scores = formula.scores
    if formula.checks:
        scores = apply("if", apply("all", *(condition for condition, _ in formula.checks)), scores)
    results = _results(model, [apply("pick", scores, data=k) for k in range(len(model.coef))])
    kept = [apply("column", data=name) for name in keep]
    outputs = dict(zip([*keep, *model.result_names], kept + results, strict=True))
    return _Query(outputs).text(".".join(map(identifier, table.split("."))))


def _results(model: LinearModel, scores: list[Node]) -> list[Node]:
    def exp(power: Node) -> Node:
        return apply("exp", where(power < _LEAST_POWER, _LEAST_POWER, power))

    if not model.classes:
        return list(map(exp, scores)) if model.settings.has_log_link else scores
    every = top = scores if scores[1:] else [scores[0] * 0, scores[0]]
    while top[1:]:
        pairs = zip(top[::2], top[1::2], strict=False)
        top = [where(a < b, b, a) for a, b in pairs] + top[len(top) // 2 * 2 :]
    label = apply("label", top[0], *every, data=model.written_classes)
    if not model.has_probabilities:
        return [label, *scores]
    total = apply("sum", *(odds := [exp(score - top[0]) for score in every]))
    return [label, *(each / total for each in odds[-len(scores) :])]


def identifier(name: str) -> str:
    if not name or "\0" in name:
        raise InputError(f"{quoted(name)} cannot be a name in SQL. Choose another.")
    return '"' + name.replace('"', '""') + '"'


def literal(value: Any) -> str:
    """An exponent makes a number floating-point in each database."""
    if isinstance(value, str):
        return "'" + value.replace("\0", "").replace("'", "''") + "'"
    text = repr(float(value))
    text += "e0" * ("e" not in text)
    return f"({text})" if text[0] == "-" else text


class _Expression(NamedTuple):
    texts: tuple[str, ...]  # one, or one for each score
    step: int = 0  # the last whose columns it reads
    reads: frozenset[str] = frozenset()
    joins: tuple[str, ...] = ()
    depth: int = 0

    @classmethod
    def of(cls, texts: Iterable[str], *parts: "_Expression") -> "_Expression":
        return cls(
            tuple(texts),
            max(each.step for each in parts),
            frozenset().union(*(each.reads for each in parts)),
            sum((each.joins for each in parts), ()),
            1 + max(each.depth for each in parts),
        )


@dataclass
class _Step:
    columns: dict[str, str] = field(default_factory=dict)
    joins: list[str] = field(default_factory=list)


class _Query:
    """A chain of SELECTs. What is used twice gets a column, which is passed on while it is needed.

    The steps are materialised, or a database would write each column's expression into every use.
    """

    def __init__(self, outputs: dict[str, Node]) -> None:
        self._uses, self._steps = uses_in(outputs.values()), [_Step()]
        self._last_read: dict[str, int] = {}
        self._tables: dict[int, tuple[str, LookupTable]] = {}
        self._written: dict[Node, _Expression] = {}
        self._joins = 0
        self._outputs = {name: self._named(self._write(x)).texts[0] for name, x in outputs.items()}

    def text(self, source: str) -> str:
        parts, passed = [_values(*each) for each in self._tables.values()], list[str]()
        self._last_read |= dict.fromkeys(self._outputs.values(), len(self._steps))
        for number, step in enumerate(self._steps):
            passed = [name for name in passed if self._last_read.get(name, 0) > number]
            if len(passed) + len(step.columns) > MOST_COLUMNS:
                raise too_wide()
            own = [f"{text} AS {name}" for name, text in step.columns.items()]
            first = ", ".join(["place", *passed]) if number else "row_number() OVER () AS place"
            whence = f"snugfit_step_{number - 1}" if number else f"{source} AS source"
            lines = [",\n    ".join([f"SELECT {first}", *own]), f"FROM {whence}", *step.joins]
            parts.append(
                f"snugfit_step_{number} AS MATERIALIZED (\n  " + "\n  ".join(lines) + "\n)"
            )
            passed += step.columns
        last = f"snugfit_step_{len(self._steps) - 1}"
        outputs = ", ".join(f"{text} AS {identifier(x)}" for x, text in self._outputs.items())
        return (
            "WITH "
            + ",\n".join(parts)
            + f"\nSELECT {outputs}\nFROM {last}\nORDER BY {last}.place\n"
        )

    def _named(self, expression: _Expression) -> _Expression:
        """As columns of the first step that can make them."""
        if expression.reads >= set(expression.texts):
            return expression
        number = expression.step + 1
        while number < len(self._steps):
            if len(self._steps[number].joins) + len(expression.joins) <= _MOST_JOINS:
                break
            number += 1
        self._steps += [_Step()] * (number == len(self._steps))
        self._steps[number].joins += expression.joins
        for name in expression.reads:
            self._last_read[name] = max(number, self._last_read[name])
        return self._add_columns(number, expression.texts)

    def _add_columns(self, step: int, texts: Iterable[str]) -> _Expression:
        names = []
        for text in texts:
            names.append(name := f"v{len(self._last_read)}")
            self._steps[step].columns[name], self._last_read[name] = text, step
        return _Expression(tuple(names), step, frozenset(names))

    def _write(self, node: Node) -> _Expression:
        if node not in self._written:
            found = self._expression(node)
            # A short test costs less to repeat than a column does to keep.
            is_short = found.depth <= 1 and node.operator == "among" and len(node.data) == 1
            is_reused = self._uses[node] > 1 and node.operator != "constant" and not is_short
            is_large = found.depth > _MOST_DEPTH or 2 * len(found.joins) > _MOST_JOINS
            self._written[node] = self._named(found) if is_reused or is_large else found
        return self._written[node]

    def _expression(self, node: Node) -> _Expression:
        operator, data = node.operator, node.data
        parts = list(map(self._write, node.arguments))
        if operator == "constant":
            return _Expression(tuple(map(literal, np.ravel(data).tolist())))
        if operator in ("column", "text"):
            template = _TEXT if operator == "text" else "source.{}"
            return self._add_columns(0, [template.format(identifier(data))])
        if operator == "number":
            return self._number(*data)
        if operator == "lookup":
            return self._lookup(parts[0], data)
        if operator in _JOINED_BY:
            return self._joined(_JOINED_BY[operator], parts)
        if operator == "pick":
            return _Expression.of([parts[0].texts[data]], parts[0])._replace(depth=parts[0].depth)
        if operator == "position":
            return _Expression.of([_position((x := self._named(parts[0])).texts[0], data)], x)
        if operator == "label":
            top, *scores = (each.texts[0] for each in parts)
            cases = (f" WHEN {x} THEN {_label(y)}" for x, y in zip(scores, data, strict=True))
            return _Expression.of([f"CASE {top}{''.join(cases)} END"], *parts)
        if operator in ("like", "among"):
            is_like = operator == "like"
            test = f"LIKE {literal(data)}" if is_like else f"IN ({', '.join(map(literal, data))})"
            return _Expression.of([f"({parts[0].texts[0]} {test})"], parts[0])
        return self._applied(_TEMPLATES[operator].format, parts)

    def _applied(self, write: Any, parts: list[_Expression]) -> _Expression:
        """For each score. A part that they all share is made once."""
        width = max(len(each.texts) for each in parts)
        parts = [self._named(x) if x.depth and len(x.texts) < width else x for x in parts]
        by_score = zip(*(each.texts * (width // len(each.texts)) for each in parts), strict=True)
        return _Expression.of((write(*each) for each in by_score), *parts)

    def _joined(self, between: str, parts: list[_Expression]) -> _Expression:
        groups: list[list[_Expression]] = [[]]
        for part in parts:
            joins = sum(len(each.joins) for each in (*groups[-1], part))
            groups += [[]] * (joins > _MOST_JOINS or len(groups[-1]) == _MOST_TERMS)
            groups[-1].append(part)
        write = functools.partial(self._applied, lambda *texts: f"({between.join(texts)})")
        if groups[1:]:
            return self._joined(between, [self._named(write(group)) for group in groups])
        return write(parts) if parts[1:] else parts[0]

    def _number(self, column: str, missing: list[str]) -> _Expression:
        """By way of text, so that the column may have any type. Other text gives a null."""
        text = self._add_columns(0, [f"lower({_TEXT.format(identifier(column))})"])
        name, words = text.texts[0], ", ".join(map(literal, missing))
        number = (
            f"CASE WHEN {name} IN ({words}, 'nan') THEN {literal(ABSENT)} "
            f"WHEN {_IS_NUMBER.format(name)} THEN CAST({name} AS DOUBLE PRECISION) "
            f"WHEN {name} = 'true' THEN 1 WHEN {name} = 'false' THEN 0 END"
        )
        return self._named(_Expression.of([number], text))

    def _lookup(self, key: _Expression, table: LookupTable) -> _Expression:
        defaults = list(map(literal, table.default))
        if not table.keys:
            return _Expression(tuple(defaults))
        key = self._named(key) if key.joins or key.depth > 1 else key
        if len(table.keys) > _MOST_CASES:
            name, _ = self._tables.setdefault(
                id(table), (f"snugfit_table_{len(self._tables)}", table)
            )
            self._joins += 1
            alias = f"t{self._joins}"
            join = f"LEFT JOIN {name} AS {alias} ON {alias}.k = {key.texts[0]}"
            found = (f"coalesce({alias}.w{k}, {each})" for k, each in enumerate(defaults))
            return _Expression.of(found, key)._replace(joins=(join,))
        texts = []
        for values, default in zip(table.rows.T, defaults, strict=True):
            cases = (
                f" WHEN {literal(x)} THEN {literal(y)}"
                for x, y in zip(table.keys, values, strict=True)
            )
            texts.append(
                f"CASE {key.texts[0]}{''.join(cases)} ELSE CAST({default} AS DOUBLE PRECISION) END"
            )
        return _Expression.of(texts, key)


def too_wide() -> InputError:
    return InputError(
        f"The query would need over {MOST_COLUMNS} columns at once, which is more than the "
        "databases allow. Export to ONNX, or train on fewer columns or classes."
    )


def _position(x: str, knots: Any) -> str:
    cases = [f"WHEN {x} <= {literal(knots[0])} THEN 0"]
    for k, (low, high) in enumerate(itertools.pairwise(knots)):
        share = f"({x} - {literal(low)}) / {literal(high - low)}"
        cases.append(f"WHEN {x} < {literal(high)} THEN {k} + {share}")
    return f"CASE {' '.join(cases)} ELSE {len(knots) - 1} END"


def _label(label: Any) -> str:
    return str(label).upper() if isinstance(label, int) else literal(label)


def _values(name: str, table: LookupTable) -> str:
    """Materialised, it would hide from PostgreSQL that its keys are distinct."""
    rows = [
        list(map(literal, (key, *row)))
        for key, row in zip(table.keys, table.rows.tolist(), strict=True)
    ]
    # The first row sets each column's type.
    rows[0] = [x if x[0] == "'" else f"CAST({x} AS DOUBLE PRECISION)" for x in rows[0]]
    columns = ", ".join(["k", *(f"w{k}" for k in range(table.default.size))])
    lines = ",\n  ".join(f"({', '.join(row)})" for row in rows)
    return f"{name} ({columns}) AS NOT MATERIALIZED (VALUES\n  {lines}\n)"

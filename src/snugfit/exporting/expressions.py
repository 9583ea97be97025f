"""Expressions over one row, which each format knows how to write."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

ABSENT = 1e300  # stands for a missing number, since SQLite has no NaN


@dataclass(frozen=True, eq=False)
class Node:
    """A text, a truth or a number. A sum of weights has a number for each of the model's scores.

    | Operator | `data` | Value |
    |---|---|---|
    | constant | The value | |
    | text | A column | Its text without spaces round it, and empty for a null |
    | number | A column, and words for a missing value | Its number, or ABSENT |
    | product | Weights, a row a score | Their product with all the unnamed columns |
    | lower | | The text in lower case, at least as far as it is ASCII |
    | like | One of SQL's patterns | Whether the text matches |
    | among | Texts or numbers | Whether it is one of them |
    | year, month, day, hour | | Of an ISO 8601 text |
    | clock | | The number before the text's first colon |
    | position | Knots | The number's place among them, from 0, clipped and linear in between |
    | lookup | A `LookupTable` | The key's row |
    | sum, all, any, not, -, *, /, <, floor, abs, log, exp, where | | As usual |
    """

    operator: str
    arguments: tuple["Node", ...] = ()
    data: Any = None

    def __add__(self, other: "Operand") -> "Node":
        return apply("sum", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("-", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return apply("-", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("*", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("/", self, other)

    def __floordiv__(self, other: "Operand") -> "Node":
        return apply("floor", self / other)

    def __mod__(self, other: float) -> "Node":
        return self - self // other * other

    def __lt__(self, other: "Node | float") -> "Node":
        return apply("<", self, other)

    def __gt__(self, other: "Node | float") -> "Node":
        return apply("<", other, self)

    def __or__(self, other: "Node") -> "Node":
        return apply("any", self, other)

    def __and__(self, other: "Node") -> "Node":
        return apply("all", self, other)

    def __invert__(self) -> "Node":
        return apply("not", self)


Operand = Node | float | str | Array


class LookupTable(NamedTuple):
    keys: list[Any]  # texts, or numbers
    rows: Array
    default: Array  # for any other key


class Formula(NamedTuple):
    scores: Node
    checks: list[tuple[Node, str]]  # what must hold of a row, and what is wrong if it does not


def apply(operator: str, *arguments: Operand, data: Any = None) -> Node:
    nodes = (x if isinstance(x, Node) else Node("constant", data=x) for x in arguments)
    return Node(operator, tuple(nodes), data)


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return apply("where", condition, chosen, other)


def among(node: Node, values: Iterable[Any]) -> Node:
    return apply("among", node, data=sorted(values))


def like(text: Node, *patterns: str) -> Node:
    return apply("any", *(apply("like", text, data=each) for each in patterns))


def clip(node: Node, low: float, high: float) -> Node:
    return where(node < low, low, where(node > high, high, node))


def table_of(keys: Sequence[Any] | Array, rows: Array, default: Array) -> LookupTable:
    """Without the keys that have the default."""
    kept = np.flatnonzero((rows != default).any(axis=1)).tolist()
    return LookupTable([keys[k] for k in kept], rows[kept], default)


def lookup(key: Node, table: LookupTable) -> Node:
    return apply("lookup", key, data=table)


def uses_in(roots: Iterable[Node]) -> Counter[Node]:
    """How often each node is an argument or a root."""
    uses, waiting = Counter[Node](), list(roots)
    while waiting:
        uses[node := waiting.pop()] += 1
        waiting += node.arguments if uses[node] == 1 else ()
    return uses

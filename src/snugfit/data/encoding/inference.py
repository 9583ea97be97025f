"""Schema inference: each column's kind, from the user's options or else from its first values."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from snugfit.data.dataset import Dataset, as_list
from snugfit.data.encoding.options import FeatureOptions
from snugfit.data.encoding.sampling import ColumnSample, ColumnSampler
from snugfit.data.encoding.schema import OFFSETS, CellRules, Field
from snugfit.data.names import listed, quoted
from snugfit.data.tables.batches import BatchPipeline
from snugfit.data.tables.cells import is_date_type, is_number_type
from snugfit.data.tables.date_formats import match_date, match_time, order_of, utc_offset
from snugfit.data.tables.dates import hours_of_day
from snugfit.data.tables.number_formats import CODE, quantity
from snugfit.data.tables.patterns import digit_patterns
from snugfit.data.tables.table import Table
from snugfit.errors import InputError

MOST_NAMED_AMOUNTS = 20  # labels such as "$10" that are still taken for classes
MOST_NAMED_TIMES = 96  # times of day that are still categories: one for each quarter of an hour
# With this many distinct numbers or dates for each other value, the others are errors to report.
VALID_PER_INVALID = 4
TEXT_WORDS, TEXT_DISTINCT_SHARE = 3, 0.2
_SIGNS = set("$€£¥₹%")
_KINDS = ("categorical", "numeric", "text", "date", "bin")
_ROLES = (*OFFSETS, "time", "group")
_MASKED = re.compile(r"[0-9]+[xX]{2,}|[0-9]{4,}[xX]")  # a code with its last digits hidden
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_quantity = functools.lru_cache(maxsize=1024)(quantity)
_match_date = functools.lru_cache(maxsize=1024)(match_date)


@dataclass
class InferredSchema:
    """The kind and the role of each column of a table, as far as they are known."""

    columns: list[str]  # all that are read
    features: list[Field]
    target: Field | None
    weight: Field | None
    guessed: frozenset[str]  # the columns whose kind the user did not give
    ignored: list[str]
    split: Field | None  # the time or the group
    options: FeatureOptions


class SchemaInferrer:
    """Infers each column's kind from a sample. A column is a category until it shows a value."""

    def __init__(self, table: Table, data: Dataset, rules: CellRules) -> None:
        target, weight = (_one(table, getattr(data, role), role) for role in ("target", "weight"))
        self._table, self._target, self._weight = table, target, weight
        self._ignored = [name for given in as_list(data.ignore) for name in _present(table, given)]
        self._stated = stated = _stated_kinds(table, data)
        crosses = [each for given in as_list(data.cross) for each in given.split(",")]
        self._crosses = [_crossed(table, each, target) for each in crosses]
        if target is not None and (
            target == weight or stated.get(target) in ("text", "date", "bin")
        ):
            raise InputError(f"{quoted(target)} is the target, and cannot take another role.")
        self._lengths: dict[str, float] = {}
        self._roles = {x: name for x in _ROLES if (name := _one(table, getattr(data, x), x))}
        if target in self._roles.values():
            raise InputError(f"{quoted(str(target))} is the target, and cannot take another role.")
        others = {target, weight, *self._ignored, *map(self._roles.get, OFFSETS)}
        self._plain = [name for name in table.columns if name not in others]
        if not self._plain and not crosses:
            raise InputError(
                f"{table.name} has no column to learn from, only {listed(table.columns)}."
            )
        self._options = FeatureOptions(table, data, self._plain)
        used = [*self._plain, *itertools.chain(*self._crosses), *filter(None, [target, weight])]
        used += self._roles.values()
        self.columns = list(dict.fromkeys(used))
        table.require(self.columns, "which the first file has")
        table.refuse_others([*table.columns, *self._ignored])
        self._undeclared = table.undeclared | {target, weight, *map(self._roles.get, OFFSETS)}
        self.sampler = ColumnSampler(self.columns, rules)
        self._fields = {name: Field(name, stated.get(name, "categorical")) for name in self.columns}

    def look_at(self, batches: BatchPipeline) -> None:
        with closing(batches.look_ahead()) as ahead:
            samples = self.sampler.sample(ahead)
        values = pa.array([x for sample in samples.values() for x in sample.values], pa.string())
        patterns, codes, _ = digit_patterns(values)
        shaped = map(patterns.__getitem__, codes.tolist())
        plain = {x for x in patterns if _PLAIN.fullmatch(x) and not CODE.fullmatch(x)}
        for name, sample in samples.items():
            own, stated = list(itertools.islice(shaped, len(sample.values))), self._stated.get(name)
            if plain.issuperset(own) and not (stated or _kind_by_type(sample.type)):
                self._fields[name] = Field(name, "numeric")  # as most of a wide table is
            else:
                guess = _target if name == self._target else _guess
                self._fields[name] = guess(name, sample, Counter(own), stated)
            is_category = pa.types.is_dictionary(sample.type) and name not in self._undeclared
            if is_category and not stated and self._fields[name].kind == "numeric":
                self._fields[name] = Field(name, "categorical")
            self._lengths[name] = sum(map(len, sample.values)) / max(1, len(sample.values))
        dates = (x.values for name, x in samples.items() if self._fields[name].kind == "date")
        self._table.take_date_order(order_of(itertools.chain(*dates)))

    def fields(self) -> InferredSchema:
        fields, weight = self._fields, self._weight
        features = [
            self._options.applied(fields[name], self._lengths.get(name, 0)) for name in self._plain
        ]
        for names in self._crosses:
            parts = [
                fields[n] if fields[n].kind != "text" else Field(n, "categorical") for n in names
            ]
            features.append(Field(":".join(names), "cross", parts=tuple(parts)))
        roles = self._roles
        features += [Field(roles[x], x, fields[roles[x]].unit) for x in OFFSETS if x in roles]
        return InferredSchema(
            self.columns,
            features,
            None if self._target is None else fields[self._target],
            None if weight is None else Field(weight, "numeric", fields[weight].unit),
            frozenset(self.columns).difference(self._stated),
            self._ignored,
            self._split(),
            self._options,
        )

    def _split(self) -> Field | None:
        if name := self._roles.get("group"):
            return Field(name, "categorical")
        if not (name := self._roles.get("time")):
            return None
        field = self._fields[name]
        return field if field.kind in ("date", "numeric") else Field(name, "date")


def _one(table: Table, given: str | int | None, role: str) -> str | None:
    if given is None:
        return None
    names = table.resolve(str(given), f"--{role}")
    if names[1:]:
        raise InputError(f"--{role} names {len(names)} columns, {listed(names)}. Name one.")
    return names[0]


def _present(table: Table, given: str) -> list[str]:
    """The columns that --ignore names, one of which may be in a later file only."""
    return [given] if table.only_later(given) else table.resolve(given, "--ignore")


def _stated_kinds(table: Table, data: Dataset) -> dict[str, str]:
    stated: dict[str, str] = {}
    for kind in _KINDS:
        for given in as_list(getattr(data, kind)):
            for name in table.resolve(given, f"--{kind}"):
                if stated.setdefault(name, kind) != kind:
                    raise InputError(
                        f"{quoted(name)} is in both --{stated[name]} and --{kind}. Choose one."
                    )
    return stated


def _crossed(table: Table, given: str, target: str | None) -> list[str]:
    names = [name for part in given.split(":") for name in table.resolve(part, "--cross")]
    if len(set(names)) < 2 or target in names:
        raise InputError(
            f"--cross {given} must join two or more columns, as in a:b, and not the target."
        )
    return names


def _guess(name: str, sample: ColumnSample, patterns: Counter[str], stated: str | None) -> Field:
    """The field for a column, from its sample and the counts of that sample's digit patterns."""
    kind = stated or _kind_by_type(sample.type) or _kind_of(sample, patterns)
    if kind == "date":
        offsets = sorted({each for each in map(utc_offset, sample.values) if each is not None})
        return Field(name, kind, getattr(sample.type, "tz", None) or "", utc_offsets=tuple(offsets))
    units = _units(patterns) if kind in ("numeric", "bin") else set()
    named = units - {""}
    # Beside bare numbers, a sign is still a unit, but letters may be a factor, as in 5k.
    has_unit = len(named) == 1 and ("" not in units or named <= _SIGNS)
    return Field(name, kind, min(named) if has_unit else "")


def _units(patterns: Counter[str]) -> set[str]:
    return {found.unit for found in map(_quantity, patterns) if found}


def _kind_by_type(kind: pa.DataType) -> str | None:
    if pa.types.is_dictionary(kind) and is_number_type(kind.value_type):
        return "categorical"
    return "date" if is_date_type(kind) else "numeric" if pa.types.is_floating(kind) else None


def _kind_of(sample: ColumnSample, patterns: Counter[str]) -> str:
    def most_fit(fits: Callable[[str], object]) -> bool:
        invalid = itertools.accumulate(0 if fits(each) else n for each, n in patterns.items())
        return all(VALID_PER_INVALID * count <= len(sample.values) - count for count in invalid)

    if most_fit(_quantity):
        units, count = _units(patterns), sum(n for each, n in patterns.items() if _quantity(each))
        # Many numbers in a few units are quantities; a few, such as 2B and 4B, are names.
        with_units = len(units) <= 3 and (count >= 20 or units <= {"", *_SIGNS})
        if with_units or most_fit(lambda each: (found := _quantity(each)) and not found.unit):
            has_codes = any(CODE.fullmatch(each) or _MASKED.fullmatch(each) for each in patterns)
            return "categorical" if has_codes else "numeric"
    if most_fit(_match_date):
        return "date"
    has_many = sample.is_full or len(sample.values) > MOST_NAMED_TIMES
    if (
        has_many
        and all(map(match_time, patterns))
        and hours_of_day(pa.array(sample.values)).min() >= 0
    ):
        return "time"
    words = sum(n * len(each[:100].split()) for each, n in patterns.items()) / len(sample.values)
    is_text = words >= TEXT_WORDS and sample.distinct_share() >= TEXT_DISTINCT_SHARE
    return "text" if is_text else "categorical"


def _target(name: str, sample: ColumnSample, patterns: Counter[str], stated: str | None) -> Field:
    """The field for the target. A few values are classes, unless all are plain numbers."""
    guessed = _guess(name, sample, patterns, stated)
    has_many = sample.is_full or len(sample.values) > MOST_NAMED_AMOUNTS
    has_many = has_many or pa.types.is_floating(sample.type)
    if stated or (guessed.kind == "numeric" and has_many):
        return guessed
    numeric = all(each and not each.unit for each in map(_quantity, patterns))
    has_codes = any(map(CODE.fullmatch, patterns))
    return Field(name, "numeric" if numeric and not has_codes else "categorical")

"""What kind each column is, from the user's options or else from its first values."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from snugfit.data.dataset import Dataset, as_list
from snugfit.data.encoding import texts
from snugfit.data.encoding.schema import CellRules, Field
from snugfit.data.encoding.values import CODE, is_number_type, is_time_type, unreadable_type
from snugfit.data.names import listed, quoted
from snugfit.data.tables.dates import date_fields
from snugfit.data.tables.numbers import quantity
from snugfit.data.tables.table import Batch, Table
from snugfit.errors import InputError
from snugfit.runtime.job import Job

SAMPLE_ROWS = 10_000
SAMPLE_VALUES = 500  # distinct ones, for each column
SAMPLE_CELLS = 200_000  # over all columns, which shrinks both of the above for a wide table
# With this many distinct numbers or dates for each other value, the others are faults to report.
MOST_NAMED_AMOUNTS = 20  # labels such as "$10" that are still taken for classes
STRAY_RATIO = 4
TEXT_WORDS, TEXT_DISTINCT_SHARE = 3, 0.2
_SIGNS = set("$€£¥₹%")
_KINDS = ("categorical", "numeric", "text", "date", "bin")


@dataclass
class Fields:
    features: list[Field]
    target: Field | None
    weight: Field | None
    guessed: set[str]  # the columns whose kind the user did not give
    ignored: list[str]


def choose_fields(table: Table, data: Dataset, rules: CellRules, job: Job) -> Fields:
    target, weight = (_one(table, getattr(data, role), role) for role in ("target", "weight"))
    ignored = [name for given in as_list(data.ignore) for name in _present(table, given)]
    stated = _stated_kinds(table, data)
    crosses = [
        _crossed(table, each, target) for given in as_list(data.cross) for each in given.split(",")
    ]
    if target is not None and (target == weight or stated.get(target) in ("text", "date", "bin")):
        raise InputError(f"{quoted(target)} is the target, and cannot take another role.")
    plain = [name for name in table.columns if name not in (target, weight, *ignored)]
    used = list(
        dict.fromkeys([*plain, *(n for c in crosses for n in c), *filter(None, [target, weight])])
    )
    if not plain and not crosses:
        raise InputError(f"{table.name} has no column to learn from, only {listed(table.columns)}.")
    table.require(used, "which the first file has")
    table.refuse_others([*table.columns, *ignored])
    samples = _sample(table, used, rules, job)
    fields = {name: _guess(name, samples[name], stated.get(name)) for name in used}
    features = [fields[name] for name in plain]
    for names in crosses:
        parts = [fields[n] if fields[n].kind != "text" else Field(n, "categorical") for n in names]
        features.append(Field(":".join(names), "cross", parts=parts))
    return Fields(
        features,
        None if target is None else _target(target, samples[target], stated.get(target)),
        None if weight is None else Field(weight, "numeric", fields[weight].unit),
        set(used) - set(stated),
        ignored,
    )


def _one(table: Table, given: str | int | None, role: str) -> str | None:
    if given is None:
        return None
    names = table.resolve(str(given), f"--{role}")
    if names[1:]:
        raise InputError(f"--{role} names {len(names)} columns, {listed(names)}. Name one.")
    return names[0]


def _present(table: Table, given: str) -> list[str]:
    """A column to ignore may be one that only a later file has."""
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


@dataclass
class _Sample:
    typed: str | None = None  # the kind that the file's own type for the column implies
    distinct: dict[str, None] = field(default_factory=dict)  # the first few, in order
    distinct_share: float = 0.0
    zone: str = ""


def _sample(table: Table, names: list[str], rules: CellRules, job: Job) -> dict[str, _Sample]:
    """The first rows' values. A column that is empty there is followed until it has some."""
    samples, seen = {name: _Sample() for name in names}, 0
    most_values = max(20, min(SAMPLE_VALUES, SAMPLE_CELLS // len(names)))
    rows = SAMPLE_ROWS * most_values // SAMPLE_VALUES
    with closing(table.map(lambda batch: batch, names, job, most_threads=1)) as batches:
        for batch in batches:
            for name, sample in samples.items():
                if not sample.distinct or (seen < rows and len(sample.distinct) < most_values):
                    _extend(sample, batch, name, rules, rows - seen, most_values)
            seen += batch.size
            if seen >= rows and all(sample.distinct for sample in samples.values()):
                break
    if not seen:
        raise InputError(
            f"{table.name} has a header and no rows. Check that it is whole, and not filtered away."
        )
    return samples


def _extend(
    sample: _Sample, batch: Batch, name: str, rules: CellRules, rows: int, most: int
) -> None:
    cells = batch.cells[name]
    try:
        present = texts.with_nulls(cells, rules).drop_null()[
            : rows if sample.distinct else SAMPLE_ROWS
        ]
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise unreadable_type(batch, name) from None
    if not len(present):
        return
    distinct = pc.unique(present)
    if not sample.distinct:
        sample.distinct_share = len(distinct) / len(present)
        if pa.types.is_dictionary(cells.type) and is_number_type(cells.type.value_type):
            sample.typed = "categorical"
        elif is_time_type(cells.type):
            sample.typed, sample.zone = "date", getattr(cells.type, "tz", None) or ""
        elif pa.types.is_floating(cells.type):
            sample.typed = "numeric"
    shortened = pc.utf8_slice_codeunits(distinct[:most], 0, 100)
    sample.distinct |= dict.fromkeys(shortened.to_pylist())


def _guess(name: str, sample: _Sample, stated: str | None) -> Field:
    values = list(sample.distinct)
    units = Counter(found.unit for found in map(quantity, values) if found)
    named = units.keys() - {""}
    # Beside bare numbers, a sign is still a unit, but letters may be a factor, as in 5k.
    unit = min(named) if len(named) == 1 and ("" not in units or named <= _SIGNS) else ""
    kind = stated or sample.typed or _kind_of(values, units, sample.distinct_share)
    return Field(name, kind, {"numeric": unit, "bin": unit, "date": sample.zone}.get(kind, ""))


def _kind_of(values: list[str], units: Counter[str], distinct_share: float) -> str:
    def prevail(count: int) -> bool:
        return count > 0 and count >= STRAY_RATIO * (len(values) - count)

    # Many numbers in a few units are quantities; a few, such as 2B and 4B, are names.
    with_units = len(units) <= 3 and units.total() >= (20 if units.keys() - {"", *_SIGNS} else 1)
    if prevail(units.total() if with_units else units[""]):
        return "categorical" if any(map(CODE.fullmatch, values)) else "numeric"
    if prevail(sum(bool(date_fields(value)) for value in values)):
        return "date"
    words = sum(len(value.split()) for value in values) / max(1, len(values))
    is_text = words >= TEXT_WORDS and distinct_share >= TEXT_DISTINCT_SHARE
    return "text" if is_text else "categorical"


def _target(name: str, sample: _Sample, stated: str | None) -> Field:
    """A few values are classes unless all are plain numbers. Many are read as any column's are."""
    guessed = _guess(name, sample, stated)
    if stated or (guessed.kind == "numeric" and len(sample.distinct) > MOST_NAMED_AMOUNTS):
        return guessed
    found = list(map(quantity, sample.distinct))
    numeric = all(each and not each.unit for each in found)
    plain = numeric and not any(map(CODE.fullmatch, sample.distinct))
    return Field(name, "numeric" if plain else "categorical")

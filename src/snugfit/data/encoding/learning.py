"""Learning an encoding in one pass over a table."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from snugfit.data.dataset import Dataset, as_list
from snugfit.data.encoding.guessing import Fields, choose_fields
from snugfit.data.encoding.keys import Tokens
from snugfit.data.encoding.profiles import LEAST_ROWS_TO_FLAG, LevelProfile, Profile, profile_for
from snugfit.data.encoding.rows import ReadRows, RowReader
from snugfit.data.encoding.schema import CellRules, Encoding, Field, Target
from snugfit.data.encoding.texts import DEFAULT_MISSING
from snugfit.data.encoding.values import option, refuse_codes
from snugfit.data.labels import MAX_DISTINCT, Label, LabelCensus
from snugfit.data.names import quoted
from snugfit.data.tables.dialect import Expected
from snugfit.data.tables.spelling import Spelling
from snugfit.data.tables.table import Table
from snugfit.errors import InputError
from snugfit.runtime.job import Job

BUCKETS_PER_LEVEL = 8
MOST_BUCKETS = 2**22  # over all hashed columns. Fixed: the limit never changes the encoding


@dataclass
class Survey:
    """All that was learned about a table."""

    fields: Fields
    rules: CellRules
    profiles: list[Profile]
    labels: "LabelProfile"
    rows: int = 0
    spelling: Spelling = Spelling()  # noqa: RUF009  # immutable
    headerless_width: int | None = None

    def merge(self, later: "Survey") -> None:
        ours, theirs = (list(each.labels.census.counts)[:1] for each in (self, later))
        for profile, other in zip(self.profiles, later.profiles, strict=True):
            profile.merge(other, swapped=bool(ours) and ours != theirs)
        self.labels.merge(later.labels, self.fields.target)
        self.rows += later.rows

    def encoders(self) -> list[Any]:
        """Short of buckets, columns get them by the root of their levels, for the fewest clashes.

        Those with the fewest levels come first, and what they cannot use goes to the others.
        """
        levels = [profile.hashed_levels for profile in self.profiles]
        per_level, left = [float(BUCKETS_PER_LEVEL)] * len(levels), float(MOST_BUCKETS)
        roots = sum(map(math.sqrt, levels))
        for place in sorted(np.flatnonzero(levels).tolist(), key=levels.__getitem__):
            root = math.sqrt(levels[place])
            per_level[place] = min(BUCKETS_PER_LEVEL, left / roots / root)
            left, roots = left - per_level[place] * levels[place], roots - root
        return [each.encoder(share) for each, share in zip(self.profiles, per_level, strict=True)]

    def encoding(self) -> Encoding:
        assert self.fields.target is not None
        return Encoding(
            self.fields.features,
            self.encoders(),
            self.labels.target(self.fields.target),
            self.rules,
            self.spelling.decimal,
            self.spelling.day_first,
            self.headerless_width,
        )

    def warnings(self) -> list[str]:
        found = []
        for field, profile in zip(self.fields.features, self.profiles, strict=True):
            if self.rows < LEAST_ROWS_TO_FLAG or field.parts:
                continue
            name, remedy = quoted(field.name), option("--ignore", field.name)
            if profile.looks_like_id:
                found.append(f"Column {name} looks like a row id. If it is one, pass {remedy}.")
            elif profile.gives_away_target and len(self.labels.census.counts) == 2:
                found.append(
                    f"Column {name} alone tells every row's class, like a copy of the target. "
                    f"Unless it is known before the outcome, pass {remedy}."
                )
        return found


class LabelProfile:
    def __init__(self) -> None:
        self.census = LabelCensus()  # of numbers, or of the keys of words
        self._words = LevelProfile(most_levels=MAX_DISTINCT)
        self._booleans = False

    def add(self, rows: ReadRows, column: str) -> Any:
        """Returns 0 for the rows that have the first label seen, and 1 for the rest."""
        labels = rows.labels
        if isinstance(labels, Tokens):
            self._booleans = pa.types.is_boolean(rows.batch.cells[column].type)
            self._words.add(labels, None)
            if self._words.overflow:
                raise InputError(f"{rows.batch.place(0)} on: the {_too_many_labels(column)}")
            labels = labels.keys
        assert labels is not None
        self.census.add(labels, rows.batch.place)
        return (labels != next(iter(self.census.counts))).view(np.uint8)

    def merge(self, later: "LabelProfile", field: Field | None) -> None:
        self.census.merge(later.census)
        self._words.merge(later._words, swapped=False)
        self._booleans |= later._booleans
        if field and self._words.overflow:
            raise InputError(f"The {_too_many_labels(field.name)}")

    def target(self, field: Field) -> Target:
        keys, words = self._words.sorted_levels()
        labels: list[Label] = [word == "true" for word in words] if self._booleans else [*words]
        return Target(field, keys, labels)

    def named_census(self, field: Field) -> LabelCensus:
        target = self.target(field)
        return self.census.renamed(dict(zip(target.keys, target.labels, strict=True)))


def _too_many_labels(column: str) -> str:
    return f"target {quoted(column)} has over {MAX_DISTINCT} distinct labels. Check --target."


def open_table(data: Dataset) -> Table:
    target = "" if data.target is None else str(data.target).strip()
    position = int(target) if target.isascii() and target.isdigit() else None
    return Table(data, Expected([target] if target and position is None else [], position))


# Yields a function's result for each part of a table, in order.
ByParts = Callable[[Table, Callable[[Table, Job], Survey]], Iterator[Survey]]


def survey(table: Table, data: Dataset, job: Job, by_parts: ByParts | None = None) -> Survey:
    rules = CellRules(missing_markers(DEFAULT_MISSING, data), bool(data.keep_case))
    job.progress.stage(f"Surveying {table.name}")
    if not table.has_header:
        table.number_columns(table.width, None)
    work = partial(_profiled, choose_fields(table, data, rules, job), rules, data.skip_unlabelled)
    parts = by_parts(table, work) if by_parts else iter([work(table, job)])
    result = next(parts)
    for later in parts:
        result.merge(later)
    if not result.rows:
        raise InputError(f"{table.name} has no row with a label. Check --target.")
    result.spelling = Spelling(table.decimal, table.day_first)
    result.headerless_width = None if table.has_header else table.width
    return result


def _profiled(
    fields: Fields, rules: CellRules, skip_unlabelled: bool, table: Table, job: Job
) -> Survey:
    result = Survey(fields, rules, list(map(profile_for, fields.features)), LabelProfile())

    def read(rows: ReadRows) -> tuple[ReadRows, list[Any]]:
        values = list(map(rows.read, fields.features))
        for field, numbers in zip(fields.features, values, strict=True):
            if field.kind == "numeric" and field.name in fields.guessed:
                refuse_codes(field, rows.batch, numbers)
        return rows, values

    reader = RowReader(rules, fields.target, fields.weight, skip_unlabelled, learning=True)
    with closing(reader.map(read, table, fields.features, job)) as batches:
        for rows, values in batches:
            classes = result.labels.add(rows, fields.target.name) if fields.target else None
            for profile, read_values in zip(result.profiles, values, strict=True):
                profile.add(read_values, classes)
            result.rows += rows.batch.size
    return result


def missing_markers(known: list[str], data: Dataset) -> list[str]:
    return list(dict.fromkeys([*known, *(each.strip().lower() for each in as_list(data.missing))]))

"""Learning an encoding in one pass over a table."""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np

from snugfit.data import skipped
from snugfit.data.dataset import Dataset
from snugfit.data.encoding.inference import InferredSchema, SchemaInferrer
from snugfit.data.encoding.label_profile import LabelProfile
from snugfit.data.encoding.missing import literal_words, rules_to_learn
from snugfit.data.encoding.ngrams import growth_of
from snugfit.data.encoding.profiles import FeatureProfiler, FieldProfile
from snugfit.data.encoding.rows import ParsedRows, RowReader
from snugfit.data.encoding.schema import OFFSETS, Baseline, Encoding, Field, Target
from snugfit.data.encoding.values import ReadingOptions, option
from snugfit.data.names import quoted
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.batches import BatchPipeline
from snugfit.data.tables.header import HeaderHints
from snugfit.data.tables.table import Table
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

BUCKETS_PER_LEVEL = 8
MOST_BUCKETS = 2**22  # over all hashed columns. Fixed: the limit never changes the encoding
LEAST_ROWS_TO_FLAG = 50
_MOST_FLAGGED = 10
_OF_A_DATE = re.compile(r"date|datum|day|time|(^|[ _])(at|on|ts|dt)$", re.IGNORECASE)


class TableProfile:
    """The statistics of a table's features and labels, from which its encoding is made."""

    def __init__(self, fields: InferredSchema, data: Dataset) -> None:
        self.fields, self.rules = fields, rules_to_learn(data)
        self._literal, self._skips = literal_words(self.rules, data), data.skip_unlabelled
        self.profile = FeatureProfiler(
            len(fields.features), fields.options.has_ngrams, data.max_levels
        )
        self.labels = LabelProfile()
        self.skipped = Counter[str]()

    @property
    def reading(self) -> ReadingOptions:
        return ReadingOptions(
            self.fields.columns, self.rules, True, self._literal, self.fields.guessed
        )

    def reader(self) -> RowReader:
        fields = self.fields
        target = Target(fields.target, [], []) if fields.target else None
        return RowReader(
            fields.features, target, fields.weight, fields.split, self.reading, self._skips
        )

    def add(self, rows: ParsedRows, reader: RowReader, given: Array | None = None) -> Array:
        """Count a batch, and return its keys' codes. `given` has all the labels, if apart."""
        size, labels = rows.batch.size, rows.labels
        if given is not None and len(own := given[self.profile.rows :][:size]) == size:
            labels = own
        classes = np.zeros(size, np.uint8)
        if labels is not None:
            classes = self.labels.add(labels, rows.batch, reader.target)
        return self.profile.add(rows, classes)

    def merge(self, later: "TableProfile") -> None:
        ours, theirs = (list(each.labels.seen.counts)[:1] for each in (self, later))
        self.profile.merge(later.profile, swapped=bool(ours) and ours != theirs)
        self.labels.merge(later.labels, self.fields.target)
        self.skipped += later.skipped

    @cached_property
    def columns(self) -> list[FieldProfile]:
        return list(self.profile.columns(self.fields.features))

    def encoders(self) -> list[Any]:
        """Each field's encoder. Hashed fields share a fixed number of buckets.

        Short of those, they get them by the root of their levels, for the fewest collisions. Those
        with the fewest levels come first, and what they cannot use goes to the others.
        """
        levels = [column.hashed_levels for column in self.columns]
        per_level, left = [float(BUCKETS_PER_LEVEL)] * len(levels), float(MOST_BUCKETS)
        roots = sum(map(math.sqrt, levels))
        for place in sorted(np.flatnonzero(levels).tolist(), key=levels.__getitem__):
            root = math.sqrt(levels[place])
            per_level[place] = min(BUCKETS_PER_LEVEL, left / roots / root)
            left, roots = left - per_level[place] * levels[place], roots - root
        return [each.encoder(share) for each, share in zip(self.columns, per_level, strict=True)]

    def encoding(self, table: Table, target: Target | None = None) -> Encoding:
        """The encoding that was learned. `target` is for labels that are not in the table."""
        rows = self.profile.rows
        return Encoding(
            self.fields.features,
            self.encoders(),
            target or self.labels.target(self.fields.target),  # type: ignore[arg-type]
            self.rules,
            table.decimal,
            table.day_first,
            None if table.has_header else table.width,
            table.dialect,
            self.fields.weight,
            [
                Baseline(rows, x.missing / rows, min(1.0, x.single_levels / rows), x.range)
                for x in self.columns
            ],
            self.fields.options.pairs,
            self.fields.split,
        )

    def warnings(self) -> list[str]:
        found = list(filter(None, map(self._warning, self.fields.features, self.columns)))
        if more := len(found[_MOST_FLAGGED:]):
            found[_MOST_FLAGGED:] = [f"{more:,} more columns look like ids, leaks or dates."]
        return found

    def _warning(self, field: Field, column: FieldProfile) -> str | None:
        name = field.name
        if column.may_be_timestamps and name in self.fields.guessed and _OF_A_DATE.search(name):
            remedy = option("--date", name)
            return f"Column {quoted(name)} is read as numbers. If they are dates, pass {remedy}."
        if self.profile.rows < LEAST_ROWS_TO_FLAG or field.parts or field.kind in OFFSETS:
            return None
        if column.looks_like_id and not (self.fields.split and self.fields.split.name == name):
            remedy = option("--ignore", name)
            return f"Column {quoted(name)} looks like a row id. If it is one, pass {remedy}."
        if column.leaks_target and len(self.labels.seen.counts) == 2:
            return (
                f"Column {quoted(name)} alone tells every row's class, like a copy of the target. "
                f"Unless it is known before the outcome, pass {option('--ignore', name)}."
            )
        return None


def open_table(data: Dataset) -> Table:
    target = "" if data.target is None else str(data.target).strip()
    position = int(target) if target.isascii() and target.isdigit() else None
    table = Table(data, HeaderHints([target] if target and position is None else [], position))
    if not table.has_header:
        table.number_columns(table.width, None)
    return table


def profile_table(
    table: Table,
    data: Dataset,
    job: Job,
    keep: Callable[[TableProfile, ParsedRows, Array], None] | None = None,
    given: Array | None = None,
) -> TableProfile:
    """Read the table once. `keep` is told of each batch and of the codes of its keys."""
    inferrer = SchemaInferrer(table, data, rules_to_learn(data))
    found = TableProfile(inferrer.fields(), data)
    job.progress.stage(f"Reading {table.name}")

    def read(reader: RowReader, batch: Batch) -> ParsedRows | Batch | None:
        return batch if inferrer.sampler.has_first_value(batch) else reader.read(table.dated(batch))

    with closing(BatchPipeline.of(table, inferrer.columns, job)) as batches:
        has_first_value = True
        while has_first_value:
            inferrer.look_at(batches)
            found.fields, has_first_value = inferrer.fields(), False
            batches.growth = growth_of(found.fields.features)
            if inferrer.sampler.is_done:
                found.fields.options.check(found.fields.features)
            found.labels.require_kind(found.fields.target)
            with closing(batches.map(partial(read, reader := found.reader()))) as results:
                for rows in filter(None, results):
                    if isinstance(rows, Batch):
                        has_first_value = True
                        break
                    batches.make_room(found.profile.growth_bytes(rows.values))
                    codes = found.add(rows, reader, given)
                    if keep:
                        keep(found, rows, codes)
        found.skipped = batches.skipped
    return _checked(found, table)


# Yields a function's result for each part of a table, in order.
ByParts = Callable[[Table, Callable[[Table, Job], TableProfile]], Iterator[TableProfile]]


def profile_by_parts(table: Table, data: Dataset, job: Job, by_parts: ByParts) -> TableProfile:
    """Profile each partition of a table and merge the results. All must share one schema."""
    inferrer = SchemaInferrer(table, data, rules_to_learn(data))
    job.progress.stage(f"Profiling {table.name}")
    with closing(BatchPipeline.of(table, inferrer.columns, job)) as batches:
        has_first_value = True
        while has_first_value:
            inferrer.look_at(batches)
            with closing(batches.map(inferrer.sampler.has_first_value)) as news:
                has_first_value = not inferrer.sampler.is_done and any(news)
    found = TableProfile(inferrer.fields(), data)
    for later in by_parts(table, partial(_of_part, TableProfile(inferrer.fields(), data))):
        found.merge(later)
    return _checked(found, table)


def _of_part(empty: TableProfile, table: Table, job: Job) -> TableProfile:
    reader = (found := copy.deepcopy(empty)).reader()
    with (
        closing(BatchPipeline.of(table, found.fields.columns, job)) as batches,
        closing(batches.map(reader.read)) as results,
    ):
        batches.growth = growth_of(found.fields.features)
        for rows in filter(None, results):
            batches.make_room(found.profile.growth_bytes(rows.values))
            found.add(rows, reader)
        found.skipped = batches.skipped
    return found


def _checked(found: TableProfile, table: Table) -> TableProfile:
    if found.profile.rows:
        found.fields.options.check(found.fields.features)
        return found
    if found.skipped[skipped.UNLABELLED]:
        raise InputError(f"{table.name} has no row with a label. Check --target.")
    raise InputError(
        f"{table.name} has a header and no rows. Check that it is whole, and not filtered away."
    )

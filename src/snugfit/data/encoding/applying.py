"""Reading a table by an encoding that is known: a model's, or one that all workers share."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from snugfit.data.dataset import Dataset, as_list, share_of
from snugfit.data.encoding.assembly import RowEncoder
from snugfit.data.encoding.keys import Tokens, places_among
from snugfit.data.encoding.mismatches import MismatchChecker
from snugfit.data.encoding.missing import literal_words, rules_for
from snugfit.data.encoding.new_levels import NewLevels
from snugfit.data.encoding.ngrams import growth_of
from snugfit.data.encoding.rows import ParsedRows, RowReader
from snugfit.data.encoding.schema import Encoding, Field, Target
from snugfit.data.encoding.values import ReadingOptions, option
from snugfit.data.labels import show_label
from snugfit.data.names import listed
from snugfit.data.source import Block
from snugfit.data.tables.batch import Batch
from snugfit.data.tables.batches import BatchPipeline
from snugfit.data.tables.cell_format import CellFormat
from snugfit.data.tables.header import HeaderHints
from snugfit.data.tables.table import Table
from snugfit.errors import InputError, NoRowsError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result


@dataclasses.dataclass
class Conversion:
    """One pass that encodes a table's rows by a known encoding, with their labels and weights."""

    encoding: Encoding
    target: Target | None
    weight: Field | None
    split: Field | None
    reading: ReadingOptions
    skip_unlabelled: bool
    new_levels: NewLevels | None = None  # gives features to levels that the encoding lacks
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)  # once it has run
    warnings: list[str] = dataclasses.field(default_factory=list)

    def map(
        self, finish: Callable[[Batch, Block], Result], table: Table, job: Job
    ) -> Generator[Result]:
        """Yield `finish` of each batch and its encoded rows, in order."""
        encoding, columns = self.encoding, self.reading.columns
        job.budget.require(encoding.working_bytes, "the table's levels", later=job.later_bytes)
        roles = self.target, self.weight, self.split
        reader = RowReader(encoding.fields, *roles, self.reading, self.skip_unlabelled)
        encoder, mismatches = RowEncoder(encoding), MismatchChecker(encoding, columns)

        def encode(batch: Batch) -> Iterable[Result]:
            if not (rows := reader.read(batch)):
                return []
            keyed = encoder.features_of(Tokens.of_matrix(rows.values.keys, encoder.kinds.keys))
            if not self.reading.learning:
                mismatches.check(rows.batch)
            # New levels are numbered in the order of the rows, and so by the caller's thread.
            results = finished(rows, keyed.reshape(rows.values.keys.shape))
            return results if self.new_levels else list(results)

        def finished(rows: ParsedRows, keyed: Array) -> Iterator[Result]:
            batch, values, labels, weights, split_keys, names, _ = rows
            if self.new_levels:
                self.new_levels.number(values.keys, values.kinds.keys, names, keyed)
            labels = self._numbered(labels, batch, reader)
            yield finish(batch, Block(encoder.rows(values, keyed), labels, weights, split_keys))

        job.progress.stage(f"Encoding {table.name}")
        has_rows = False
        with (
            closing(BatchPipeline.of(table, columns, job)) as batches,
            closing(batches.map(encode)) as results,
        ):
            batches.growth = growth_of(encoding.fields)
            for found in results:
                has_rows |= bool(found)
                yield from found
        if not has_rows:
            raise NoRowsError(
                f"{table.name} has no rows to read. Check that it was written to its end."
            )
        self.skipped = batches.skipped
        self.warnings = [*self.warnings, *mismatches.warnings.values()]

    def _numbered(self, labels: Any, batch: Batch, reader: RowReader) -> Any:
        """Labels that are words, as their places among the classes."""
        if not self.target or not reader.target or self.target.field.kind == "numeric":
            return labels
        places = places_among(self.target.keys, labels)
        if (places < 0).any():
            classes = listed(list(map(show_label, self.target.labels)))
            complaint = (
                f"which is not one of the model's classes, {classes}. Label the rows as in training"
            )
            raise reader.target.error(batch, 0, int(places.argmin()), complaint)
        return places


def conversion_for_model(
    data: Dataset, encoding: Encoding, labelled: bool
) -> tuple[Table, Conversion]:
    table, field = table_for_model(data, encoding, labelled), encoding.target.field
    if data.target is not None and (labelled or table.has(str(data.target))):
        field = dataclasses.replace(field, name=table.resolve(str(data.target), "--target")[0])
    table.require(encoding.columns, "which the model needs")
    if labelled and not field.name:
        raise InputError(
            "The model was fitted with a separate y, so it does not know which column has the "
            "labels. Pass them as y, or name their column with --target (in Python, Dataset's "
            "target)."
        )
    if labelled:
        table.require([field.name], "which holds the labels")
    target = weight = None
    if labelled or (data.skip_unlabelled and field.name and table.has(field.name)):
        target = dataclasses.replace(encoding.target, field=field)
    if labelled and data.weight is not None:
        name = table.resolve(str(data.weight), "--weight")[0]
        table.require([name], "which --weight names")
        weight = Field(name, "numeric", encoding.weight.unit if encoding.weight else "")
    split = _split_field(data, table, encoding) if share_of(data) else None
    others = [each.name for each in (target and field, weight, split) if each]
    rules = rules_for(encoding.rules.missing, data, encoding.rules.keep_case)
    columns = list(dict.fromkeys([*encoding.columns, *others]))
    reading = ReadingOptions(columns, rules, False, literal_words(rules, data))
    conversion = Conversion(encoding, target, weight, split, reading, data.skip_unlabelled)
    if labelled and not weight and encoding.weight and table.has(encoding.weight.name):
        conversion.warnings.append(
            "The rows count equally, though the model was trained with weights. To use those of "
            f"{table.name}, pass {option('--weight', encoding.weight.name)}."
        )
    return table, conversion


def _split_field(data: Dataset, table: Table, encoding: Encoding) -> Field | None:
    if data.group is not None:
        return Field(table.resolve(str(data.group), "--group")[0], "categorical")
    if data.time is None:
        return None
    name = table.resolve(str(data.time), "--time")[0]
    known = (each for each in (encoding.split, *encoding.fields) if each and each.name == name)
    numbers = [x for given in as_list(data.numeric) for x in table.resolve(given, "--numeric")]
    stated = Field(name, "numeric" if name in numbers else "date")
    return next((each for each in known if each.kind in ("date", "numeric")), stated)


def table_for_model(data: Dataset, encoding: Encoding, labelled: bool) -> Table:
    target, width = encoding.target.field.name, encoding.headerless_width
    names = [] if width else [*encoding.columns, *filter(None, [target])]
    hints = HeaderHints(names, None, width, labelled, encoding.dialect)
    table = Table(data, hints, CellFormat(encoding.decimal, encoding.day_first))
    if width:
        table.number_columns(width, target)
    return table

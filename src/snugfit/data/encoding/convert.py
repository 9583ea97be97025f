"""A table to a store, by an encoding that is learned first or comes from a model."""

import dataclasses
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from snugfit.data.dataset import Dataset
from snugfit.data.encoding import texts
from snugfit.data.encoding.assembly import assemble
from snugfit.data.encoding.encoders import Entries
from snugfit.data.encoding.keys import KeyIndex, Tokens
from snugfit.data.encoding.learning import ByParts, missing_markers, open_table, survey
from snugfit.data.encoding.mismatches import Mismatches
from snugfit.data.encoding.rows import ReadRows, RowReader
from snugfit.data.encoding.schema import CellRules, Encoding
from snugfit.data.encoding.values import cell_error
from snugfit.data.labels import LabelCensus, show_label
from snugfit.data.names import listed
from snugfit.data.source import Block
from snugfit.data.store.writer import EncodedBlock, Float16RangeError, StoreWriter, encode_blocks
from snugfit.data.tables.dialect import Expected
from snugfit.data.tables.row_scanner import Syntax, last_row_end
from snugfit.data.tables.spelling import Spelling
from snugfit.data.tables.table import Table
from snugfit.errors import InputError, NoRowsError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job


def load_kernels(job: Job) -> None:
    with job.loading_kernels():
        last_row_end(b"\n", Syntax(0, True, True))
        tokens = texts.words(pa.array(["a"]), CellRules([""], keep_case=False))
        assemble(1, [(0, Entries(KeyIndex(tokens.keys).places(tokens.keys)))])


class Conversion(NamedTuple):
    encoding: Encoding
    reader: RowReader
    float16: bool
    labelled: bool

    def write(self, table: Table, out: StoreWriter, job: Job) -> None:
        _write(table, self.encoding, self.reader, self.float16, out, job)
        if table.blank_rows and not self.labelled:
            warning = f"warning: {table.blank_rows:,} rows of empty cells get no prediction."
            job.progress.note(warning)


def conversion_for_fit(
    data: Dataset, job: Job, by_parts: ByParts | None = None
) -> tuple[Table, Conversion]:
    table = open_table(data)
    if data.target is None:
        raise InputError(
            f"{table.name} is a table, so name its column of labels with --target (in Python, "
            f"Dataset's target). Its columns are {listed(table.columns)}."
        )
    found = survey(table, data, job, by_parts)
    for warning in found.warnings():
        job.progress.note(f"warning: {warning}")
    encoding, fields = found.encoding(), found.fields
    reader = RowReader(
        encoding.rules, fields.target, fields.weight, data.skip_unlabelled, learning=True
    )
    return table, Conversion(encoding, reader, data.float16, labelled=True)


def conversion_for_model(
    data: Dataset, encoding: Encoding, labelled: bool
) -> tuple[Table, Conversion]:
    table, target = table_for_model(data, encoding, labelled), encoding.target.field
    if data.target is not None and (labelled or table.has(str(data.target))):
        target = dataclasses.replace(target, name=table.resolve(str(data.target), "--target")[0])
    table.require(encoding.columns, "which the model needs")
    if labelled:
        table.require([target.name], "which holds the labels")
    reads_target = labelled or (data.skip_unlabelled and table.has(target.name))
    rules = CellRules(missing_markers(encoding.rules.missing, data), encoding.rules.keep_case)
    reader = RowReader(
        rules, target if reads_target else None, None, data.skip_unlabelled, learning=False
    )
    return table, Conversion(encoding, reader, data.float16, labelled)


def table_for_model(data: Dataset, encoding: Encoding, labelled: bool) -> Table:
    target, spelling = encoding.target.field.name, Spelling(encoding.decimal, encoding.day_first)
    if encoding.headerless_width is None:
        return Table(data, Expected([*encoding.columns, target], labelled=labelled), spelling)
    table = Table(data, Expected([], headerless=True, labelled=labelled), spelling)
    table.number_columns(encoding.headerless_width, target)
    return table


def _write(
    table: Table, encoding: Encoding, reader: RowReader, float16: bool, out: StoreWriter, job: Job
) -> None:
    target = encoding.target
    job.budget.require(encoding.working_bytes, "the table's levels", later=table.least_bytes)
    watch = None if reader.learning else Mismatches(encoding)
    label_index = KeyIndex(np.array(target.keys, np.uint64))

    def label_numbers(rows: ReadRows) -> Array | None:
        if not isinstance(rows.labels, Tokens):
            return rows.labels
        places = label_index.places(rows.labels.keys)
        if reader.target and (places < 0).any():
            classes = listed(list(map(show_label, target.labels)))
            complaint = (
                f"which is not one of the model's classes, {classes}. Label the rows as in training"
            )
            raise cell_error(rows.batch, reader.target.name, int(places.argmin()), complaint)
        return places

    def encode(rows: ReadRows) -> tuple[list[EncodedBlock], Array | None, ReadRows]:
        fields = zip(encoding.fields, encoding.encoders, encoding.starts, strict=False)
        entries = [
            (start, each)
            for field, encoder, start in fields
            for each in encoder.encode(rows.read(field))
        ]
        if watch:
            watch.check(rows.batch, entries)
        labels = label_numbers(rows)
        whole = Block(assemble(rows.batch.size, entries), labels, rows.weights)
        try:
            return encode_blocks(whole, float16=float16), labels, rows
        except Float16RangeError as error:
            raise InputError(f"{rows.batch.place(error.row)}: {error}") from None

    job.progress.stage(f"Encoding {table.name}")
    census, count = LabelCensus(), 0
    with closing(reader.map(encode, table, encoding.fields, job)) as batches:
        for blocks, labels, rows in batches:
            count += rows.batch.size
            if labels is None:
                census.first_missing = table.name
            else:
                census.add(labels, rows.batch.place)
            for block in blocks:
                out.append(block)
    if not count:
        raise NoRowsError(
            f"{table.name} has no rows to read. Check that it was written to its end."
        )
    for warning in watch.warnings(count) if watch else ():
        job.progress.note(f"warning: {warning}")
    job.budget.require(encoding.working_bytes, "the table's levels")
    out.finish(
        dense=False,
        columns=encoding.starts[-1],
        labels=census.renamed(dict(enumerate(target.labels))),
        label_names=target.labels if target.labels and reader.target else None,
        encoding=encoding,
        float16=float16,
    )

"""A table to a store, by an encoding that is learned on the way or is known."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from snugfit.data.dataset import Dataset
from snugfit.data.encoding import texts
from snugfit.data.encoding.applying import Conversion
from snugfit.data.encoding.assembly import RowEncoder, places_in, realigned
from snugfit.data.encoding.keys import places_among
from snugfit.data.encoding.learning import TableProfile, open_table, profile_table
from snugfit.data.encoding.new_levels import NewLevels
from snugfit.data.encoding.rows import ParsedRows, label_rules
from snugfit.data.encoding.schema import Encoding, Field, Target
from snugfit.data.encoding.values import ParsedFields
from snugfit.data.labels import Label, LabelCounts
from snugfit.data.names import listed
from snugfit.data.source import Block, even_blocks
from snugfit.data.spool import Spool
from snugfit.data.store.writer import EncodedBlock, Float16RangeError, StoreWriter, rounded
from snugfit.data.tables.batch import Batch, RowLocations
from snugfit.data.tables.batches import BatchPipeline, replayed
from snugfit.data.tables.table import Table
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_LEAST_WORD_BYTES = 2  # a letter and a space


class _PendingBatch(NamedTuple):
    """A parsed batch that waits in a spool until the encoding is known. Its keys are codes."""

    values: ParsedFields
    is_hashed: Array
    labels: Array | None
    weights: Array | None
    split_keys: Array | None
    place: RowLocations
    skipped: Counter[str]  # empty, as `BatchPipeline` has counted these rows already

    @property
    def size(self) -> int:
        return self.place.numbers.size


def table_to_fit(data: Dataset, given: Array | None = None) -> Table:
    table = open_table(data)
    if data.target is None and given is None:
        raise InputError(
            f"{table.name} is a table, so name its column of labels with --target (in Python, "
            f"Dataset's target). Its columns are {listed(table.columns)}."
        )
    return table


def learn_and_write(data: Dataset, out: StoreWriter, job: Job, given: Array | None = None) -> None:
    """Learn a table's encoding and write its store, reading it once by way of a spool.

    `given` are labels that are not in the table. The store does not get them.
    """
    table = table_to_fit(data, given)

    def keep(found: TableProfile, rows: ParsedRows, codes: Array) -> None:
        values, place = rows.values._replace(keys=codes), rows.batch.place
        is_hashed = found.profile.categories.levels.overflowed[values.kinds.keys]
        kept = _PendingBatch(
            values, is_hashed, rows.labels, rows.weights, rows.split_keys, place, Counter()
        )
        text_bytes = _LEAST_WORD_BYTES * sum(each.keys.size for each in values.words)
        spool.add((kept, found.profile.rows, text_bytes))

    with closing(Spool(job)) as spool:
        found = profile_table(table, data, job, keep, given)
        target = None if given is None else _target_apart(found)
        job.budget.require(found.profile.listing_bytes, "the table's levels", later=job.later_bytes)
        encoding, warnings = found.encoding(table, target), found.warnings()
        job.budget.require(encoding.working_bytes, "the table's levels", later=job.later_bytes)
        encoder, rows = RowEncoder(encoding), found.profile.rows
        tokens, codes, _ = found.profile.categories.levels.by_field()
        of_code = np.empty(codes.size, np.int32)
        of_code[codes] = encoder.features_of(tokens)
        label_counts, skipped = LabelCounts(first_missing=table.name), found.skipped
        if given is None:
            label_counts = found.labels.named_counts(encoding.target.field)
        del found, tokens, codes

        def encode(kept: _PendingBatch) -> Block:
            values, labels = realigned(kept.values, encoder.kinds), kept.labels
            is_hashed = kept.is_hashed[places_in(kept.values.kinds.keys, encoder.kinds.keys)]
            keyed = encoder.features_of_codes(values.keys, is_hashed, of_code)
            if labels is not None and encoding.target.keys:
                labels = places_among(encoding.target.keys, labels)
            block = Block(encoder.rows(values, keyed), labels, kept.weights, kept.split_keys)
            return _stored(block, kept.place, data.float16)

        job.progress.stage(f"Encoding {table.name}")
        pending = (each._replace(share_done=each.share_done / rows) for each in replayed(spool))
        with (
            closing(BatchPipeline(pending, table.name, job)) as batches,
            closing(batches.map(encode)) as blocks,
        ):
            _append(blocks, out)
    _finish(out, job, encoding, encoding.split, label_counts, data.float16, skipped, warnings)


def _target_apart(found: TableProfile) -> Target:
    """The target for labels that were given as y, in case a column of another table has them."""
    classes: list[Label] = [
        each for each in found.labels.seen.counts if isinstance(each, str | bool)
    ]
    target = Target(Field("", "categorical" if classes else "numeric"), [], sorted(classes))
    keep_case = label_rules(found.rules, target, frozenset()).keep_case
    names = [str(each) for each in target.labels]
    return dataclasses.replace(target, keys=texts.keys_of(names, keep_case=keep_case).tolist())


def write_converted(
    conversion: Conversion, float16: bool, table: Table, out: StoreWriter, job: Job
) -> None:
    label_counts = LabelCounts(first_missing=None if conversion.target else table.name)

    def finish(batch: Batch, block: Block) -> tuple[Block, RowLocations]:
        return _stored(block, batch.place, float16), batch.place

    def counted(found: Iterable[tuple[Block, RowLocations]]) -> Iterator[Block]:
        for block, place in found:
            if block.labels is not None:
                label_counts.add(block.labels, place)
            yield block

    with closing(conversion.map(finish, table, job)) as found:
        _append(counted(found), out)
    named = label_counts.renamed(dict(enumerate(conversion.encoding.target.labels)))
    facts = named, float16, conversion.skipped, conversion.warnings
    _finish(out, job, conversion.encoding, conversion.split, *facts, conversion.new_levels)


def _stored(block: Block, place: RowLocations, float16: bool) -> Block:
    try:
        return rounded(block) if float16 else block
    except Float16RangeError as error:
        raise InputError(f"{place(error.row)}: {error}") from None


def _append(batches: Iterable[Block], out: StoreWriter) -> None:
    for block in even_blocks(batches):
        out.append(EncodedBlock.of(block))


def _finish(
    out: StoreWriter,
    job: Job,
    encoding: Encoding,
    split: Field | None,
    label_counts: LabelCounts,
    float16: bool,
    skipped: Counter[str],
    warnings: list[str],
    new_levels: NewLevels | None = None,
) -> None:
    """End the store. One with new levels gets no encoding, as its model's will go on growing."""
    job.budget.require(encoding.working_bytes, "the table's levels")
    out.finish(
        dense=False,
        columns=new_levels.stored if new_levels else encoding.starts[-1],
        labels=label_counts,
        label_names=None if label_counts.first_missing else encoding.target.labels or None,
        encoding=None if new_levels else encoding,
        float16=float16,
        split_by=split.split_by if split else None,
        skipped=skipped,
        warnings=warnings,
    )

"""A table's batches as what a fit needs of each row: its fields, its label and its weight."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.encoding.keys import MISSING, Tokens
from snugfit.data.encoding.schema import CellRules, Field
from snugfit.data.encoding.values import FieldReader, cell_error
from snugfit.data.tables.table import Batch, Table
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job
from snugfit.runtime.threads import Result


class ReadRows(NamedTuple):
    batch: Batch
    labels: Array | Tokens | None
    weights: Array | None
    read: Callable[[Field], Any]


class RowReader(NamedTuple):
    rules: CellRules
    target: Field | None
    weight: Field | None
    skip_unlabelled: bool
    learning: bool

    def map(
        self, work: Callable[[ReadRows], Result], table: Table, fields: list[Field], job: Job
    ) -> Generator[Result]:
        """Yield `work` of each batch that has rows, in order."""
        reader = FieldReader(self.rules, learning=self.learning)
        # "None" is a common name for a class, and "Yes" and "yes" are always one.
        label_rules = CellRules([m for m in self.rules.missing if m != "none"], keep_case=False)
        label_reader = FieldReader(label_rules, learning=self.learning, labels=True)

        def run(batch: Batch) -> Result | None:
            batch, labels = self._labelled(batch, label_reader)
            if not batch.size:
                return None
            weights = self._weights(batch, reader)
            return work(ReadRows(batch, labels, weights, lambda field: reader.read(field, batch)))

        if any(field.kind == "text" for field in fields):
            table.expect_words()
        used = [*fields, *filter(None, [self.target, self.weight])]
        columns = dict.fromkeys(name for field in used for name in field.columns)
        return table.map(run, list(columns), job)

    def _labelled(self, batch: Batch, reader: FieldReader) -> tuple[Batch, Array | Tokens | None]:
        if not self.target:
            return batch, None
        labels = reader.read(self.target, batch)
        holes = labels.keys == MISSING if isinstance(labels, Tokens) else np.isnan(labels)
        if not holes.any():
            return batch, labels
        if not self.skip_unlabelled:
            complaint = "so the row has no label. Pass --skip-unlabelled to leave such rows out"
            raise cell_error(batch, self.target.name, int(holes.argmax()), complaint)
        batch = batch.only(~holes)
        return batch, reader.read(self.target, batch) if batch.size else None

    def _weights(self, batch: Batch, reader: FieldReader) -> Array | None:
        if not self.weight:
            return None
        weights = reader.read(self.weight, batch)
        if not (weights >= 0).all():
            complaint = "which is no weight. Give every row a number of 0 or more"
            raise cell_error(batch, self.weight.name, int((weights >= 0).argmin()), complaint)
        return weights

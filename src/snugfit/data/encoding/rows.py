"""A batch as what a fit needs of each row: its fields, its label and its weight."""

from typing import NamedTuple

import numpy as np

from snugfit.data import skipped
from snugfit.data.encoding.keys import Names, is_missing
from snugfit.data.encoding.schema import CellRules, Field, Target
from snugfit.data.encoding.values import (
    FieldGroup,
    FieldReader,
    ParsedFields,
    ReadingOptions,
    option,
)
from snugfit.data.tables.batch import Batch
from snugfit.memory.arrays import Array


class ParsedRows(NamedTuple):
    """A batch with its features, labels and weights parsed, but not yet encoded."""

    batch: Batch
    values: ParsedFields
    labels: Array | None  # numbers, or the keys of words
    weights: Array | None
    split_keys: Array | None
    names: Names
    word_names: list[Names]


class RowReader:
    """Parses the features, the label, the weight and the split key of each row of a batch."""

    def __init__(
        self,
        fields: list[Field],
        target: Target | None,
        weight: Field | None,
        split: Field | None,
        reading: ReadingOptions,
        skip_unlabelled: bool,
    ) -> None:
        self._fields, self._skips = FieldReader(fields, reading), skip_unlabelled
        plain = reading._replace(literal=frozenset(), guessed=frozenset())
        self._weight = FieldGroup([weight], plain) if weight else None
        self._split = FieldGroup([split], plain) if split else None
        self.target = None
        if target:
            rules = label_rules(reading.rules, target, reading.literal)
            self.target = FieldGroup([target.field], plain._replace(rules=rules, labels=True))

    def read(self, batch: Batch) -> ParsedRows | None:
        """Parse a batch, or return None if no row is left. Skipped rows are counted in `batch`."""
        labels, absent = self._labels(batch)
        if absent.any():
            batch.skipped[skipped.UNLABELLED] = int(absent.sum())
            if not (batch := batch.only(~absent)).size:
                return None
            labels = None if labels is None else labels[~absent]
        weights = self._weights(batch)
        values, names, word_names = self._fields.read(batch)
        split_keys = self._split_keys(batch)
        return ParsedRows(batch, values, labels, weights, split_keys, names, word_names)

    def _labels(self, batch: Batch) -> tuple[Array | None, Array]:
        if not self.target:
            return None, np.zeros(0, bool)
        if self.target.fields[0].kind == "numeric":
            absent = np.isnan(labels := self.target.numbers(batch)[0])
        else:
            absent = is_missing(labels := self.target.keys(batch)[0])
        if absent.any() and not self._skips:
            complaint = "so the row has no label. Pass --skip-unlabelled to leave such rows out"
            text = batch.text_at(self.target.places[0], row := int(absent.argmax()))
            if text and labels.dtype == np.uint64:
                complaint += f", or {option('--not-missing', text)} if that is a class"
            raise self.target.error(batch, 0, row, complaint)
        return labels, absent

    def _weights(self, batch: Batch) -> Array | None:
        if not self._weight:
            return None
        weights = self._weight.numbers(batch)[0]
        if not (weights >= 0).all():
            complaint = "which is no weight. Give every row a number of 0 or more"
            raise self._weight.error(batch, 0, int((weights >= 0).argmin()), complaint)
        return weights

    def _split_keys(self, batch: Batch) -> Array | None:
        if not (column := self._split):
            return None
        if column.fields[0].kind == "categorical":  # rows without a group make one
            return column.keys(batch)[0] >> np.uint64(32)
        is_date = column.fields[0].kind == "date"
        times = column.dates(batch)[0] if is_date else column.numbers(batch)[0]
        if (absent := np.isnan(times)).any():
            complaint = "so the row has no time to be split by. Fill it in, or drop the row"
            raise column.error(batch, 0, int(absent.argmax()), complaint)
        return times.view(np.int64) if is_date else times


def label_rules(rules: CellRules, target: Target, literal: frozenset[str]) -> CellRules:
    """The rules for reading labels.

    "None" is a common name for a class. Yes and yes are one class, unless a model has both.
    """
    classes = {str(label).lower() for label in target.labels}
    names = classes | (literal & {"none"})
    missing = [each for each in rules.missing if not each or each not in names]
    return CellRules(missing, keep_case=len(classes) < len(target.labels))

"""What one pass learns of a table's labels."""

from functools import partial

import numpy as np
import pyarrow as pa

from snugfit.data.encoding.keys import Tokens
from snugfit.data.encoding.levels import Levels
from snugfit.data.encoding.profiles import one_hot
from snugfit.data.encoding.schema import Field, Target
from snugfit.data.encoding.values import FieldGroup, option
from snugfit.data.labels import MAX_DISTINCT, Label, LabelCounts
from snugfit.data.names import quoted
from snugfit.data.tables.batch import Batch
from snugfit.errors import InputError
from snugfit.memory.arrays import Array


class LabelProfile:
    """The distinct labels of a table, with their counts and names, gathered batch by batch."""

    def __init__(self) -> None:
        self.seen = LabelCounts()  # of numbers, or of the keys of words
        self._words = Levels(1, MAX_DISTINCT)
        self._booleans = False

    def add(self, labels: Array, batch: Batch, column: FieldGroup | None) -> Array:
        """Returns 0 for the rows that have the first label seen, and 1 for the rest."""
        if column and labels.dtype == np.uint64:
            self._booleans = pa.types.is_boolean(batch.column(column.places[0]).type)
            tokens = Tokens.of_matrix(labels[np.newaxis], np.zeros(1, int))
            self._words.add(tokens, partial(column.names, batch))
            if self._words.overflowed[0]:
                raise InputError(f"{batch.place(0)} on: the {_too_many_labels(column.fields[0])}")
        self.seen.add(labels, batch.place)
        return (labels != next(iter(self.seen.counts), None)).view(np.uint8)

    def require_kind(self, field: Field | None) -> None:
        """Refuse a numeric target whose first labels were all "None", and so taken for a class."""
        if field and field.kind == "numeric" and self._words.size:
            place = min(self.seen.first_places.values())
            raise InputError(
                f"{place}: column {quoted(field.name)} holds "
                '"None", which is not a finite number. Pass --missing None or '
                f"{option('--categorical', field.name)}."
            )

    def merge(self, later: "LabelProfile", field: Field | None) -> None:
        self.seen.merge(later.seen)
        self._words.merge(later._words, swapped=False)
        self._booleans |= later._booleans
        if field and self._words.overflowed[0]:
            raise InputError(f"The {_too_many_labels(field)}")

    def target(self, field: Field) -> Target:
        tokens, _, names = self._words.by_field()
        found = one_hot(tokens.keys.tolist(), names.to_pylist())
        labels: list[Label] = (
            [x == "true" for x in found.levels] if self._booleans else [*found.levels]
        )
        return Target(field, found.keys, labels)

    def named_counts(self, field: Field) -> LabelCounts:
        target = self.target(field)
        return self.seen.renamed(dict(zip(target.keys, target.labels, strict=True)))


def _too_many_labels(field: Field) -> str:
    return f"target {quoted(field.name)} has over {MAX_DISTINCT} distinct labels. Check --target."

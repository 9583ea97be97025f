"""Which labels a data set holds, how often, and where each first appears."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from snugfit.errors import InputError
from snugfit.memory.arrays import Array

MAX_DISTINCT = 1000  # more than this many are not counted one by one

Label = bool | int | float | str


@dataclass
class LabelCounts:
    """How many rows have each label, and where each label first appears, for messages."""

    counts: dict[Label, int] = field(default_factory=dict)
    first_places: dict[Label, str] = field(default_factory=dict)
    overflowed: bool = False
    first_missing: str | None = None  # the place of the first row that has no label

    def add(self, labels: Array, place_of: Callable[[int], str]) -> None:
        """Count `labels`, in which NaN marks a row without one."""
        if self.first_missing is None and (missing := labels != labels).any():
            self.first_missing = place_of(int(missing.argmax()))
        if self.overflowed:
            return
        distinct, counts = np.unique(labels, return_counts=True)
        found = {x: n for x, n in zip(distinct.tolist(), counts.tolist(), strict=True) if x == x}
        if new := [label for label in found if label not in self.counts]:
            room = MAX_DISTINCT - len(self.counts)
            self.overflowed, places = len(new) > room, np.unique(labels, return_index=True)[1]
            firsts = dict(zip(distinct.tolist(), places.tolist(), strict=True))
            self.first_places |= {label: place_of(firsts[label]) for label in new[:room]}
        known = self.first_places.keys()
        self.counts |= {x: self.counts.get(x, 0) + n for x, n in found.items() if x in known}

    def merge(self, later: "LabelCounts", within: str = "") -> None:
        """Count further rows, whose places are `within` something."""
        if later.first_missing and not self.first_missing:
            self.first_missing = within + later.first_missing
        self.overflowed |= later.overflowed
        for label, count in later.counts.items():
            if label not in self.counts and len(self.counts) == MAX_DISTINCT:
                self.overflowed = True
                return
            self.first_places.setdefault(label, within + later.first_places[label])
            self.counts[label] = self.counts.get(label, 0) + count

    def renamed(self, names: dict[Any, Label]) -> "LabelCounts":
        """A copy with `names` in place of the labels that they name."""
        counts = {names.get(label, label): count for label, count in self.counts.items()}
        places = {names.get(label, label): place for label, place in self.first_places.items()}
        return replace(self, counts=counts, first_places=places)

    def require_all(self) -> None:
        if self.first_missing:
            raise InputError(
                f"{self.first_missing}: the row has no label, or NaN. Add one, or drop it."
            )


def show_label(label: Label) -> str:
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)

"""Levels that join one-hot columns after an encoding was learned.

In the grown encoding, a new level's feature follows its column's others, so all later features
move. Stored rows must stay as they are. They keep the first encoding's numbers, and the new levels
are numbered after all of those, as they arrive.
"""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from snugfit.data.encoding.encoders import NOTHING, OneHot
from snugfit.data.encoding.keys import Names
from snugfit.data.encoding.schema import Encoding
from snugfit.data.expansion.terms import Basis, Expansion, Grid, Tfidf
from snugfit.data.names import quoted
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.budget import Budget

MOST_NEW_LEVELS = 100_000  # of one column
_COPIES_TO_STORED, _COPIES_TO_GROWN = 3, 2  # of the weights, while they are renumbered


class NewLevels:
    """The levels that refreshes have added to an encoding, and the two numberings of features."""

    def __init__(self, grown: Encoding, arrivals: list[int]) -> None:
        """`arrivals` has the field of each level that has joined so far, in order."""
        self._counts, encoders, own = Counter(arrivals), list(grown.encoders), {}
        for field, count in self._counts.items():
            encoder = encoders[field]
            if not isinstance(encoder, OneHot) or count > len(encoder.keys):
                raise ValueError("The new levels do not match the encoding.")
            own[field] = zip(encoder.keys[-count:], encoder.levels[-count:], strict=True)
            encoders[field] = OneHot(
                encoder.keys[:-count], encoder.levels[:-count], encoder.synonyms
            )
        self.first = dataclasses.replace(grown, encoders=encoders)
        self._features: dict[tuple[int, int], int] = {}  # by field and key
        self._names: list[str] = []
        for field in arrivals:
            self._add(field, *next(own[field]))

    @property
    def arrivals(self) -> list[int]:
        return [field for field, _ in self._features]

    @property
    def stored(self) -> int:
        """The number of features in either numbering."""
        return self.first.starts[-1] + len(self._names)

    def number(self, keys: Array, fields: Array, names: Names, features: Array) -> None:
        """Fill in the `features` that the first encoding has none for. Each field has a row."""
        for place in np.flatnonzero((features == NOTHING).any(axis=1)).tolist():
            if not isinstance(self.first.encoders[field := int(fields[place])], OneHot):
                continue
            rows = np.flatnonzero(features[place] == NOTHING)
            distinct, firsts, codes = np.unique(keys[place, rows], True, True)
            is_new = np.array([(field, key) not in self._features for key in distinct.tolist()])
            new = rows[np.sort(firsts[is_new])]
            spelled = names(place * keys.shape[1] + new).to_pylist()
            for key, name in zip(keys[place, new].tolist(), spelled, strict=True):
                self._add(field, key, name)
            self._counts[field] += new.size
            if self._counts[field] > MOST_NEW_LEVELS:
                raise InputError(
                    f"Column {quoted(self.first.fields[field].name)} has gained over "
                    f"{MOST_NEW_LEVELS:,} levels. Train a new model, in which it will be hashed."
                )
            features[place, rows] = np.take(
                [self._features[field, x] for x in distinct.tolist()], codes
            )

    def _add(self, field: int, key: int, name: str) -> None:
        self._features[field, key] = self.stored
        self._names.append(name)

    def grown(self) -> Encoding:
        encoders: list[Any] = list(self.first.encoders)
        for field in self._counts:
            own = encoders[field]
            encoders[field] = OneHot([*own.keys], [*own.levels], own.synonyms)
        for (field, key), name in zip(self._features, self._names, strict=True):
            encoders[field].keys.append(key)
            encoders[field].levels.append(name)
        return dataclasses.replace(self.first, encoders=encoders)

    def to_stored(self, coef: Array, budget: Budget) -> Array:
        """Weights in the stored rows' numbering. Features past the encoding's do not move."""
        places, end = self._places(), self.stored
        with budget.reserve(_COPIES_TO_STORED * coef.nbytes, "the weights"):
            return np.hstack([np.delete(coef[:, :end], places, 1), coef[:, places], coef[:, end:]])

    def to_grown(self, coef: Array, budget: Budget) -> Array:
        """Weights in the grown encoding's numbering."""
        new = slice(self.first.starts[-1], self.stored)
        with budget.reserve(_COPIES_TO_GROWN * coef.nbytes, "the weights"):
            return np.insert(np.delete(coef, new, 1), self._insertion_points(), coef[:, new], 1)

    def expansion_to_stored(self, expansion: Expansion) -> Expansion:
        return _moved(expansion, np.sort(self._places()), -1)

    def expansion_to_grown(self, expansion: Expansion) -> Expansion:
        return _moved(expansion, np.sort(self._insertion_points()), 1)

    def _insertion_points(self) -> Array:
        """For each new level, the feature of the first encoding before which it goes."""
        return np.array(self.first.starts)[np.array(self.arrivals, int) + 1] - 1

    def _places(self) -> Array:
        """Each new level's feature in the grown encoding."""
        places = self._insertion_points()
        return places + places.argsort(kind="stable").argsort()


def _moved(expansion: Expansion, places: Array, direction: int) -> Expansion:
    """Each stored feature moves by one for each of the `places` that is no later than it."""

    def moved(*features: int) -> tuple[int, ...]:
        return tuple((features + direction * places.searchsorted(features, "right")).tolist())

    variables = {x: x._replace(features=moved(*x.features)) for x in expansion.variables}
    grids = (
        Grid(tuple(Basis(variables[variable], knots) for variable, knots in bases), scale)
        for bases, scale in expansion.grids
    )
    texts = (Tfidf(moved(first)[0], moved(end)[0], scale) for first, end, scale in expansion.texts)
    return Expansion(expansion.stored, tuple(grids), tuple(texts), expansion.idf)

"""An expansion: which curves, pairs and TF-IDF weights a model has, and their features' numbers."""

import bisect
import dataclasses
import functools
import itertools
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.data.encoding.schema import Encoding
from snugfit.memory.arrays import Array

_CELL_BYTES, _CELLS_PER_BASIS = 120, 20  # the second stands for a basis's own objects
_SLOT_BYTES = 4  # an `Expander` has an int32 for each stored feature


class Variable(NamedTuple):
    """A number or a category that can be read back from a row's stored features."""

    name: str
    field: int
    features: tuple[int, ...]  # the one that holds a number, or one for each level that counts
    is_number: bool


class Basis(NamedTuple):
    """Functions of one variable that sum to 1.

    A number has a hat for each knot, and a category an indicator for each level. The last function
    is for a missing number, or for any other level.
    """

    variable: Variable
    knots: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return len(self.knots or self.variable.features) + 1

    @property
    def entries(self) -> int:
        return 1 + self.variable.is_number


class Grid(NamedTuple):
    """One resolution of a curve, a pair or a triple: the product of its bases, times a scale."""

    bases: tuple[Basis, ...]
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(basis.size for basis in self.bases)

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(basis.variable for basis in self.bases)


class Tfidf(NamedTuple):
    """TF-IDF for the stored features from `first` up to `end`, with the row norm `scale`."""

    first: int
    end: int
    scale: float


@dataclass(frozen=True, eq=False)
class Expansion:
    """The curves, pairs and TF-IDF weights that are applied to stored rows as they are read.

    The stored features keep their numbers, and those of the grids follow. A number that has a curve
    is clipped to the curve's knots, so that it is flat past them.
    """

    stored: int
    grids: tuple[Grid, ...] = ()
    texts: tuple[Tfidf, ...] = ()
    # Of the texts' features, one text's after another's.
    idf: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.float32))

    @functools.cached_property
    def starts(self) -> list[int]:
        """Each grid's first feature, then the number of features."""
        sizes = (math.prod(grid.shape) for grid in self.grids)
        return list(itertools.accumulate(sizes, initial=self.stored))

    @functools.cached_property
    def row_entries(self) -> int:
        """The most that the grids add to a row."""
        return sum(math.prod(basis.entries for basis in grid.bases) for grid in self.grids)

    @property
    def working_bytes(self) -> int:
        """The memory that it takes to make its `Expander`, or to write it as JSON."""
        cells = sum(basis.size + _CELLS_PER_BASIS for grid in self.grids for basis in grid.bases)
        return _CELL_BYTES * cells + _SLOT_BYTES * self.stored

    @functools.cached_property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(each for grid in self.grids for each in grid.variables))

    def terms(self, order: int) -> list[tuple[Variable, ...]]:
        """The variables of each curve, whose order is 1, or of each pair or triple."""
        return list(dict.fromkeys(x.variables for x in self.grids if len(x.bases) == order))

    def knots_of(self, variable: Variable) -> list[float]:
        """The knots of all the variable's bases."""
        bases = (basis for grid in self.grids for basis in grid.bases)
        return sorted(
            {knot for basis in bases if basis.variable == variable for knot in basis.knots}
        )

    def range_of(self, variable: Variable) -> tuple[float, float]:
        """What a number with a curve is clipped to."""
        knots = self.knots_of(variable)
        return knots[0], knots[-1]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of it, without the IDF, which follows from the rows."""
        return xxhash.xxh3_128_hexdigest(json.dumps(self.to_json()).encode())

    def feature_name(self, feature: int, encoding: Encoding) -> str:
        place = bisect.bisect_right(self.starts, feature) - 1
        grid = self.grids[place]
        cells = np.unravel_index(feature - self.starts[place], grid.shape)
        names = (cell_name(*each, encoding) for each in zip(grid.bases, cells, strict=True))
        return f"{' and '.join(names)} (grid {place})"

    def to_json(self) -> dict[str, Any]:
        """Its description, without the IDF."""
        places = {variable: place for place, variable in enumerate(self.variables)}
        grids = [[[[places[x], knots] for x, knots in bases], scale] for bases, scale in self.grids]
        return {"stored": self.stored, "variables": [*places], "grids": grids, "texts": self.texts}

    @classmethod
    def from_json(cls, saved: dict[str, Any], idf: Array) -> "Expansion":
        """Rebuild and validate it, since kernels check no bounds. Raises a ValueError."""
        variables = [
            Variable(str(name), int(field), tuple(map(int, features)), bool(is_number))
            for name, field, features, is_number in saved["variables"]
        ]
        grids = tuple(
            Grid(tuple(Basis(variables[k], tuple(map(float, x))) for k, x in bases), float(scale))
            for bases, scale in saved["grids"]
        )
        texts = tuple(Tfidf(int(a), int(b), float(scale)) for a, b, scale in saved["texts"])
        stored, bases = int(saved["stored"]), [basis for grid in grids for basis in grid.bases]
        features = [feature for each in variables for feature in each.features]
        if not (
            all(0 <= feature < stored for feature in features)
            and len(set(features)) == len(features)
            and all(len(each.features) == 1 for each in variables if each.is_number)
            and all(len(grid.bases) in (1, 2, 3) for grid in grids)
            and all((len(knots) > 1) == each.is_number for each, knots in bases)
            and all((np.diff(knots) > 0).all() for _, knots in bases)
            and all(0 <= first <= end <= stored for first, end, _ in texts)
            and idf.dtype == np.float32
            and idf.shape == (sum(end - first for first, end, _ in texts),)
        ):
            raise ValueError("The expansion does not match the encoding.")
        return cls(stored, grids, texts, idf)


def cell_name(basis: Basis, cell: Any, encoding: Encoding) -> str:
    variable = basis.variable
    if cell == basis.size - 1:
        return f"{variable.name} is {'missing' if variable.is_number else 'another'}"
    if variable.is_number:
        encoder: Any = encoding.encoders[variable.field]
        return f"{variable.name} near {encoder.shown(basis.knots[cell])}"
    return encoding.feature_name(variable.features[cell])

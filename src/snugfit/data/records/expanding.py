"""One row's curves, pairs and TF-IDF, as `expansion/expander.py` makes them for a window."""

import bisect
import math

from snugfit.data.expansion.terms import Expansion
from snugfit.data.records.fields import Entries


class RowExpander:
    """Applies an `Expansion` to one row's features, in plain Python."""

    def __init__(self, expansion: Expansion) -> None:
        self._expansion, variables = expansion, expansion.variables
        self._places = {
            feature: (number, level)
            for number, each in enumerate(variables)
            for level, feature in enumerate(each.features)
        }
        self._clips = {x.features[0]: expansion.range_of(x) for (x,) in expansion.terms(1)}
        bases = list(dict.fromkeys(basis for grid in expansion.grids for basis in grid.bases))
        self._bases = [(variables.index(x.variable), x.knots, x.size - 1) for x in bases]
        self._grids = [
            (start, grid.scale, [(bases.index(basis), basis.size) for basis in grid.bases])
            for grid, start in zip(expansion.grids, expansion.starts, strict=False)
        ]

    def expand(self, entries: Entries) -> None:
        self._weigh(entries)
        found: dict[int, tuple[int, float]] = {}  # each variable's level and its number
        for feature in entries.keys() & self._places.keys():
            number, level = self._places[feature]
            found[number] = level, entries[feature]
            if clip := self._clips.get(feature):
                entries[feature] = min(max(entries[feature], clip[0]), clip[1])
        functions = [_functions(found.get(k), knots, last) for k, knots, last in self._bases]
        for start, scale, bases in self._grids:
            cells = [(0, scale)]
            for basis, size in bases:
                cells = [
                    (at * size + k, x * share) for at, x in cells for k, share in functions[basis]
                ]
            for cell, value in cells:
                entries[start + cell] = value

    def _weigh(self, entries: Entries) -> None:
        idf, done = self._expansion.idf, 0
        for first, end, scale in self._expansion.texts:
            own = {
                k: x * idf.item(done + k - first) for k, x in entries.items() if first <= k < end
            }
            length = math.hypot(*own.values())
            entries.update((k, value * scale / length) for k, value in own.items())
            done += end - first


def _functions(
    found: tuple[int, float] | None, knots: tuple[float, ...], last: int
) -> tuple[tuple[int, float], ...]:
    """The functions of a basis that are not 0, and their values."""
    if not (found and knots):
        return ((found[0] if found else last, 1.0),)
    cell = bisect.bisect_right(knots, found[1], 1, last - 1) - 1
    share = min(max((found[1] - knots[cell]) / (knots[cell + 1] - knots[cell]), 0.0), 1.0)
    return (cell, 1 - share), (cell + 1, share)

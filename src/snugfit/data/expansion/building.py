"""Making expansions from a sample of a table's rows: knots, scales and IDF."""

import copy
import math
from typing import NamedTuple

import numpy as np

from snugfit.data.encoding.encoders import Hashed
from snugfit.data.encoding.schema import Encoding
from snugfit.data.expansion.terms import Basis, Expansion, Grid, Tfidf, Variable
from snugfit.data.expansion.variables import feature_counts, is_year, values_of, variables_of
from snugfit.data.store.reader import Store
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

CURVE_INTERVALS, PAIR_INTERVALS = (4, 16, 64, 256), (8, 32)
_KNOTS_BYTES = 14_000  # of one variable
_IDF_BYTES = 12  # of one feature: its int32 count, its float32 weight and a temporary
_CLOSEST_KNOTS = 1e-12  # of a standard deviation

Interaction = tuple[Variable, ...]  # a pair or a triple


class Terms(NamedTuple):
    """What to add to a table's features. The penalty shrinks a term more if its scale is lower."""

    curves: tuple[Variable, ...] = ()
    pairs: tuple[Interaction, ...] = ()  # and triples, which have only the coarse resolution
    curve_scale: float = 1.0
    pair_scale: float = 1.0
    resolutions: int = 3  # of a curve, from the coarsest
    detail: float = 0.7  # the scale of each resolution, over that of the one before
    word_scale: float = 1.0  # the length of a text's TF-IDF
    character_scale: float = 1.0


def asks_for_terms(encoding: Encoding) -> bool:
    return bool(encoding.pairs) or any(field.curve or field.tfidf for field in encoding.fields)


class ExpansionBuilder:
    """Makes an `Expansion` for any `Terms`, with the knots and the IDF of a sample of rows."""

    def __init__(self, sample: Store, job: Job, *, only_asked: bool) -> None:
        """`only_asked`: it is for no other terms than those that the user has named."""
        assert sample.encoding is not None
        self._encoding = encoding = sample.encoding
        counts = feature_counts(sample, job)
        named = {k for k, field in enumerate(encoding.fields) if field.curve}.union(*encoding.pairs)
        found = [x for x in variables_of(encoding, counts) if x.field in named or not only_asked]
        numbers = [each for each in found if each.is_number]
        self._knots = _all_knots(sample, numbers, slice(None), job)
        # A new year would have no cells in a pair, while the date's trend goes on.
        self.variables = [
            x for x in found if (self._knots[x] if x.is_number else not is_year(x, encoding))
        ]
        self.texts = list(_texts(encoding))
        text_features = sum(end - first for first, end, _ in self.texts)
        with job.budget.reserve(_IDF_BYTES * text_features, "the IDF"):
            present = np.concatenate([counts[:0], *(counts[a:b] for a, b, _ in self.texts)])
            self._idf = 1 + np.log(np.float32(1 + sample.rows) / (1 + present.astype(np.float32)))

    def of_rows(self, sample: Store, rows: Array, job: Job) -> "ExpansionBuilder":
        """The same, with the knots of these rows alone."""
        own, builder = _all_knots(sample, list(self._knots), rows, job), copy.copy(self)
        builder._knots = {variable: own[variable] or x for variable, x in self._knots.items()}
        return builder

    def range_of(self, variable: Variable) -> tuple[float, float]:
        knots = self.basis(variable, CURVE_INTERVALS[0]).knots
        return knots[0], knots[-1]

    @property
    def asked(self) -> Terms:
        """What the user has named, but for a column that does not vary."""
        first = {each.field: each for each in reversed(self.variables)}
        curves = [x for x in self.variables if x.is_number and self._encoding.fields[x.field].curve]
        pairs = [(first[a], first[b]) for a, b in self._encoding.pairs if {a, b} <= first.keys()]
        return Terms(tuple(curves), tuple({frozenset(pair): pair for pair in pairs}.values()))

    @property
    def curved(self) -> tuple[Variable, ...]:
        """The numbers that have enough values for a curve to differ from a line."""
        return tuple(
            x for x, knots in self._knots.items() if knots and len(knots[CURVE_INTERVALS[0]]) > 2
        )

    def has_finer(self, curves: tuple[Variable, ...]) -> bool:
        """Whether the finest resolution would add anything to these."""
        return any(
            self.basis(x, CURVE_INTERVALS[-1]) != self.basis(x, CURVE_INTERVALS[-2]) for x in curves
        )

    def basis(self, variable: Variable, intervals: int) -> Basis:
        return Basis(variable, self._knots[variable][intervals] if variable.is_number else ())

    def expansion(self, terms: Terms, growth: float = 1.0) -> Expansion | None:
        """The expansion, for `growth` times the rows that the terms' scales were chosen on."""
        grids: list[Grid] = []
        for curve in terms.curves:
            resolutions = CURVE_INTERVALS[: terms.resolutions]
            grids += self._grids((curve,), resolutions, terms.curve_scale, terms.detail, growth)
        for pair in terms.pairs:
            resolutions = PAIR_INTERVALS[:1] if pair[2:] else PAIR_INTERVALS
            grids += self._grids(pair, resolutions, terms.pair_scale, terms.detail, growth)
        scales = terms.word_scale, terms.character_scale
        texts = tuple(Tfidf(first, end, scales[kind]) for first, end, kind in self.texts)
        if not grids and not texts:
            return None
        return Expansion(self._encoding.starts[-1], tuple(grids), texts, self._idf)

    def _grids(
        self,
        variables: tuple[Variable, ...],
        resolutions: tuple[int, ...],
        scale: float,
        detail: float,
        growth: float,
    ) -> list[Grid]:
        """The grids of one term. Resolutions that come out the same make one.

        With more rows, a finer one takes the place of the coarsest, once its cells hold as many.
        """
        numbers = sum(each.is_number for each in variables)
        scales = dict[tuple[Basis, ...], float]()
        coarsest = max(x for x in resolutions if (x / resolutions[0]) ** numbers <= max(growth, 1))
        for number, intervals in enumerate(resolutions):
            bases = tuple(self.basis(each, max(intervals, coarsest)) for each in variables)
            scales[bases] = math.hypot(scales.get(bases, 0), scale * detail**number)
        return [Grid(*each) for each in scales.items()]


def _texts(encoding: Encoding) -> list[tuple[int, int, bool]]:
    """The ranges of features that get TF-IDF, and whether each is of runs of characters."""
    found = []
    for field, encoder, first in zip(
        encoding.fields, encoding.encoders, encoding.starts, strict=False
    ):
        if field.tfidf and isinstance(encoder, Hashed):
            middle = first + encoder.buckets // (1 + encoder.characters)
            found.append((first, middle, False))
            found += [(middle, first + encoder.buckets, True)] * encoder.characters
    return found


def _all_knots(
    sample: Store, numbers: list[Variable], rows: Array | slice, job: Job
) -> dict[Variable, dict[int, tuple[float, ...]]]:
    job.budget.require(_KNOTS_BYTES * len(numbers), "the knots of curves", later=job.later_bytes)
    found = (_knots(values[rows]) for values in values_of(sample, numbers, job))
    return dict(zip(numbers, found, strict=True))


def _knots(values: Array) -> dict[int, tuple[float, ...]]:
    """Quantiles for each number of intervals, or none for a constant."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    firsts = np.flatnonzero(np.diff(distinct, prepend=-np.inf) > _CLOSEST_KNOTS)
    if firsts.size < 2:
        return {}
    distinct, counts, found = distinct[firsts], np.add.reduceat(counts, firsts), {}
    for intervals in (*CURVE_INTERVALS, *PAIR_INTERVALS):
        places = np.arange(distinct.size)
        if distinct.size > intervals + 1:
            ranks = _capped(counts, intervals).cumsum()
            places = np.append(ranks.searchsorted(np.arange(intervals) * ranks[-1] / intervals), -1)
        found[intervals] = tuple(np.unique(distinct[places]).tolist())
    return found


def _capped(counts: Array, intervals: int) -> Array:
    """The counts, with none above an interval's share. Else a common 0 would take most knots."""
    largest = np.sort(counts)[::-1][:intervals]
    shares = (counts.sum() - largest.cumsum() + largest) / (intervals - np.arange(intervals))
    return np.minimum(counts, shares.min())

"""Ranking pairs and triples of variables by what they could explain of a model's residuals."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from snugfit.data.expansion.building import PAIR_INTERVALS, ExpansionBuilder, Interaction
from snugfit.data.expansion.terms import Basis, Variable
from snugfit.data.expansion.variables import MOST_LEVELS, values_of
from snugfit.data.store.reader import Store
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job
from snugfit.runtime.kernels import kernel

MOST_VARIABLES = 48  # as their pairs grow with the square
_PRIOR_ROWS = 20  # whose curvature a cell gets beside its own, for the penalty
_PAIRS_EXTENDED, _TRIPLE_CELLS = 8, 4096
_SIDE = MOST_LEVELS + 1


class _Fit(NamedTuple):
    """Of a constant in each cell of a pair."""

    gain: float
    steps: Array  # by cell and score
    first: Array  # each row's cell in either variable
    second: Array


class Screen:
    """It holds each row's cell in each variable's coarse and fine basis."""

    def __init__(
        self,
        sample: Store,
        builder: ExpansionBuilder,
        slopes: Array,
        unexplained: Callable[[], Array],
        job: Job,
    ) -> None:
        """`slopes` are like those that `best` will get.

        Of too many variables, it keeps those that tell the most of the `unexplained` slopes, which
        are those of a model without features.
        """
        variables = builder.variables
        with job.loading_kernels():
            _sum_by_cell(
                np.empty(0, np.uint16), np.empty(0, np.uint8), slopes[:0], np.zeros((0, 0, 0))
            )
        size = len(PAIR_INTERVALS) * sample.rows * min(len(variables), MOST_VARIABLES)
        job.budget.require(
            size + 4 * (8 * _SIDE**2 * slopes.shape[1] + slopes.nbytes), "screening pairs"
        )

        def cells(variable: Variable, values: Array) -> list[Array]:
            bases = dict.fromkeys(builder.basis(variable, each) for each in PAIR_INTERVALS)
            return [_cells(basis, values) for basis in bases]

        if len(variables) > MOST_VARIABLES:
            slopes = unexplained()
            found, one = values_of(sample, variables, job), np.zeros(sample.rows, np.uint8)
            gains = [_best_fit([own, [one]], slopes).gain for own in map(cells, variables, found)]
            variables = [variables[k] for k in np.sort(np.argsort(gains)[-MOST_VARIABLES:])]
        found = values_of(sample, variables, job)
        self._cells = dict(zip(variables, map(cells, variables, found), strict=True))

    def best(
        self, slopes: Array, count: int, known: tuple[Interaction, ...], order: int
    ) -> tuple[Interaction, ...]:
        """Up to `count` more of 2 or 3 variables. `slopes` ends with each row's curvature.

        What each explains is taken from the slopes, so that the next does not repeat it.
        """
        slopes, found = slopes.copy(), list[Interaction]()
        tried = itertools.combinations(self._cells, 2) if order == 2 else self._triples(known)
        new = {frozenset(each): each for each in tried}
        for each in known:
            new.pop(frozenset(each), None)
        pairs = list(new.values())
        # A gain seldom grows as others are taken, so only the top one is worked out again.
        heap = [(-np.inf, number, -1) for number in range(len(pairs))]
        while heap and heap[0][0] < 0 and len(found) < count:
            _, number, as_of = heapq.heappop(heap)
            fit = _best_fit(list(map(self._cells.__getitem__, pairs[number])), slopes)
            if as_of == len(found):
                found.append(pairs[number])
                slopes[:, :-1] -= fit.steps[fit.first, fit.second] * slopes[:, -1:]
            else:
                heapq.heappush(heap, (-fit.gain, number, len(found)))
        return tuple(found)

    def _triples(self, known: tuple[Interaction, ...]) -> Iterator[Interaction]:
        """Each of the first pairs with a third variable, unless that makes too many cells."""
        sizes = {variable: int(cells[0].max()) + 1 for variable, cells in self._cells.items()}
        pairs = [each for each in known if len(each) == 2 and sizes.keys() >= {*each}]
        for pair, third in itertools.product(pairs[:_PAIRS_EXTENDED], sizes):
            if third not in pair and math.prod(sizes[x] for x in (*pair, third)) <= _TRIPLE_CELLS:
                yield (*pair, third)


def _cells(basis: Basis, values: Array) -> Array:
    """A number's is that of its nearest knot."""
    knots = np.array(basis.knots)
    cells = ((knots[1:] + knots[:-1]) / 2).searchsorted(values) if knots.size else values
    return np.where(np.isnan(values), basis.size - 1, cells).astype(np.uint8)


def _best_fit(cells: list[list[Array]], slopes: Array) -> _Fit:
    """Of two variables at either resolution, or of three at the coarse one."""
    first, second, *third = cells
    if third:
        both = first[0].astype(np.uint16) * (int(second[0].max()) + 1) + second[0]
        return _fit(both, third[0][0], slopes)
    resolutions = [(first[0], second[0]), (first[-1], second[-1])][: max(len(first), len(second))]
    fits = (_fit(a.astype(np.uint16), b, slopes) for a, b in resolutions)
    return max(fits, key=lambda fit: fit.gain)


def _fit(first: Array, second: Array, slopes: Array) -> _Fit:
    """The gain is Σ (G² - Σ g²) / (H + prior) over the cells. G sums g, and H the curvature.

    Without Σ g², which is what noise alone gives G², many small cells would always win.
    """
    sums = np.zeros((int(first.max()) + 1, int(second.max()) + 1, slopes.shape[1] + 1))
    _sum_by_cell(first, second, slopes, sums)
    totals, curvatures, squares = sums[..., :-2], sums[..., -2:-1], sums[..., -1:]
    curvatures += _PRIOR_ROWS * curvatures.sum() / first.size or 1
    gain = (((totals**2).sum(axis=2, keepdims=True) - squares) / curvatures).sum()
    return _Fit(float(gain), (totals / curvatures).astype(slopes.dtype), first, second)


@kernel
def _sum_by_cell(first: Array, second: Array, slopes: Array, sums: Array) -> None:
    """Each column of `slopes`, and then the squares of all but its last."""
    scores = slopes.shape[1] - 1
    for row in range(first.size):
        a, b = first[row], second[row]
        for k in range(scores):
            sums[a, b, k] += slopes[row, k]
            sums[a, b, scores + 1] += np.float64(slopes[row, k]) ** 2
        sums[a, b, scores] += slopes[row, scores]

"""One-pass statistics of numeric fields, which do not depend on how the rows are batched."""

import math
from typing import Any

import numpy as np

from snugfit.data.encoding.encoders import Standardised
from snugfit.data.encoding.keys import scrambled
from snugfit.data.encoding.sketches import HyperLogLog, note_key
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact, exact_kernel

# The sums are of each number less the first, and carry their rounding errors beside them.
_COUNT, _FIRST, _LAST, _SUM, _SUM_ERROR, _SQUARES, _SQUARES_ERROR, _FRACTIONS, _FALLS = range(9)


class RunningMoments:
    """The running count, mean, variance, range and distinct count of many numeric fields."""

    def __init__(self, fields: int) -> None:
        self._sums = np.zeros((fields, _FALLS + 1))
        self.lows, self.highs = (
            np.full((fields, 2), np.inf),
            np.full((fields, 2), -np.inf),
        )  # by class
        self.whole_numbers = HyperLogLog(fields)

    def add(self, numbers: Array, fields: Array, classes: Array) -> None:
        state = self._sums, self.lows, self.highs, self.whole_numbers.registers
        _add(np.require(numbers, requirements="W"), fields, classes, state)

    def merge(self, later: "RunningMoments", *, swapped: bool) -> None:
        ours, theirs = self._sums.T, later._sums.T.copy()
        has_both = (ours[_COUNT] > 0) & (theirs[_COUNT] > 0)
        shift = has_both * (theirs[_FIRST] - ours[_FIRST])
        theirs[_SQUARES] += shift * (
            2 * (theirs[_SUM] + theirs[_SUM_ERROR]) + shift * theirs[_COUNT]
        )
        theirs[_SUM] += shift * theirs[_COUNT]
        theirs[_FALLS] += has_both & (theirs[_FIRST] <= ours[_LAST])
        ours[_LAST] *= theirs[_COUNT] == 0
        theirs[_FIRST] *= ours[_COUNT] == 0
        ours += theirs
        order = -1 if swapped else 1
        np.minimum(self.lows, later.lows[:, ::order], out=self.lows)
        np.maximum(self.highs, later.highs[:, ::order], out=self.highs)
        self.whole_numbers.merge(later.whole_numbers)

    def of(self, field: int) -> "FieldMoments":
        return FieldMoments(
            self._sums[field].tolist(), self.lows[field].tolist(), self.highs[field].tolist()
        )


class FieldMoments:
    """The final statistics of one numeric field."""

    def __init__(self, sums: list[float], lows: list[float], highs: list[float]) -> None:
        self.count, self.low, self.high = int(sums[_COUNT]), min(lows), max(highs)
        self.is_whole, self.rises = not sums[_FRACTIONS], not sums[_FALLS]
        self.separates_classes = math.inf > max(lows) > min(highs)
        shift = (sums[_SUM] + sums[_SUM_ERROR]) / max(1, self.count)
        self.mean = sums[_FIRST] + shift
        self._variance = (sums[_SQUARES] + sums[_SQUARES_ERROR]) / max(1, self.count) - shift**2

    def encoder(self) -> Standardised:
        return Standardised(self.mean, math.sqrt(max(0.0, self._variance)) or 1.0)


@exact
def _plus(total: float, error: float, term: float) -> tuple[float, float]:
    """Knuth's two-sum."""
    new = total + term
    share = new - total
    return new, error + ((total - (new - share)) + (term - share))


@exact
def _with(sums: Any, number: float, first: float) -> tuple[float, float, float, float]:
    offset = number - first
    return _plus(sums[0], sums[1], offset) + _plus(sums[2], sums[3], offset * offset)


@exact_kernel
def _add(numbers: Array, fields: Array, classes: Array, state: tuple[Array, ...]) -> None:
    all_sums, lows, highs, registers = state
    for place in range(fields.size):
        field, own = fields[place], all_sums[fields[place]]
        count, first, last = own[_COUNT], own[_FIRST], own[_LAST]
        fractions, falls = own[_FRACTIONS], own[_FALLS]
        sums = own[_SUM], own[_SUM_ERROR], own[_SQUARES], own[_SQUARES_ERROR]
        for row in range(classes.size):
            number, side = numbers[place, row], classes[row]
            if np.isnan(number):
                continue
            first = first if count else number
            sums, falls = _with(sums, number, first), falls + (count > 0 and number <= last)
            count, last = count + 1, number
            lows[field, side] = min(lows[field, side], number)
            highs[field, side] = max(highs[field, side], number)
            if not fractions:
                fractions = np.float64(number != np.floor(number))
                note_key(registers, field, scrambled(np.float64(number).view(np.uint64)))
        own[_COUNT], own[_FIRST], own[_LAST] = count, first, last
        own[_FRACTIONS], own[_FALLS] = fractions, falls
        own[_SUM], own[_SUM_ERROR], own[_SQUARES], own[_SQUARES_ERROR] = sums

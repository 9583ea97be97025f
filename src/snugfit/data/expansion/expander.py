"""Making an expansion's features, in the buffer that holds the stored rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.expansion.terms import Basis, Expansion
from snugfit.data.rows import ONE, Layout, Rows
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel, large, unvectorised

LAYOUT = Layout(dense=False, value_type=np.dtype(float))
_ZERO, _HUGE = np.uint64(0), np.finfo(float).max
_ENTRIES_AT_ONCE, _LEAST_ROWS = 4096, 8  # so that they stay in the CPU's cache


class _VariableArrays(NamedTuple):
    """Lookup tables from a variable's value to its interval between knots, or to its level."""

    slots: Array  # for each stored feature, its interval's number, or -1. A number has its first
    owners: Array  # for each interval, its variable
    edges: Array  # and its lower end. A search that starts at no value reads further
    counts: Array  # for each variable: the intervals of a number, or 0
    absent: Array  # the interval that stands for no value
    clips: Array  # the least and the greatest value that a stored number keeps


class _Bases(NamedTuple):
    """Lookup tables from a variable's interval to the values of each basis's functions."""

    variables: Array
    shifts: Array  # from the number of a variable's interval to its place in the three below
    cells: Array  # the first of the two functions that are not 0 there
    lows: Array  # its knot
    slopes: Array  # of the second


class _Grids(NamedTuple):
    """The bases, the strides, the first feature and the scale of each grid, as arrays."""

    bases: Array  # three for each grid. Those that it lacks have one function, which is 1
    entries: Array  # of each of those
    strides: Array
    starts: Array
    scales: Array


class Expander:
    """Applies an `Expansion` to sparse rows, appending curves and pairs and weighting text."""

    def __init__(self, expansion: Expansion) -> None:
        self.expansion, grids = expansion, expansion.grids
        bases = list(dict.fromkeys(basis for grid in grids for basis in grid.bases))
        self._variables, self._bases = _tables(expansion, bases)
        places = {basis: place for place, basis in enumerate(bases)}
        table = np.tile(np.array([[[len(bases)]], [[1]], [[0]]], np.uint64), (len(grids), 3))
        for k, grid in enumerate(grids):
            for side, basis in enumerate(grid.bases):
                table[:, k, side] = places[basis], basis.entries, math.prod(grid.shape[side + 1 :])
        self._grids = _Grids(
            table[0],
            table[1],
            table[2],
            np.array(expansion.starts[:-1], np.uint64),
            np.array([grid.scale for grid in grids], float),
        )

    def expand(self, rows: Rows, count: int) -> None:
        """Expand `count` rows in place. There must be room before them for all that they gain."""
        done = 0
        for first, end, scale in self.expansion.texts:
            _weigh(rows, count, first, self.expansion.idf[done : done + end - first], scale)
            done += end - first
        width = self.expansion.row_entries
        _expand(rows, count, width, self._variables, self._bases, self._grids)

    def expanded(self, rows: Rows) -> Rows:
        """An expanded copy of the rows."""
        count, entries = rows.offsets.size - 1, int(rows.offsets[-1])
        room = count * self.expansion.row_entries
        out: Any = LAYOUT.allocate(count, room + entries)
        out.offsets[:] = rows.offsets.astype(np.uint64) + np.uint64(room)
        out.indices[room:], out.values[room:] = (
            rows.indices,
            1 if rows.values is None else rows.values,
        )
        self.expand(out, count)
        return out


def load_expansion_kernels() -> None:
    Expander(Expansion(0)).expand(rows := LAYOUT.allocate(0, 0), 0)
    _weigh(rows, 0, 0, np.empty(0, np.float32), 1.0)


def _tables(expansion: Expansion, bases: list[Basis]) -> tuple[_VariableArrays, _Bases]:
    variables = {variable: place for place, variable in enumerate(expansion.variables)}
    knots: list[set[float]] = [set() for _ in variables]
    for basis in bases:
        knots[variables[basis.variable]].update(basis.knots)
    # A level's edge is not used, and nor is that of the last interval, which is for no value.
    edges = [
        np.array(sorted(x) or [0, *each.features]) for each, x in zip(variables, knots, strict=True)
    ]
    sizes = np.array([each.size for each in edges], int)
    firsts, slots = sizes.cumsum() - sizes, np.full(expansion.stored, -1, np.int32)
    for variable, first in zip(variables, firsts, strict=True):
        slots[list(variable.features)] = first + np.arange(len(variable.features))
    clips = np.tile([-np.inf, np.inf], (len(variables), 1))
    for (variable,) in expansion.terms(1):
        clips[variables[variable]] = edges[variables[variable]][[0, -1]]
    counts = (sizes - 1) * np.array([each.is_number for each in variables], int)
    owners: Array = np.arange(sizes.size).repeat(sizes)
    of_bases = np.array([variables[basis.variable] for basis in bases], int)
    own = [_intervals(basis, edges[k]) for basis, k in zip(bases, of_bases, strict=True)]
    cells, lows, slopes = np.hstack([np.empty((3, 0)), *own])
    shifts = sizes[of_bases].cumsum() - sizes[of_bases] - firsts[of_bases]
    # Unsigned, which spares Numba's tests for a negative index. A negative shift wraps round.
    owners, counts, absent, of_bases, shifts, cells = (
        each.astype(np.uint64)
        for each in (owners, counts, firsts + sizes - 1, of_bases, shifts, cells)
    )
    return (
        _VariableArrays(
            slots,
            owners,
            np.concatenate([*edges, np.zeros(sizes.max(initial=0))]),
            counts,
            absent,
            clips,
        ),
        _Bases(of_bases, shifts, cells, lows, slopes),
    )


def _intervals(basis: Basis, edges: Array) -> Array:
    """The cells, lows and slopes of `_Bases`."""
    found = np.zeros((3, edges.size))
    found[0] = np.arange(edges.size)
    if basis.knots:
        knots = np.array(basis.knots)
        cells = (knots.searchsorted(edges[:-1], "right") - 1).clip(0, knots.size - 2)
        found[:, :-1] = cells, knots[cells], 1 / np.diff(knots)[cells]
        found[0, -1] = knots.size
    return found


@kernel
def _weigh(rows: Any, count: int, first: int, idf: Array, scale: float) -> None:
    """Multiply the features from `first` on by `idf`, and give them the length `scale`."""
    offsets, indices, values = rows
    for row in range(count):
        square = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            if first <= indices[entry] < first + idf.size:
                values[entry] *= idf[indices[entry] - first]
                square += values[entry] ** 2
        factor = scale / np.sqrt(square) if square else 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            if first <= indices[entry] < first + idf.size:
                values[entry] *= factor


@inlined
def _note_variables(rows: Any, bounds: Array, variables: _VariableArrays, found: Any) -> None:
    """Each variable's first interval and its number, in the rows between these bounds."""
    (_, indices, values), (slots, owners, _, _, absent, clips) = rows, variables
    intervals, numbers = found
    for k in range(absent.size):
        for row in range(bounds.size - 1):
            intervals[k, row], numbers[k, row] = absent[k], -_HUGE  # which no search moves
    for row in range(bounds.size - 1):
        for entry in range(bounds[row], bounds[row + 1]):
            slot = slots[np.uint64(indices[entry])]
            if slot >= 0:
                k = owners[np.uint64(slot)]
                intervals[k, row], numbers[k, row] = slot, values[entry]
                values[entry] = min(max(values[entry], clips[k, 0]), clips[k, 1])


@inlined
def _search(numbers: Array, edges: Array, count: Any, intervals: Array) -> None:
    """Binary searches without branches, side by side so that none waits for its last step."""
    while count > ONE:
        half = count >> ONE
        for row in range(intervals.size):
            is_above = edges[unvectorised(intervals[row] + half)] <= numbers[row]
            intervals[row] += half * unvectorised(np.uint64(is_above))  # or else it branches
        count -= half


@inlined
def _add_grid(grids: _Grids, k: int, located: Any, count: int, made: Any) -> None:
    """Append its entries to those that each row has in `made`. A 0 is written over."""
    (cells, shares), (ends, indices, values) = located, made
    first, second, third = grids.bases[k, 0], grids.bases[k, 1], grids.bases[k, 2]
    down, right = grids.strides[k, 0], grids.strides[k, 1]
    has_lower, has_right = grids.entries[k, 0] > ONE, grids.entries[k, 1] > ONE
    for layer in range(grids.entries[k, 2]):  # the third basis's functions
        start, scale = grids.starts[k] + layer, grids.scales[k]
        for row in range(count):
            feature = start + cells[first, row] * down + cells[second, row] * right
            feature, at = feature + cells[third, row], ends[row]
            whole = scale * (shares[third, row] if layer else 1 - shares[third, row])
            lower, share = whole * shares[first, row], shares[second, row]
            indices[at], values[at] = feature, (whole - lower) * (1 - share)
            at += np.uint64(values[at] != 0)
            if has_right:
                indices[at], values[at] = feature + right, (whole - lower) * share
                at += np.uint64(values[at] != 0)
            if has_lower:
                indices[at], values[at] = feature + down, lower * (1 - share)
                at += np.uint64(values[at] != 0)
                if has_right:
                    indices[at], values[at] = feature + down + right, lower * share
                    at += np.uint64(values[at] != 0)
            ends[row] = at


@large
@kernel
def _expand(
    rows: Any, count: int, width: int, variables: _VariableArrays, bases: _Bases, grids: _Grids
) -> None:
    """Move each row's entries to the front, and follow them with up to `width` of the grids'."""
    (offsets, indices, values), step = rows, max(_LEAST_ROWS, _ENTRIES_AT_ONCE // (width + 32))
    intervals = np.empty((variables.absent.size, step), np.uint64)
    numbers, bounds = np.zeros(intervals.shape), np.empty(step + 1, np.uint64)
    cells = np.zeros((bases.shifts.size + 1, step), np.uint64)
    shares, ends = np.zeros(cells.shape), np.empty(step, np.uint64)
    new_indices, new_values = np.empty(step * width, np.uint32), np.empty(step * width)
    bounds[step], at, offsets[0] = offsets[0], _ZERO, _ZERO
    for first in range(0, count, step):
        size, bounds[0] = min(step, count - first), bounds[step]
        for row in range(size):
            bounds[row + 1], ends[row] = offsets[first + row + 1], row * width
        _note_variables(rows, bounds[: size + 1], variables, (intervals, numbers))
        for k in range(len(numbers)):
            _search(numbers[k], variables.edges, variables.counts[k], intervals[k, :size])
        for k in range(bases.shifts.size):
            owner, shift = bases.variables[k], bases.shifts[k]
            for row in range(size):
                place = unvectorised(intervals[owner, row] + shift)
                share = (numbers[owner, row] - bases.lows[place]) * bases.slopes[place]
                cells[k, row], shares[k, row] = bases.cells[place], min(max(share, 0.0), 1.0)
        for k in range(grids.starts.size):
            _add_grid(grids, k, (cells, shares), size, (ends, new_indices, new_values))
        for row in range(size):
            for entry in range(bounds[row], bounds[row + 1]):
                indices[at], values[at] = indices[entry], values[entry]
                at += np.uint64(values[at] != 0)
            start = np.uint64(row * width)
            for entry in range(ends[row] - start):
                indices[at + entry] = new_indices[start + entry]
                values[at + entry] = new_values[start + entry]
            offsets[first + row + 1] = at = at + ends[row] - start

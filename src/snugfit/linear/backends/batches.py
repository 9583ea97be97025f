"""The kernel of mini-batch dual ascent: all rows of a batch step against the same weights."""

from typing import Any

import numpy as np

from snugfit.data.rows import ONE, Rows, column_of, prefetch_entries, rows_ahead, value_of
from snugfit.execution.sweep import Share
from snugfit.linear.backends.ascent import MiniBatch
from snugfit.linear.backends.batch_weights import (
    SAFETY,
    AscentState,
    Constants,
    TieredFeatures,
    collect,
    update,
)
from snugfit.linear.objective.loss import step
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import inlined, kernel, large, prefetch
from snugfit.runtime.reproducible import untied
from snugfit.runtime.team import meet, team_size

_TILE = 64  # rows, whose entries stay in the CPU's cache from their scores to their sums
_FOUR = np.uint64(4)


@large
@kernel
def advance(
    loss: Any,
    given: Constants,
    features: TieredFeatures,
    model: AscentState,
    batch: MiniBatch,
    scores: Array,
    share: Share,
    start: int,
    end: int,
) -> None:
    """See `Stepper.advance`. `scores` become those of the frozen weights."""
    barrier, thread = share.barrier, share.thread
    scratch, ahead = np.empty((2, _TILE)), rows_ahead(batch.rows, batch.duals.size)
    for stage in range(start, end):
        number = stage // 2
        top = _top_tier(number)
        if stage % 2 == 0:
            place, intercept = number - share.first_batch, model.scalars[thread].intercept
            for first in range(share.bounds[place], share.bounds[place + 1], _TILE):
                order, count = share.order[first:], min(_TILE, share.bounds[place + 1] - first)
                sums, tile = model.sums[thread], scratch[:, :count]
                _score(batch.rows, order, ahead, model.table, sums[1:], scores, tile)
                _step(loss, given, batch, order[:count], intercept, scores, scratch)
                _scatter(batch.rows, order, scratch[0, :count], sums)
            if not meet(barrier, thread):
                return
            collect(given, features, model, top, team_size(barrier), thread)
        elif not update(given, features, model, top, barrier, thread):
            return


@inlined
def _top_tier(batch: int) -> int:
    """The last of the tiers that are updated after this batch."""
    tier = 0
    while batch >> tier & 1:
        tier += 1
    return tier


@inlined
def _prefetch_column(indices: Array | None, entry: Any, array: Array) -> None:
    if indices is not None:
        prefetch(array, np.uint64(indices[entry]))


@inlined
def _score(
    rows: Rows, order: Array, ahead: int, table: Array, sums: Array, scores: Array, out: Array
) -> None:
    """Each row's frozen score, and in `out` the live one's change and its response to the row."""
    last = order.size - 1
    for place in range(out.shape[1]):
        prefetch(rows.offsets, np.uint64(order[min(place + 3 * ahead, last)]))
        prefetch_entries(rows, np.uint64(order[min(place + 2 * ahead, last)]))
        row, soon = np.uint64(order[place]), np.uint64(order[min(place + ahead, last)])
        start, end = rows.offsets[row], rows.offsets[row + ONE]
        # This row may be longer than the one that comes soon, and must not lead past its end.
        lead = min(rows.offsets[soon], max(rows.offsets[soon + ONE], end - start) - (end - start))
        frozen, change, response, lead = 0.0, np.float32(0), np.float32(0), lead - start
        for entry in range(start, end):
            _prefetch_column(rows.indices, entry + lead, table)
            _prefetch_column(rows.indices, entry, sums)
            found = table[column_of(rows.indices, entry, start)]
            value = value_of(rows.values, entry)
            frozen += value * found.frozen
            change += np.float32(value) * found.change
            response += (np.float32(value) * found.response) ** 2
        scores[row], out[0, place], out[1, place] = frozen, change, response


@inlined
def _step(
    loss: Any,
    given: Constants,
    batch: MiniBatch,
    order: Array,
    intercept: float,
    scores: Array,
    scratch: Array,
) -> None:
    """Update the duals, and leave C u Δa in the first row of `scratch`."""
    for place in range(order.size):
        row = np.uint64(order[place])
        cost, old = given.C * batch.weights[row], batch.duals[row]
        if cost == 0:
            scores[row] = scratch[0, place] = 0
            continue
        score = scores[row] + scratch[0, place] + intercept
        response = max(SAFETY * scratch[1, place], given.least_response)
        new = step(loss, batch.targets[row], score, old, cost * response)
        batch.duals[row], scratch[0, place] = new, cost * (new - old)
        scores[row] += given.intercept


@inlined
def _term(values: Array | None, entry: Any, scale: float) -> float:
    return scale if values is None else untied(scale * values[entry])


@inlined
def _scatter(rows: Rows, order: Array, scales: Array, all_sums: Array) -> None:
    sums, (_, indices, values) = all_sums[1:], rows
    for place in range(scales.size):
        if scales[place] == 0:
            continue
        row = np.uint64(order[place])
        start, end, scale = rows.offsets[row], rows.offsets[row + ONE], untied(scales[place])
        all_sums[0], rest = all_sums[0] + scale, start
        # Four columns are read before any is written: a load waits for earlier stores' places.
        while indices is not None and rest + _FOUR <= end:
            entries = rest, rest + ONE, rest + ONE + ONE, rest + _FOUR - ONE
            columns = (
                column_of(indices, entries[0], start),
                column_of(indices, entries[1], start),
                column_of(indices, entries[2], start),
                column_of(indices, entries[3], start),
            )
            for k in range(4):
                sums[columns[k]] += _term(values, entries[k], scale)
            rest += _FOUR
        for entry in range(rest, end):
            sums[column_of(indices, entry, start)] += _term(values, entry, scale)

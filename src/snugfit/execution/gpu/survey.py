"""The features' sums and squares, from rows that a GPU holds."""

import numpy as np
import torch

from snugfit.data.products import SquareSums
from snugfit.execution.gpu.budget import ALIGNMENT, sums_length
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.products import DeviceSquareSums, DeviceSums, Ranks, spans
from snugfit.execution.shard import Shard
from snugfit.memory.arrays import Array


def first_row(shard: Shard) -> Array:
    """Of the caller's tensor, among those that have weight."""
    used = (each.row_numbers()[each.weights > 0] for each in shard.labels())
    number = int(next((each[0] for each in used if each.size), 0))
    return shard.source.tensor[number].cpu().double().numpy()


def squares_about(shard: Shard, shifts: Array) -> list[Array] | None:
    """What the pass `SquaresAbout` gives, with sums. None if the GPU cannot tell."""
    gpu, source = gpu_of(shard), shard.source
    if not gpu.clear_for(36 * sums_length(source.features, source.rows) + 16 * ALIGNMENT):
        return None
    assert gpu.held is not None
    ranks, weights = Ranks.by(np.zeros(source.features), gpu, source), gpu.held.weights
    squares = DeviceSquareSums(gpu, source, ranks, 1, gpu.bus.upload(shifts, torch.float64))
    sums, rows = DeviceSums(gpu, source, ranks, 1), source.rows
    used = gpu.arena.take(gpu.rows_at_once(8, 1), dtype=torch.float64).fill_(1)
    for span in spans(source.rows, len(used)):
        if weights is not None:
            rows -= len(span) - int(
                torch.sign(weights[span.start : span.stop], out=used[: len(span)]).sum()
            )
        squares.add(gpu.held, span, used)
        sums.add(gpu.held, span, used)
    found = SquareSums(source.layout, shifts)
    found.take(rows, *(each if each is None else each[0] for each in squares.fetch()))
    return [np.array(rows), np.asarray(found.stored), found.result(), sums.fetch()[:, 0]]

"""Scores of the rows that a GPU holds."""

from collections.abc import Iterator

import numpy as np
import torch

from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.products import Tile, spans, times
from snugfit.execution.shard import Shard
from snugfit.memory.arrays import Array


def held_scores(shard: Shard, matrix: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    """X M in float64, with the rows' targets, weights and numbers in the shard.

    The rows come as they lie on the device, which is in order for the caller's own tensor.
    """
    gpu, source, width = gpu_of(shard), shard.source, matrix.shape[1]
    held, fetch, tile = gpu.held, gpu.bus.fetch, Tile.of(source, gpu.device.tuning, width)
    assert held is not None
    step = max(1, shard.footprint.window // shard.footprint.row)
    weights = gpu.bus.upload(matrix, torch.float64)
    out = gpu.arena.take(min(step, gpu.rows_at_once(8 * width, 1)), width, dtype=torch.float64)
    for span in spans(source.rows, len(out)):
        with gpu.bus.turn():
            times(tile, held, span, weights, out)
        rows = slice(span.start, span.stop)
        yield (
            fetch(out[: len(span)]),
            fetch(held.labels[rows]),
            np.ones(len(span)) if held.weights is None else fetch(held.weights[rows]),
            np.arange(span.start, span.stop)
            if held.numbers is None
            else fetch(held.numbers[rows]).astype(np.int64),
        )
        shard.job.advance(span.stop / source.rows)

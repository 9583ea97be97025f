"""What a solver wants to know of the features before it starts.

Rows of any weight but 0 count equally.
"""

from collections.abc import Iterable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.products import SquareSums
from snugfit.data.rows import Layout, sum_rows
from snugfit.data.scanning import Scanner
from snugfit.data.source import Source
from snugfit.data.windows import Window, WindowShape, in_order
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_SAMPLE_BYTES = 2 * 10**6
_ROW_BYTES = 16


class Glance(NamedTuple):
    """Of a few blocks from all over the data."""

    mean_square: float  # of ‖x‖
    square_of_mean: float


def glance(source: Source, job: Job) -> Glance:
    return Glance(*np.mean(list(source.gather(_glance, job)), axis=0).tolist())


def mean_of(means: Iterable[Array]) -> Array:
    """Exact where they are all the same."""
    result: Any = 0.0
    for count, each in enumerate(means, 1):
        result = result + (each - result) / count
    return result


def load_glance_kernels(layout: Layout) -> None:
    sum_rows(layout.allocate(0, 0), np.empty(0), np.empty(0))


def load_column_kernels(layout: Layout) -> None:
    SquareSums(layout, np.empty(0)).add(layout.allocate(0, 0), np.empty(0))


def sample_means(source: Source) -> Array:
    """Exact for a feature that is constant in the sample."""
    sample = _sample(source)
    used, first = _used(sample), np.zeros(source.features)
    sum_rows(sample.rows, used[: used.argmax() + 1], first)
    spread = SquareSums(source.layout, first)
    spread.add(sample.rows, used)
    return np.where(spread.result() == 0, first, _means(sample, source.features))


def _glance(source: Source, job: Job) -> Glance:
    with job.loading_kernels():
        load_glance_kernels(source.layout)
    with job.budget.reserve(8 * source.features + 2 * _SAMPLE_BYTES, "a look at the features"):
        sample = _sample(source)
        means = _means(sample, source.features)
    entries, values = int(sample.rows.offsets[sample.count]), sample.rows.values
    with np.errstate(over="ignore"):
        used = None if values is None else values[:entries]
        squares = entries if used is None else np.einsum("i,i", used, used, dtype=np.float64)
        return Glance(float(squares) / sample.count, float(np.einsum("i,i", means, means)))


def square_sums(
    source: Source, scanner: Scanner, shape: WindowShape, shifts: Array, every: int = 1
) -> SquareSums:
    """Σ (x - shift)² over the rows of one block in `every`."""
    total = SquareSums(source.layout, shifts)
    apart = sums_apart(source.features, shape)

    def prepare(_: int, window: Window) -> SquareSums | None:
        if not apart:
            return None
        sums = SquareSums(source.layout, shifts)
        sums.add(window.rows, _used(window))
        return sums

    hands = [every * hand for hand in in_order(source.block_rows[::every].size, shape.blocks)]
    with closing(scanner.scan(hands, prepare)) as windows:
        for window, sums in windows:
            if sums:
                total.merge(sums)
            else:
                total.add(window.rows, _used(window))
    return total


def sums_apart(size: int, shape: WindowShape) -> bool:
    """Whether each window should get `size` sums of its own, so that any thread can add them."""
    return size <= shape.entries // 4


def _sample(source: Source) -> Window:
    shape = WindowShape.within(source, _SAMPLE_BYTES, _ROW_BYTES)
    window = Window(source, shape, None)
    window.fill(np.linspace(0, source.block_rows.size - 1, shape.blocks).round().astype(int))
    return window


def _means(sample: Window, features: int) -> Array:
    means = np.zeros(features)
    sum_rows(sample.rows, used := _used(sample), means)
    means /= max(1, used.sum())
    return means


def _used(window: Window) -> Array:
    return (window.weights > 0).astype(float)

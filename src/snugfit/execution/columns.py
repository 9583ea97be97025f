"""What a solver wants to know of the features before it starts.

Rows of any weight but 0 count equally.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.data.products import SquareSums
from snugfit.data.rows import sum_rows
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.executor import Executor, Pass
from snugfit.execution.footprint import WINDOW_BYTES, Footprint
from snugfit.execution.shard import Shard
from snugfit.memory.arrays import Array
from snugfit.runtime.threads import Result

_SAMPLE_BYTES = 2 * 10**6
_ROW_BYTES = 16
_SURVEY_VECTORS = 4


class RowNorms(NamedTuple):
    """Of a few blocks from all over the data."""

    mean_square: float  # of ‖x‖
    square_of_mean: float


class FeatureMoments(NamedTuple):
    rows: float
    counts: Array  # of each feature's stored entries
    means: Array
    norms: Array  # of the features less their means. Exactly 0 for a constant

    @classmethod
    def of_ones(cls, rows: float, counts: Array) -> "FeatureMoments":
        """Their squares and their sums are their counts."""
        means = counts / rows
        return cls(rows, counts, means, np.sqrt(counts * (1 - means)))


class FeatureSums(NamedTuple):
    """Of a shard that has a GPU, which answers later questions from this without reading a row."""

    rows: float
    stored: Array  # entries of each feature
    shifts: Array
    squares: Array  # about those
    sums: Array

    def squares_about(self, shifts: Array | float) -> Array:
        by = self.shifts - shifts
        moved = self.squares + by * (2 * (self.sums - self.rows * self.shifts) + self.rows * by)
        return np.maximum(moved, 1e-9 * self.squares)  # only a constant may come to 0


def load_column_kernels(source: Source) -> None:
    rows, nothing = source.layout.allocate(0, 0), np.empty(0)
    sum_rows(rows, nothing, nothing)
    SquareSums(source.layout, nothing).add(rows, nothing)


def sample_norms(source: Source, executor: Executor) -> RowNorms:
    needs = Footprint(
        _SAMPLE_BYTES, _ROW_BYTES, shard=8 * source.features, load_kernels=load_column_kernels
    )
    return RowNorms(*executor.run_once(_SampleNorms(), needs, "a look at the features").tolist())


def survey(source: Source, executor: Executor) -> int:
    """Leave a `FeatureSums` with each GPU. Returns the bytes that one takes."""
    size = _SURVEY_VECTORS * 8 * source.features
    needs = Footprint(WINDOW_BYTES, _ROW_BYTES, shard=2 * size, thread=size, device=1)
    needs = needs._replace(load_kernels=load_column_kernels)
    executor.run_once(_Surveying(), needs, f"a look at {source.features:,} features")
    return size


def moments(source: Source, executor: Executor) -> FeatureMoments:
    """From one pass over all the rows."""
    vector, ones = 8 * source.features, source.layout.value_type is None
    each = vector * (1 if ones else 3)
    needs = Footprint(
        row=_ROW_BYTES, solver=2 * vector, shard=each + 2 * vector * (not ones), thread=each
    )._replace(message=each, load_kernels=load_column_kernels)
    with executor.open(lambda _: needs, 0, f"a look at {source.features:,} features") as (_, run):
        if ones:
            return FeatureMoments.of_ones(*run(_Counts()))
        shifts = run(SampleMeans())
        rows, counts, squares, means = run(SquaresAbout(shifts, with_sums=True))
        means /= rows
        np.copyto(means, shifts, where=squares == 0)
        shifts -= means
        squares -= np.minimum(rows * shifts * shifts, (1 - 1e-9) * squares)
        return FeatureMoments(
            rows, np.broadcast_to(counts, means.size), means, np.sqrt(squares, squares)
        )


class _Surveying(Pass[None]):
    @np.errstate(over="ignore", invalid="ignore")
    def run(self, shard: Shard) -> None:
        from snugfit.execution.gpu import survey

        is_in_place = shard.source.tensor is not None
        shifts = survey.first_row(shard) if is_in_place else SampleMeans().run(shard)[1]
        found = survey.squares_about(shard, shifts) or SquaresAbout(shifts, True).run(shard)
        shard.source.gpu.kept[FeatureSums] = FeatureSums(
            float(found[0]), found[1], shifts, *found[2:]
        )


class _AboutFeatures(Pass[Result]):
    @np.errstate(over="ignore", invalid="ignore")
    def run_on_gpu(self, shard: Shard) -> Result:
        known = shard.source.gpu.kept.get(FeatureSums)
        return self._from(known) if known else self.run(shard)

    @abstractmethod
    def _from(self, known: FeatureSums) -> Result: ...


class _Averaged(_AboutFeatures[tuple[int, Array]]):
    """The mean over the shards, which is exact where they all agree."""

    def combine(self, first: tuple[int, Array], second: tuple[int, Array]) -> tuple[int, Array]:
        count = first[0] + second[0]
        return count, first[1] + (second[1] - first[1]) * (second[0] / count)

    def finish(self, total: tuple[int, Array], shard: Shard) -> Array:
        return total[1]


class _SampleNorms(_Averaged):
    @np.errstate(over="ignore", invalid="ignore")
    def run(self, shard: Shard) -> tuple[int, Array]:
        with shard.sample(_SAMPLE_BYTES) as sample:
            means = _means(sample, shard.source.features)
            entries, values = int(sample.rows.offsets[sample.count]), sample.rows.values
            used = None if values is None else values[:entries]
            squares = entries if used is None else np.einsum("i,i", used, used, dtype=np.float64)
            return 1, np.array([squares / sample.count, np.einsum("i,i", means, means)])

    def _from(self, known: FeatureSums) -> tuple[int, Array]:
        means = known.sums / max(1, known.rows)
        return 1, np.array([known.squares_about(0.0).sum() / max(1, known.rows), means @ means])


class SampleMeans(_Averaged):
    """The features' means, roughly. Exact for a feature that is constant in the sample."""

    def run(self, shard: Shard) -> tuple[int, Array]:
        source = shard.source
        with shard.sample(_SAMPLE_BYTES) as sample:
            used, first = _used(sample), np.zeros(source.features)
            sum_rows(sample.rows, used[: used.argmax() + 1], first)
            about_first = SquareSums(source.layout, first)
            about_first.add(sample.rows, used)
            return 1, np.where(about_first.result() == 0, first, _means(sample, source.features))

    def _from(self, known: FeatureSums) -> tuple[int, Array]:
        return 1, np.where(known.squares == 0, known.shifts, known.sums / max(1, known.rows))


class _SumsPass(_AboutFeatures[list[Array]]):
    def combine(self, first: list[Array], second: list[Array]) -> list[Array]:
        for ours, theirs in zip(first, second, strict=True):
            ours += theirs
        return first

    def run(self, shard: Shard) -> list[Array]:
        return shard.reduce(partial(self._of, shard.source), self.combine, shard.rows_per_sum)

    @abstractmethod
    def _of(self, source: Source, windows: Iterator[Window]) -> list[Array]: ...


class _Counts(_SumsPass):
    def _of(self, source: Source, windows: Iterator[Window]) -> list[Array]:
        rows, counts = np.zeros(()), np.zeros(source.features)
        for window in windows:
            sum_rows(window.rows, used := _used(window), counts)
            rows += used.sum()
        return [rows, counts]

    def _from(self, known: FeatureSums) -> list[Array]:
        return [np.array(known.rows), known.sums.copy()]


@dataclass
class SquaresAbout(_SumsPass):
    """The rows, each feature's stored entries, Σ (x - shift)², and perhaps Σ x."""

    shifts: Array
    with_sums: bool = False

    def _of(self, source: Source, windows: Iterator[Window]) -> list[Array]:
        squares = SquareSums(source.layout, self.shifts)
        sums = np.zeros(source.features * self.with_sums)
        for window in windows:
            squares.add(window.rows, used := _used(window))
            if self.with_sums:
                sum_rows(window.rows, used, sums)
        return [np.array(squares.weight), np.asarray(squares.stored), squares.result(), sums]

    def _from(self, known: FeatureSums) -> list[Array]:
        sums = known.sums[: known.sums.size * self.with_sums].copy()
        return [np.array(known.rows), known.stored.copy(), known.squares_about(self.shifts), sums]


def _means(sample: Window, features: int) -> Array:
    means = np.zeros(features)
    sum_rows(sample.rows, used := _used(sample), means)
    means /= max(1, used.sum())
    return means


def _used(window: Window) -> Array:
    return (window.weights > 0).astype(float)

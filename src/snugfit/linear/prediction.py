"""Scoring data with fitted weights, window after window, in the order of its rows."""

import dataclasses
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.data.products import WIDENING_BYTES, load_products, times
from snugfit.data.scanning import Scanner
from snugfit.data.source import MESSAGE_COPIES, Source
from snugfit.data.windows import LabelEncoder, Window, WindowShape, in_order
from snugfit.linear.model import LinearModel
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.blas import BUFFER_BYTES, serial_blas
from snugfit.runtime.job import Job
from snugfit.runtime.threads import in_flight, threads_within

_WINDOW_BYTES = 4 * MB
_ROW_BYTES, _SCORE_BYTES = 150, 64  # for the scores, and for what the caller makes of them


class Scored(NamedTuple):
    scores: Array  # a column for each row of the models' `coef`
    targets: Array  # meaningless unless labels were asked for
    weights: Array
    row_numbers: Array


class Scores(NamedTuple):
    windows: Iterator[Scored]
    spare_bytes: int  # reserved for the caller


@contextmanager
def score_windows(
    models: list[LinearModel],
    source: Source,
    job: Job,
    *,
    encode: LabelEncoder | None = None,
    spare: tuple[int, int] = (0, 0),
) -> Iterator[Scores]:
    """Score `source`. `spare` is the least and the most memory that the caller needs meanwhile."""
    width, features = sum(len(model.coef) for model in models), models[0].coef.shape[1]
    if source.worker_room:
        bare = [dataclasses.replace(model, encoding=None) for model in models]
        size = spare[0] + 8 * MESSAGE_COPIES * width * features
        with job.budget.reserve(size, f"scoring {source.rows:,} rows"):
            scored = source.stream(partial(_on_a_worker, bare, encode), job, 8 * (width + 3))
            with closing(scored) as windows:
                yield Scores(windows, spare[0])
        return
    with job.loading_kernels():
        load_products(source.layout, {min(2, width)})
    shape = WindowShape.within(source, _WINDOW_BYTES, _ROW_BYTES + _SCORE_BYTES * width)
    blas = (BUFFER_BYTES + WIDENING_BYTES) * (width > 1)

    def cost(threads: int) -> int:
        windows = in_flight(threads) * (shape.size + source.read_bytes)
        return 8 * width * features + windows + threads * blas

    least, most = cost(1) + spare[0], cost(job.threads) + spare[1]
    with job.budget.reserve(least, f"scoring {source.rows:,} rows", most=most) as granted:
        threads = threads_within(granted - spare[0], cost, job.threads)
        scanner = Scanner(source, shape, encode, threads, job)
        hands = in_order(source.block_rows.size, shape.blocks)
        job.progress.stage("Scoring")
        with serial_blas(), closing(_scored(models, source, scanner, hands)) as windows:
            yield Scores(windows, granted - cost(threads))


def _on_a_worker(
    models: list[LinearModel], encode: LabelEncoder | None, source: Source, job: Job
) -> list[Scored]:
    with score_windows(models, source, job, encode=encode) as (windows, _):
        return list(windows)


def _scored(
    models: list[LinearModel], source: Source, scanner: Scanner, hands: list[Array]
) -> Generator[Scored]:
    unseen = models[0].coef.shape[1]  # the row of every index that the models have no weight for
    intercepts = np.concatenate([model.intercept for model in models])
    weights = np.zeros((unseen + (not source.layout.dense), intercepts.size))
    np.concatenate([model.coef.T for model in models], axis=1, out=weights[:unseen])

    def score(_: int, window: Window) -> Scored:
        if window.rows.indices is not None:
            indices = window.rows.indices[: window.rows.offsets[window.count]]
            np.minimum(indices, unseen, out=indices)
        scores, numbers = (
            times(window.rows, window.count, weights) + intercepts,
            window.row_numbers(),
        )
        used = source.is_used(numbers) if source.share else np.ones(window.count, bool)
        return Scored(scores[used], window.targets[used], window.weights[used], numbers[used])

    with closing(scanner.scan(hands, score)) as scored:
        yield from (each for _, each in scored if each.row_numbers.size)

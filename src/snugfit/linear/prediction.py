"""Scoring data with a fitted model, window after window, in the order of its rows."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from snugfit.data.rows import score_rows
from snugfit.data.source import Source
from snugfit.data.windows import Window, WindowShape, in_order
from snugfit.linear.model import LinearModel
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.memory.pool import Pool
from snugfit.runtime.job import Job
from snugfit.runtime.threads import in_flight, ordered_map, threads_within

_WINDOW_BYTES = 4 * MB
_ROW_BYTES = 200  # for the scores, and for what the caller makes of them


class Scored(NamedTuple):
    scores: Array
    targets: Array  # meaningless unless labels were asked for


class Scores(NamedTuple):
    windows: Iterator[Scored]
    spare_bytes: int  # reserved for the caller


def load_scoring_kernel(source: Source) -> None:
    score_rows(source.layout.allocate(0, 0), np.empty(0), 0.0, np.empty(0))


@contextmanager
def score_windows(
    model: LinearModel,
    source: Source,
    job: Job,
    *,
    labelled: bool = False,
    spare: tuple[int, int] = (0, 0),
) -> Iterator[Scores]:
    """Score `source`. `spare` is the least and the most memory that the caller needs meanwhile."""
    with job.loading_kernels():
        load_scoring_kernel(source)
    shape = WindowShape.within(source, _WINDOW_BYTES, _ROW_BYTES)

    def cost(threads: int) -> int:
        return model.coef.nbytes + in_flight(threads) * (shape.size + source.read_bytes)

    least, most = cost(1) + spare[0], cost(job.threads) + spare[1]
    with job.budget.reserve(least, f"scoring {source.rows:,} rows", most=most) as granted:
        threads = threads_within(granted - spare[0], cost, job.threads)
        pool = Pool(
            lambda: Window(source, shape, model.targets if labelled else None, weighted=False),
            threads,
        )
        hands = in_order(source.block_rows.size, shape.blocks)
        with closing(_scored(model, hands, pool, threads, job)) as windows:
            yield Scores(windows, granted - cost(threads))


def _scored(
    model: LinearModel, hands: list[Array], pool: Pool[Window], threads: int, job: Job
) -> Generator[Scored]:
    unseen = model.coef.shape[1]  # the column of every index that the model has no weight for
    weights = np.append(model.coef[0].astype(np.float64, copy=False), 0.0)

    def score(blocks: Array) -> Scored:
        with pool.borrow() as window:
            window.fill(blocks)
            if window.rows.indices is not None:
                indices = window.rows.indices[: window.rows.offsets[window.count]]
                np.minimum(indices, unseen, out=indices)
            scores = np.empty(window.count)
            score_rows(window.rows, weights, float(model.intercept[0]), scores)
            used = window.weights > 0
            return Scored(scores[used], window.targets[used])

    job.progress.stage("Scoring")
    with closing(ordered_map(score, hands, threads)) as scored:
        for done, window in enumerate(scored, 1):
            yield window
            job.advance(done / len(hands))

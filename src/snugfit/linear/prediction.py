"""Scoring data with a fitted model, window after window, in the order of its rows."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from snugfit.data.rows import score_rows
from snugfit.data.source import Source
from snugfit.data.store.reader import Store
from snugfit.data.windows import Window, WindowShape, in_order
from snugfit.errors import InputError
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
    _match_columns(model, source, job)
    with job.loading_kernels():
        score_rows(source.layout.allocate(0, 0), np.empty(0), 0.0, np.empty(0))
    shape = WindowShape.within(source, _WINDOW_BYTES, _ROW_BYTES)

    def cost(threads: int) -> int:
        return model.coef.nbytes + in_flight(threads) * (shape.size + source.read_bytes)

    least, most = cost(1) + spare[0], cost(job.threads) + spare[1]
    with job.budget.reserve(least, f"scoring {source.rows:,} rows", most=most) as granted:
        threads = threads_within(granted - spare[0], cost, job.threads)
        pool = Pool(lambda: Window(source, shape, model.targets if labelled else None), threads)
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
            return Scored(scores, window.targets.copy())

    job.progress.stage("Scoring")
    with closing(ordered_map(score, hands, threads)) as scored:
        for done, window in enumerate(scored, 1):
            yield window
            job.progress.advance(done / len(hands))


def _match_columns(model: LinearModel, source: Source, job: Job) -> None:
    features = model.coef.shape[1]
    if not isinstance(source, Store) or source.first_index is None:
        if source.features != features:
            raise InputError(
                f"{source.name} has {source.features} features, but the model is expecting "
                f"{features} features as input."
            )
    elif source.first_index_stated:
        if model.first_index not in (None, source.first_index):
            job.progress.note(
                f"Index {source.first_index} of {source.name} is taken for the column that had "
                f"index {model.first_index} in training. If numbered alike, drop the option."
            )
    elif model.first_index is not None:
        source.count_from(model.first_index)  # this file's own guess may differ from the model's
    elif source.first_index == 1 and source.features != features:
        raise InputError(
            f"{source.name} has neither the index 0 nor the index {features} as its last, and the "
            "model was trained on arrays, so its first column may be index 0 or index 1. "
            "Pass --zero-based or --one-based (in Python, Dataset's zero_based)."
        )

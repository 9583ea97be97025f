"""Scoring data with fitted weights, window after window, in the order of its rows."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from snugfit.data.encoding import drift
from snugfit.data.products import WIDENING_BYTES, load_products, times
from snugfit.data.scanning import count_drift
from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, Window
from snugfit.execution.executor import executor_for
from snugfit.execution.footprint import Footprint
from snugfit.execution.gpu.budget import ALIGNMENT
from snugfit.execution.shard import Shard
from snugfit.linear.model import LinearModel
from snugfit.linear.solvers.placement import DeviceChoice, DeviceRequest
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB
from snugfit.runtime.blas import BUFFER_BYTES
from snugfit.runtime.job import Job

_WINDOW_BYTES = 4 * MB
_ROW_BYTES, _SCORE_BYTES = 150, 64  # for the scores, and for what the caller makes of them


class Scored(NamedTuple):
    scores: Array  # a column for each row of the models' `coef`
    targets: Array  # meaningless unless labels were asked for
    weights: Array
    row_numbers: Array
    split_keys: Array


@contextmanager
def score_windows(
    models: list[LinearModel],
    source: Source,
    job: Job,
    *,
    encode: LabelEncoder | None = None,
    spare: tuple[int, int] = (0, 0),
) -> Iterator[tuple[Iterator[Scored], int]]:
    """Yields the scores, and the caller's share of memory, between the two sizes of `spare`."""
    width, features = sum(len(model.coef) for model in models), models[0].coef.shape[1]
    needs = Footprint(
        _WINDOW_BYTES,
        _ROW_BYTES + _SCORE_BYTES * width,
        solver=spare[0],
        shard=8 * width * features,
        thread=(BUFFER_BYTES + WIDENING_BYTES) * (width > 1),
        message=8 * width * features,
        load_kernels=lambda rows: load_products(rows.layout, {min(2, width)}),
    )
    intercepts = np.concatenate([model.intercept for model in models])
    # A GPU holds rows without their offsets and split keys.
    may_be_held = not (source.offset or source.split_by)
    offsets = source.offset.values if source.offset else None  # a table's are among its features
    scan = partial(_scored, [model.coef for model in models], intercepts, may_be_held, offsets)
    purpose = f"scoring {source.rows:,} rows"
    with (
        source.offset_left_in(),
        executor_for(source, encode, job).stream(scan, needs, 8 * (width + 4), purpose) as windows,
        job.budget.reserve(0, purpose, most=spare[1] - spare[0]) as more,
    ):
        job.progress.stage("Scoring")
        yield windows, spare[0] + more


def drift_of(model: LinearModel, source: Source, job: Job) -> list[drift.Finding]:
    """The columns of a table that have moved from the training data. Each draws a warning too."""
    if not model.encoding or source.rows < drift.LEAST_ROWS:
        return []
    with job.budget.reserve(model.coef.shape[1], "finding drift"):
        empty = drift.DriftCounts(model.encoding, None if model.is_sparse else model.coef[0] != 0)
    findings = count_drift(source, empty, job).findings(model.encoding)
    for warning in drift.warnings_of(findings, model.encoding):
        job.progress.warn(warning)
    return findings


@contextmanager
def scoring_in_place(source: Source, job: Job, request: DeviceRequest) -> Iterator[None]:
    """In the block, rows that the caller has on a GPU are scored there."""
    request = DeviceRequest("cpu") if source.tensor is None else request
    with closing(DeviceChoice(request, job)) as placement:
        placement.start(source, None, fits=False)
        yield


def _scored(
    coefs: list[Array], intercepts: Array, may_be_held: bool, offsets: Array | None, shard: Shard
) -> Generator[Scored]:
    source = shard.source
    unseen = coefs[0].shape[1]  # the row of every index that the models have no weight for
    weights = np.zeros((unseen + (not source.layout.dense), intercepts.size))
    np.concatenate([coef.T for coef in coefs], axis=1, out=weights[:unseen])

    if may_be_held and source.gpu and source.gpu.clear_for(2 * weights.nbytes + 4 * ALIGNMENT):
        from snugfit.execution.gpu.scoring import held_scores

        for scores, targets, row_weights, numbers in held_scores(shard, weights):
            found = scores + intercepts, targets, row_weights, numbers, numbers
            used = source.is_used(numbers)
            yield Scored(*(each[used] for each in found))
        return

    def score(window: Window) -> Scored:
        if window.rows.indices is not None:
            indices = window.rows.indices[: window.rows.offsets[window.count]]
            np.minimum(indices, unseen, out=indices)
        scores = times(window.rows, window.count, weights) + intercepts
        scores += 0 if offsets is None else offsets[window.row_numbers(), np.newaxis]
        found = scores, window.targets, window.weights, window.row_numbers(), window.split_keys()
        used = window.is_used()
        return Scored(*(each[used] for each in found))

    with closing(shard.scan(score)) as scored:
        yield from (each for each in scored if each.row_numbers.size)

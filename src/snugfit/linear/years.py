"""Years that only held-out rows have. A split by time leaves them without a fitted weight."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snugfit.data.encoding.encoders import Calendar
from snugfit.data.windows import Window
from snugfit.execution.executor import Pass, executor_for
from snugfit.execution.footprint import Footprint
from snugfit.execution.shard import Shard
from snugfit.linear.solvers.task import View, Workspace
from snugfit.memory.arrays import Array


def fill_in_years(coef: Array, view: View, workspace: Workspace) -> None:
    """Give each the weights of the nearest year that was trained on, as a new year gets."""
    source, encode, job, *_ = workspace
    if not (source.encoding and source.split_by == "time"):
        return
    for encoder, start in zip(source.encoding.encoders, source.encoding.starts, strict=False):
        if not isinstance(encoder, Calendar):
            continue
        features = start + Calendar.YEAR + np.array(encoder.seen_years, int) - encoder.first_year
        if coef[:, features].any(axis=0).all():
            continue
        executor, needs = executor_for(source, encode, job), Footprint(row=60, thread=8 * 10**6)
        if (
            trained := features[executor.run_once(_Occurrence(view, features), needs, "the years")]
        ).size:
            nearest = np.abs(features[:, np.newaxis] - trained).argmin(axis=1)
            coef[:, features] = coef[:, trained[nearest]]


@dataclass
class _Occurrence(Pass[Array]):
    """Whether any row with weight has each of some features, which ascend."""

    view: View
    features: Array

    def run(self, shard: Shard) -> Array:
        return shard.reduce(self._of, self.combine)

    def combine(self, first: Array, second: Array) -> Array:
        return first | second

    def _of(self, windows: Iterator[Window]) -> Array:
        found = np.zeros(self.features.size, bool)
        for window in windows:
            offsets, indices, _ = window.rows
            assert indices is not None
            indices, ends = indices[: offsets[window.count]], offsets[1 : window.count + 1]
            entries = np.flatnonzero((self.features[0] <= indices) & (indices <= self.features[-1]))
            weights = self.view.of(window)[1][ends.view(np.int64).searchsorted(entries, "right")]
            found |= np.isin(self.features, indices[entries[weights > 0]])
        return found

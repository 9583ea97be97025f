"""The sums that standard errors are made from, in one pass over the rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from snugfit.data.products import as_matrix
from snugfit.data.source import Source
from snugfit.data.windows import LabelEncoder, Window
from snugfit.execution.columns import SampleMeans, load_column_kernels
from snugfit.execution.executor import Pass, executor_for
from snugfit.execution.footprint import LEAST_WINDOW_BYTES, Footprint
from snugfit.execution.shard import Shard
from snugfit.linear.model import LinearModel
from snugfit.linear.objective.loss import TINY, Loss
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job

_ROW_BYTES, _WINDOW_COPIES = 200, 12  # in float64 or with values, weighted, and transposed
_MATRICES_TO_SUM = 9  # the four sums and a sparse product, or later what is solved from them


class Information(NamedTuple):
    """Of a constant, which comes first, and the features less their `shifts`."""

    grams: Array  # plain, and times Fisher's curvature, the loss's own, and its squared slope
    weights: Array  # of the rows, times each feature
    totals: Array  # the rows that have weight, and Pearson's χ²
    shifts: Array
    coef: Array  # the model's weights of that constant and those features


def information(model: LinearModel, source: Source, encode: LabelEncoder, job: Job) -> Information:
    features, executor = model.coef.shape[1], executor_for(source, encode, job)
    matrix = 8 * (features + 1) ** 2
    thread = _MATRICES_TO_SUM * matrix + _WINDOW_COPIES * LEAST_WINDOW_BYTES
    needs = Footprint(row=_ROW_BYTES, shard=4 * matrix, thread=thread, message=4 * matrix)
    needs = needs._replace(load_kernels=load_column_kernels)
    with executor.open(lambda _: needs, 0, f"standard errors of {features:,} features") as (_, run):
        is_centred = source.layout.dense and model.settings.fit_intercept
        shifts = run(SampleMeans()) if is_centred else np.zeros(features)
        coef = np.append(model.intercept[0] + model.coef[0] @ shifts, model.coef[0])
        return run(_Summing(model.predictor.loss, bool(model.classes), coef, shifts))


@dataclass
class _Summing(Pass[Information]):
    loss: Loss
    classifies: bool
    coef: Array  # after the intercept
    shifts: Array

    def run(self, shard: Shard) -> Information:
        return shard.reduce(partial(self._sum, shard.source), self.combine, shard.rows_per_sum)

    def combine(self, first: Information, second: Information) -> Information:
        for ours, theirs in zip(first[:3], second[:3], strict=True):
            ours += theirs
        return first

    def _sum(self, source: Source, windows: Iterator[Window]) -> Information:
        size, loss = self.coef.size, self.loss
        zeros = np.zeros((4, size, size)), np.zeros(size), np.zeros(2)
        found = Information(*zeros, self.shifts, self.coef)
        for window in windows:
            used = np.flatnonzero(window.weights)
            X, weights = self._design(window, source)[used], window.weights[used]
            scores, targets = X @ self.coef, window.targets[used]
            slopes = loss.slopes(2 * targets - 1 if self.classifies else targets, scores, 0)
            fishers = slopes.curvature
            if loss.has_deviance:
                fishers = loss.slopes(loss.predictions(scores), scores, 0).curvature
            own = slopes.curvature if loss.is_convex else fishers
            by_row = 1, fishers, own, weights * slopes.duals**2
            for gram, each in zip(found.grams, by_row, strict=True):
                scaled = scipy.sparse.diags_array(np.sqrt(weights * each)) @ X
                product = scaled.T @ scaled
                gram += product if source.layout.dense else product.toarray()
            found.weights[:] += weights @ X
            found.totals[:] += used.size, weights @ (slopes.duals**2 / np.maximum(fishers, TINY))
        return found

    def _design(self, window: Window, source: Source) -> Any:
        (offsets, indices, values), ones = window.rows, np.ones((window.count, 1))
        if indices is None:
            rows = as_matrix(window.rows, window.count, source.features)
            return np.hstack([ones, rows - self.shifts])
        end, shape = int(offsets[window.count]), (window.count, self.shifts.size + 1)
        # An index that the model has no weight for adds nothing.
        columns = np.minimum(indices[:end], self.shifts.size).astype(np.int32)
        values = np.ones(end) if values is None else values[:end].astype(float)
        starts = offsets[: window.count + 1].astype(np.int32)
        rows = scipy.sparse.csr_array((values, columns, starts), shape)[:, :-1]
        return scipy.sparse.hstack([scipy.sparse.csr_array(ones), rows], "csr")

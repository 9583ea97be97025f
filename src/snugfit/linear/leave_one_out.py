"""Ridge regression's exact leave-one-out predictions, for every strength, in two passes.

Without row i, its residual is the full fit's divided by 1 - uᵢ xᵢᵀ (Xᵀ U X + alpha)⁻¹ xᵢ.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from snugfit.data.label_sums import of_rows
from snugfit.data.products import as_matrix, load_products, times
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.columns import SampleMeans, load_column_kernels
from snugfit.execution.executor import Pass
from snugfit.execution.footprint import WINDOW_BYTES, Footprint
from snugfit.execution.shard import Shard
from snugfit.linear.fitting import Fitter
from snugfit.linear.prediction import Scored
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import BUFFER_BYTES

_SOLVER_MATRICES, _SHARD_MATRICES, _THREAD_MATRICES, _ROW_COPIES = 4, 2, 2, 4


@dataclass
class _Design(Pass[Array]):
    """The centred rows, with a 1 for an intercept, and their targets.

    As a pass it sums their Gram matrix, and beside it their products with the targets.
    """

    shifts: Array
    side: int
    columns: Array | None

    def run(self, shard: Shard) -> Array:
        selector = np.eye(self.shifts.size, self.side)
        return shard.reduce(partial(self._sum, selector), self.combine, self.side)

    def combine(self, first: Array, second: Array) -> Array:
        return np.add(first, second, first)

    def scored(self, basis: Array, shrinking: Array, fits: Array, shard: Shard) -> Iterator[Scored]:
        selector = np.eye(self.shifts.size, self.side)

        def score(window: Window) -> Scored:
            rows, labels = self._of(window, selector)
            rows = rows @ basis
            leverages = window.weights[:, np.newaxis] * (rows**2 @ shrinking)
            residuals = labels[:, np.newaxis] - np.tensordot(rows, fits, 1)
            left = np.maximum(1 - leverages, 1e-15)[..., np.newaxis]
            scores = (labels[:, np.newaxis] - residuals / left).reshape(len(rows), -1)
            targets, weights = window.targets.copy(), window.weights.copy()
            return Scored(
                scores, targets, weights, window.row_numbers(), window.split_keys().copy()
            )

        return shard.scan(score)

    def _sum(self, selector: Array, windows: Iterator[Window]) -> Array:
        side = self.side
        sums = np.zeros((side, side + (1 if self.columns is None else self.columns.shape[1])))
        for window in windows:
            (rows, labels), roots = self._of(window, selector), np.sqrt(window.weights)[:, None]
            rows *= roots
            sums[:, :side] += rows.T @ rows
            sums[:, side:] += rows.T @ (roots * labels)
        return sums

    def _of(self, window: Window, selector: Array) -> tuple[Array, Array]:
        features = self.shifts.size
        if window.rows.indices is None:
            rows = np.empty((window.count, self.side))
            rows[:, :features] = as_matrix(window.rows, window.count, features)
        else:
            rows = times(window.rows, window.count, selector)
        rows[:, :features] -= self.shifts
        rows[:, features:] = 1
        labels = of_rows(self.columns, window.targets, window.row_numbers())
        return rows, labels.reshape(len(rows), -1)


def left_out(fitter: Fitter, alphas: list[float], fit_intercept: bool) -> Generator[Scored]:
    """Windows with the targets' scores for each of `alphas`, side by side."""
    source, executor, targets = fitter.workspace.source, fitter.workspace.executor, fitter.targets
    side, width = source.features + fit_intercept, len(alphas) * targets.scores
    matrix, purpose = 8 * side * side, "leaving rows out"
    needs = Footprint(
        WINDOW_BYTES,
        8 * _ROW_COPIES * (side + width),
        solver=_SOLVER_MATRICES * matrix,
        shard=_SHARD_MATRICES * matrix,
        thread=_THREAD_MATRICES * matrix + BUFFER_BYTES,
        message=matrix,
        load_kernels=partial(_load_kernels, side),
    )
    with executor.open(lambda _: needs, 0, purpose) as (_, run):
        sums = run(design := _Design(run(SampleMeans()) * fit_intercept, side, targets.columns))
        basis, shrinking = _joint_basis(sums[:, :side], source.features, alphas)
        fits = (basis.T @ sums[:, side:])[:, np.newaxis] * shrinking[..., np.newaxis]
    del sums
    scan, needs = partial(design.scored, basis, shrinking, fits), needs._replace(solver=0)
    with executor.stream(scan, needs, 8 * (width + 4), purpose) as windows:
        yield from windows


def _load_kernels(side: int, source: Source) -> None:
    load_products(source.layout, {min(2, side)})
    load_column_kernels(source)


def _joint_basis(gram: Array, penalised: int, alphas: list[float]) -> tuple[Array, Array]:
    """T and d, such that (gram + alphaₖ)⁻¹ = T diag(d[:, k]) Tᵀ.

    It starts from a Cholesky factor, which, unlike eigenvectors, is blind to the columns' scales.
    """
    ridge = min(alphas) * (np.arange(len(gram)) < penalised)
    gram[np.diag_indices_from(gram)] += ridge + 1e-14 * gram.diagonal()
    inverse: Any = scipy.linalg.solve_triangular(
        np.linalg.cholesky(gram), np.eye(len(gram)), lower=True
    ).T
    values, vectors = np.linalg.eigh(inverse[:penalised].T @ inverse[:penalised])
    return inverse @ vectors, 1 / (1 + np.outer(values.clip(0), np.subtract(alphas, min(alphas))))

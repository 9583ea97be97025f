"""Ridge regression's exact leave-one-out predictions, for every strength, in two passes.

Without row i, its residual is the full fit's divided by 1 - uᵢ xᵢᵀ (Xᵀ U X + alpha)⁻¹ xᵢ.
"""

from collections.abc import Generator
from contextlib import closing
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from snugfit.data.columns import load_column_kernels, load_glance_kernels, mean_of, sample_means
from snugfit.data.products import as_matrix, load_products, times
from snugfit.data.scanning import Scanner
from snugfit.data.source import MESSAGE_COPIES, Source
from snugfit.data.windows import LabelEncoder, Window, WindowShape, in_order
from snugfit.linear.fitting import Fitter
from snugfit.linear.label_sums import of_rows
from snugfit.linear.prediction import Scored
from snugfit.linear.solvers.plan import WINDOW_BYTES
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import BUFFER_BYTES, serial_blas
from snugfit.runtime.job import Job

_MATRICES, _MATRICES_IN_A_PASS, _ROW_COPIES = 7, 3, 4


class _Design(NamedTuple):
    """The centred rows, with a 1 for an intercept, and their targets."""

    shifts: Array
    side: int
    encode: LabelEncoder
    columns: Array | None
    row_bytes: int

    def windows(self, source: Source, job: Job) -> Generator[tuple[Window, tuple[Array, Array]]]:
        shape, side = WindowShape.within(source, WINDOW_BYTES, self.row_bytes), self.side
        with job.loading_kernels():
            load_products(source.layout, {min(2, side)})
        size = (
            8 * _MATRICES_IN_A_PASS * side * side
            + shape.size
            + source.read_bytes
            + 2 * BUFFER_BYTES
        )
        with job.budget.reserve(size, "leaving rows out"), serial_blas():
            spread = np.eye(source.features, side)
            hands = in_order(source.block_rows.size, shape.blocks)
            scanner = Scanner(source, shape, self.encode, 1, job)
            yield from scanner.scan(hands, lambda _, window: self._of(window, spread))

    def _of(self, window: Window, spread: Array) -> tuple[Array, Array]:
        features = self.shifts.size
        if window.rows.indices is None:
            rows = np.empty((window.count, self.side))
            rows[:, :features] = as_matrix(window.rows, window.count, features)
        else:
            rows = times(window.rows, window.count, spread)
        rows[:, :features] -= self.shifts
        rows[:, features:] = 1
        labels = of_rows(self.columns, window.targets, window.row_numbers())
        return rows, labels.reshape(len(rows), -1)


def left_out(fitter: Fitter, alphas: list[float], fit_intercept: bool) -> Generator[Scored]:
    """Windows with the targets' scores for each of `alphas`, side by side."""
    (source, encode, job, *_), targets = fitter.workspace, fitter.targets
    side, width = source.features + fit_intercept, len(alphas) * targets.scores
    copies = _MATRICES + MESSAGE_COPIES * bool(source.worker_room)
    job.budget.require(8 * copies * side * side + 2 * BUFFER_BYTES, "leaving rows out")
    shifts = mean_of(source.gather(_means, job)) * fit_intercept
    design = _Design(shifts, side, encode, targets.columns, 8 * _ROW_COPIES * (side + width))
    sums = reduce(np.add, source.gather(partial(_sums, design, targets.scores), job))
    with serial_blas():
        basis, shrinking = _joint_basis(sums[:, :side], source.features, alphas)
        fits = (basis.T @ sums[:, side:])[:, np.newaxis] * shrinking[..., np.newaxis]
    del sums
    yield from source.stream(partial(_scored, design, basis, shrinking, fits), job, 8 * (width + 3))


def _means(source: Source, job: Job) -> Array:
    with job.loading_kernels():
        load_glance_kernels(source.layout)
        load_column_kernels(source.layout)
    return sample_means(source)


def _sums(design: _Design, scores: int, source: Source, job: Job) -> Array:
    """The Gram matrix, and beside it the products with the targets."""
    side = design.side
    sums = np.zeros((side, side + scores))
    with closing(design.windows(source, job)) as windows:
        for window, (rows, labels) in windows:
            roots = np.sqrt(window.weights)[:, np.newaxis]
            rows *= roots
            sums[:, :side] += rows.T @ rows
            sums[:, side:] += rows.T @ (roots * labels)
    return sums


def _scored(
    design: _Design, basis: Array, shrinking: Array, fits: Array, source: Source, job: Job
) -> Generator[Scored]:
    with closing(design.windows(source, job)) as windows:
        for window, (rows, labels) in windows:
            rows = rows @ basis
            leverages = window.weights[:, np.newaxis] * (rows**2 @ shrinking)
            residuals = labels[:, np.newaxis] - np.tensordot(rows, fits, 1)
            left = np.maximum(1 - leverages, 1e-15)[..., np.newaxis]
            scores = (labels[:, np.newaxis] - residuals / left).reshape(len(rows), -1)
            targets, weights = window.targets.copy(), window.weights.copy()
            yield Scored(scores, targets, weights, window.row_numbers())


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

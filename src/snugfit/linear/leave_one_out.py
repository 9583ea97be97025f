"""Ridge regression's exact leave-one-out predictions, for every strength, in two passes.

Without row i, its residual is the full fit's divided by 1 - uᵢ xᵢᵀ (Xᵀ U X + alpha)⁻¹ xᵢ.
"""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import scipy.linalg

from snugfit.data.columns import load_column_kernels, load_glance_kernels, sample_means
from snugfit.data.products import as_matrix, load_products, times
from snugfit.data.scanning import Scanner
from snugfit.data.windows import Window, WindowShape, in_order
from snugfit.linear.fitting import Fitter
from snugfit.linear.prediction import Scored
from snugfit.linear.solvers.plan import WINDOW_BYTES
from snugfit.memory.arrays import Array
from snugfit.runtime.blas import BUFFER_BYTES, serial_blas

_MATRICES, _ROW_COPIES = 7, 4


def left_out(fitter: Fitter, alphas: list[float], fit_intercept: bool) -> Generator[Scored]:
    """Windows with the targets' scores for each of `alphas`, side by side."""
    (source, encode, job, *_), targets = fitter.workspace, fitter.targets
    side = source.features + fit_intercept
    shape = WindowShape.within(
        source, WINDOW_BYTES, 8 * _ROW_COPIES * (side + len(alphas) * targets.scores)
    )
    with job.loading_kernels():
        load_glance_kernels(source.layout)
        load_column_kernels(source.layout)
        load_products(source.layout, {min(2, side)})
    size = 8 * _MATRICES * side * side + shape.size + source.read_bytes + 2 * BUFFER_BYTES
    with job.budget.reserve(size, "leaving rows out"), serial_blas():
        shifts = sample_means(source) * fit_intercept
        spread = np.eye(source.features, side)

        def design(_: int, window: Window) -> tuple[Array, Array]:
            if window.rows.indices is None:
                rows = np.empty((window.count, side))
                rows[:, : shifts.size] = as_matrix(window.rows, window.count, shifts.size)
            else:
                rows = times(window.rows, window.count, spread)
            rows[:, : shifts.size] -= shifts
            rows[:, shifts.size :] = 1
            return rows, targets.of_rows(window.targets, window.row_numbers()).reshape(
                len(rows), -1
            )

        scanner = Scanner(source, shape, encode, 1, job)
        hands = in_order(source.block_rows.size, shape.blocks)
        gram, moments = np.zeros((side, side)), np.zeros((side, targets.scores))
        with closing(scanner.scan(hands, design)) as windows:
            for window, (rows, labels) in windows:
                roots = np.sqrt(window.weights)[:, np.newaxis]
                rows *= roots
                gram += rows.T @ rows
                moments += rows.T @ (roots * labels)
        basis, shrinking = _joint_basis(gram, source.features, alphas)
        fits = (basis.T @ moments)[:, np.newaxis] * shrinking[..., np.newaxis]
        with closing(scanner.scan(hands, design)) as windows:
            for window, (rows, labels) in windows:
                rows = rows @ basis
                leverages = window.weights[:, np.newaxis] * (rows**2 @ shrinking)
                residuals = labels[:, np.newaxis] - np.tensordot(rows, fits, 1)
                scores = (
                    labels[:, np.newaxis]
                    - residuals / np.maximum(1 - leverages, 1e-15)[..., np.newaxis]
                )
                yield Scored(
                    scores.reshape(len(rows), -1),
                    window.targets,
                    window.weights,
                    window.row_numbers(),
                )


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

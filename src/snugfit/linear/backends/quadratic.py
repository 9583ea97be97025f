"""Minimising a quadratic model of the objective, with or without an L1 penalty."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from snugfit.memory.arrays import Array
from snugfit.runtime.formulas import shrink
from snugfit.runtime.kernels import kernel

_MOST_ROUNDS = 60
_COPIED_ROWS = 16


class Factor:
    """Solves (matrix + diag(ridge)) x = y, for a matrix that may be singular or a little worse."""

    def __init__(
        self, matrix: Array, ridge: Array, damping: float, among: Array | None = None
    ) -> None:
        """`damping` is the least share of the diagonal to add. `among` picks rows and columns."""
        among = np.arange(len(matrix)) if among is None else among
        diagonal = np.maximum(matrix.diagonal()[among], 0)
        self.upper, failed = np.empty((among.size, among.size)), 1
        while failed and among.size:
            _copy_upper(matrix, among, self.upper)
            damped = diagonal * (1 + damping) + ridge[among]
            np.fill_diagonal(self.upper, np.where(damped > 0, damped, 1))
            failed = scipy.linalg.lapack.dpotrf(self.upper.T, True, False, True)[1]
            if failed and damping > among.size:  # more than any correlations could need
                raise FloatingPointError("The curvature is not finite.")
            damping *= 30

    def solve(self, right: Array) -> Array:
        if not right.size:
            return right
        half = scipy.linalg.blas.dtrsv(self.upper.T, right, lower=True)
        return scipy.linalg.blas.dtrsv(self.upper.T, half, lower=True, trans=True)


class LowRankFactor:
    """Solves (Fᵀ F + diag(1 / inverses)) x = y, by Woodbury's identity.

    F has columns for the variables at `places` only. An inverse of 0 holds a variable at 0.
    """

    def __init__(self, F: Array, places: Array, inverses: Array) -> None:
        self._F, self._places, self._inverses = F, places, inverses
        used = np.flatnonzero(inverses[places])
        scaled = F.take(used, axis=1)
        scaled *= np.sqrt(inverses[places[used]])
        self._core = Factor(scaled @ scaled.T, np.ones(len(F)), 1e-15)

    def solve(self, right: Array) -> Array:
        out, places = right * self._inverses, self._places
        out[places] -= self._core.solve(self._F @ out[places]) @ self._F * self._inverses[places]
        return out


def nystrom_factor(rows: Array, pivots: Array, damping: float) -> Array:
    """Turns these rows of a matrix into F, where Fᵀ F is the least matrix that has them."""
    upper = Factor(rows.take(pivots, axis=1), np.zeros(pivots.size), damping).upper
    return scipy.linalg.blas.dtrsm(1, upper.T, rows.T, 1, 1, 1, overwrite_b=True).T


class Quadratic(NamedTuple):
    """½ Δᵀ (matrix + diag(ridge)) Δ + gradient·Δ + Σ max(low·z, high·z), where z = centre + Δ."""

    matrix: Array
    ridge: Array
    gradient: Array
    centre: Array
    lows: Array
    highs: Array

    def gradient_at(self, point: Array) -> Array:
        change = point - self.centre
        return self.gradient + self.matrix @ change + self.ridge * change

    def value(self, point: Array) -> float:
        smooth = (point - self.centre) @ (self.gradient + self.gradient_at(point)) / 2
        return float(smooth + self.l1_slopes(point) @ point)

    def l1_slopes(self, point: Array) -> Array:
        return np.where(point > 0, self.highs, np.where(point < 0, self.lows, 0))

    def residuals(self, point: Array, gradient: Array) -> Array:
        """The smallest subgradient."""
        resting = gradient + (-gradient).clip(self.lows, self.highs)
        return np.where(point == 0, resting, gradient + self.l1_slopes(point))


def load_quadratic_kernels(*, sparsifies: bool) -> None:
    if sparsifies:
        matrix, vector = np.empty((0, 0)), np.empty(0)
        _sweep(Quadratic(matrix, *[vector] * 5), vector, vector, vector, 0)


def minimise(model: Quadratic, start: Array, accuracy: float, damping: float) -> Array:
    """Until the subgradient is `accuracy` times that at the centre.

    Coordinate descent finds which variables leave 0. Newton steps on those do the rest, since
    their number does not depend on how strongly the features are correlated.
    """
    diagonal = model.matrix.diagonal() * (1 + damping) + model.ridge
    inverses = np.divide(1, diagonal, out=np.zeros(diagonal.size), where=diagonal > 0)

    def size(point: Array, gradient: Array) -> float:
        return float(model.residuals(point, gradient) ** 2 @ inverses)

    point, target = start.copy(), accuracy**2 * size(model.centre, model.gradient)
    gradient, signs = model.gradient_at(point), np.full(point.size, np.nan)
    for _ in range(_MOST_ROUNDS):
        # About as much time as a factorisation takes.
        _sweep(model, inverses, point, gradient, 2 + int(np.count_nonzero(point)) // 200)
        if size(point, gradient) <= target or np.array_equal(signs, np.sign(point)):
            break
        point = _newton_on_support(model, point, gradient, damping)
        gradient, signs = model.gradient_at(point), np.sign(point)
        if size(point, gradient) <= target:
            break
    return point


def _newton_on_support(model: Quadratic, point: Array, gradient: Array, damping: float) -> Array:
    """Follows Newton's step. A variable that reaches 0 stays there, and the others adjust."""
    penalised = model.lows < model.highs
    free = np.flatnonzero((point != 0) | ~penalised)
    factor, here = Factor(model.matrix, model.ridge, damping, free), point[free]
    step = -factor.solve((gradient + model.l1_slopes(point))[free])
    signs = np.sign(here) * penalised[free]
    rows, zeroed = factor.upper, 0
    while (crossing := np.flatnonzero((here + step) * signs < 0)).size:
        if not zeroed:
            inverse = scipy.linalg.lapack.dpotri(rows.T, True, True)[0].T  # its upper half
            rows = np.empty(inverse.shape)
        reaches = -here[crossing] / step[crossing]
        u, reach = crossing[reaches.argmin()], reaches.min()
        here += reach * step
        # The inverse among the others is its Schur complement, which `rows` factorise.
        row = np.append(inverse[:u, u], inverse[u, u:]) - rows[:zeroed, u] @ rows[:zeroed]
        if row[u] <= 0:
            step[:] = 0
        else:
            step = (1 - reach) * (step - step[u] / row[u] * row)
            rows[zeroed], zeroed = row / np.sqrt(row[u]), zeroed + 1
        signs[u], free[u] = 0, ~free[u]
    out = np.zeros(point.size)
    out[free[free >= 0]] = (here + step)[free >= 0]
    return min(out, point, key=model.value)


@kernel
def _sweep(model: Quadratic, inverses: Array, point: Array, gradient: Array, sweeps: int) -> None:
    """Minimise over each variable in turn, and keep `gradient` up to date."""
    for _ in range(sweeps):
        for u in range(point.size):
            if inverses[u] > 0:
                aim = point[u] / inverses[u] - gradient[u]
                new = shrink(aim, model.lows[u], model.highs[u]) * inverses[u]
                change = new - point[u]
                if change != 0:
                    point[u], row = new, model.matrix[u]
                    gradient[u] += change * model.ridge[u]
                    for v in range(point.size):
                        gradient[v] += change * row[v]


def _copy_upper(matrix: Array, among: Array, out: Array) -> None:
    for top in range(0, among.size, _COPIED_ROWS):
        some = slice(top, top + _COPIED_ROWS)
        out[some, top:] = matrix[among[some]].take(among[top:], axis=1)

"""Minimising a quadratic model of the objective, with or without an L1 penalty."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel, shrink

_MOST_ROUNDS = 60
_MOST_DROPS = 8


class Factor:
    """Solves (matrix + diag(ridge)) x = y, for a matrix that may be singular or a little worse."""

    def __init__(
        self, matrix: Array, ridge: Array, damping: float, among: Array | None = None
    ) -> None:
        """`damping` is the least share of the diagonal to add. `among` picks rows and columns."""
        among = np.arange(len(matrix)) if among is None else among
        diagonal = np.maximum(matrix.diagonal()[among], 0)
        self._lower, failed = np.empty((among.size, among.size)), 1
        while failed and among.size:
            _copy_upper(matrix, among, self._lower)
            damped = diagonal * (1 + damping) + ridge[among]
            np.fill_diagonal(self._lower, np.where(damped > 0, damped, 1))
            failed = scipy.linalg.lapack.dpotrf(self._lower.T, True, False, True)[1]
            if failed and damping > among.size:  # more than any correlations could need
                raise FloatingPointError("The curvature is not finite.")
            damping *= 30

    def solve(self, right: Array) -> Array:
        if not right.size:
            return right
        if right.ndim > 1:
            return scipy.linalg.lapack.dpotrs(self._lower.T, right, True)[0]
        half = scipy.linalg.blas.dtrsv(self._lower.T, right, lower=True)
        return scipy.linalg.blas.dtrsv(self._lower.T, half, lower=True, trans=True)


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
        return float(smooth + self.corner_slopes(point) @ point)

    def corner_slopes(self, point: Array) -> Array:
        return np.where(point > 0, self.highs, np.where(point < 0, self.lows, 0))

    def residuals(self, point: Array, gradient: Array) -> Array:
        """The smallest subgradient."""
        resting = gradient + (-gradient).clip(self.lows, self.highs)
        return np.where(point == 0, resting, gradient + self.corner_slopes(point))


def load_quadratic_kernels(*, corner: bool) -> None:
    matrix, vector = np.empty((0, 0)), np.empty(0)
    _copy_upper(matrix, np.empty(0, np.int64), matrix)
    if corner:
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
        point, exact = _newton_on_support(model, point, gradient, damping)
        gradient, signs = model.gradient_at(point), np.sign(point) if exact else signs * np.nan
        if size(point, gradient) <= target:
            break
    return point


def _newton_on_support(
    model: Quadratic, point: Array, gradient: Array, damping: float
) -> tuple[Array, bool]:
    """A lower point with the same signs or fewer, and whether it is the lowest on its support."""
    cornered = model.lows < model.highs
    free = np.flatnonzero((point != 0) | ~cornered)
    factor = Factor(model.matrix, model.ridge, damping, free)
    here = point[free]
    newton = here - factor.solve((gradient + model.corner_slopes(point))[free])

    def placed(values: Array) -> Array:
        out = np.zeros(point.size)
        out[free] = values
        return out

    def crossing(values: Array) -> Array:
        return np.flatnonzero((values * here < 0) & cornered[free])

    # Hold at 0 whatever crosses it, by the Schur complement, until nothing does.
    held, columns, trial = np.empty(0, np.int64), np.empty((free.size, 0)), newton
    for _ in range(_MOST_DROPS):
        if not (crossed := crossing(trial)).size or 2 * (held.size + crossed.size) > free.size:
            break
        units = np.zeros((free.size, crossed.size), order="F")
        units[crossed, np.arange(crossed.size)] = 1
        held, columns = np.append(held, crossed), np.hstack([columns, factor.solve(units)])
        trial = newton - columns @ Factor(columns[held], np.zeros(held.size), 1e-15).solve(
            newton[held]
        )
        trial[held] = 0
    if trial is newton and not crossed.size:
        return placed(newton), True
    exact, trial = not crossing(trial).size, trial.copy()
    trial[crossing(trial)] = 0
    if model.value(placed(trial)) < model.value(point):
        return placed(trial), exact
    # Else along the Newton step, which descends at least as far as the first crossing.
    crossed = crossing(newton)
    reaches = here[crossed] / (here[crossed] - newton[crossed])
    candidates = []
    for reach in np.quantile(reaches, [0, 0.03, 0.1, 0.3, 0.6], method="lower"):
        values = here + reach * (newton - here)
        values[crossed[reaches <= reach]] = 0
        candidates.append(placed(values))
    return min(candidates, key=model.value), False


@kernel
def _sweep(model: Quadratic, inverses: Array, point: Array, gradient: Array, sweeps: int) -> None:
    """Minimise over each variable in turn, and keep `gradient` up to date."""
    for _ in range(sweeps):
        for u in range(point.size):
            if inverses[u] > 0:
                pull = point[u] / inverses[u] - gradient[u]
                new = shrink(pull, model.lows[u], model.highs[u]) * inverses[u]
                change = new - point[u]
                if change != 0:
                    point[u], row = new, model.matrix[u]
                    gradient[u] += change * model.ridge[u]
                    for v in range(point.size):
                        gradient[v] += change * row[v]


@kernel
def _copy_upper(matrix: Array, among: Array, out: Array) -> None:
    for u in range(among.size):
        row = matrix[among[u]]
        for v in range(u, among.size):
            out[u, v] = row[np.uint64(among[v])]

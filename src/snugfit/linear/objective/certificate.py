"""Bounds on the optimum, from any weights w and any valid duals a, in one pass over the rows.

With the correlations v = C Σ a x, and duals that sum to 0 if there is an intercept,

    P - D = C Σ row_gap(a) + penalty(w) + penalty*(v) - w·v.

So the duals are shrunk: by group (sign, or class) until they sum to 0, and all together until no
correlation is too strong for an L1 penalty. Those shares are known only after the pass, so two
things are bounded and not computed.

- A row's gap is convex in the share. It is summed at three shares, and lies below their chords.
- Shrinking by group moves feature j's correlation by at most ‖x_j - mean_j‖ ‖C (a - a')‖, beside
  the part that is due to its mean and is known.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from snugfit.linear.objective.bounds import SUM_ROUNDING, Bounds
from snugfit.linear.objective.loss import Slopes, dual_value, value
from snugfit.linear.objective.penalty import inner
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import exact, kernel

_CORRELATION_ROUNDING = 1e-13  # of ‖x - mean‖ ‖C a‖. Sums of Unix times lose a fifth of that
_MEAN_ROUNDING = 4e-16  # of ‖mean‖ ‖C a‖ beside that, since a sum is centred only once it is made
_MOST_HIDDEN = (
    SUM_ROUNDING**0.5
)  # of ‖x - mean‖ ‖C a‖. Its square is the objective's share at stake
_FEW_ROWS = 4096


class ScoredRows(NamedTuple):
    targets: Array
    costs: Array  # C times the rows' weights
    scores: Array
    duals: Array


class FeatureSlice(NamedTuple):
    """Some of the features, centred. `coef` and `correlations` have a column for each score."""

    coef: Array
    correlations: Array
    norms: Array
    errors: Array | float = 0.0  # how far rounding may have moved the correlations
    mean_norms: Array | float = 0.0  # of what centring took from the features after their sums


OverPieces = Callable[[Callable[[FeatureSlice], float]], list[float]]  # applies a function to each


class Certified(NamedTuple):
    bounds: Bounds
    shrinkage: float  # the most that any dual lost, as a share
    smoothing_gap: float  # the part of the gap that is due to smoothing a loss


OVERFLOWED = Certified(Bounds(math.inf, 0.0), 1.0, 0.0)


def load_certificate_kernels(problem: Problem) -> None:
    group_sums(problem.loss, ScoredRows(*np.empty((4, 0))), 0.5, False, np.zeros(2, np.int64))


def load_slopes_kernel(problem: Problem, data_rows: int) -> None:
    rows, no_scores = ScoredRows(*np.empty((4, 0))), np.empty((0, problem.scores))
    slopes = Slopes(no_scores, no_scores, rows.scores)
    add_slopes(problem, rows, slopes, 0.5, empty_sums(problem), data_rows)


@kernel
def group_sums(loss: Any, rows: ScoredRows, probe: float, are_slopes: bool, parts: Array) -> Array:
    """A row for each group: its gaps at a shrinkage of 0, `probe` and 1; its duals; their squares.

    The gap at a shrinkage of 1 is the loss, and that at 0 is 0 for duals that `are_slopes`.
    There is such a table for each part of the rows, and `parts` has their bounds.
    """
    out = np.zeros((parts.size - 1, 2, 5))
    for part in range(parts.size - 1):
        some = slice(parts[part], parts[part + 1])
        targets, costs, scores, duals = rows[0][some], rows[1][some], rows[2][some], rows[3][some]
        terms = np.zeros((5, costs.size))
        for row in range(costs.size):  # apart, so that the next vectorises even if this cannot
            terms[2, row] = value(loss, targets[row], scores[row])
        for row in range(costs.size):
            shrunk = (1 - probe) * duals[row]
            terms[1, row] = _gap(loss, targets[row], scores[row], shrunk, terms[2, row])
        for row in range(0 if are_slopes else costs.size):
            terms[0, row] = _gap(loss, targets[row], scores[row], duals[row], terms[2, row])
        for row in range(costs.size):
            terms[3, row], terms[4, row] = duals[row], costs[row] * duals[row] * duals[row]
        for k in range(5):
            above = below = 0.0
            for row in range(costs.size):
                term = costs[row] * terms[k, row]
                above += term if (costs[row] > 0) & ~(duals[row] < 0) else 0.0
                below += term if (costs[row] > 0) & (duals[row] < 0) else 0.0
            out[part, 0, k], out[part, 1, k] = above, below
    return out


@exact
def _gap(loss: Any, target: float, score: float, dual: float, value: float) -> float:
    return value - dual_value(loss, target, dual) + dual * score


def _few_group_sums(loss: Any, rows: ScoredRows, probe: float) -> Array:
    """`group_sums` of slopes in NumPy, which spares a small fit the time to compile that."""
    if not (counted := rows.costs > 0).all():
        rows = ScoredRows(*(each[counted] for each in rows))
    targets, costs, scores, duals = rows
    terms, shrunk = np.zeros((5, costs.size)), (1 - probe) * duals
    with np.errstate(all="ignore"):  # what overflows is not certified
        terms[2], terms[3], terms[4] = loss.value(targets, scores), duals, costs * duals * duals
        terms[1] = terms[2] - loss.dual_value(targets, shrunk) + shrunk * scores
        terms *= costs
        return np.array(
            [np.where(side, terms, 0).sum(axis=1) for side in (~(duals < 0), duals < 0)]
        )


def empty_sums(problem: Problem) -> Array:
    return np.zeros((max(2, problem.scores), 3 + 2 * problem.scores))


def add_slopes(
    problem: Problem, rows: ScoredRows, slopes: Slopes, probe: float, out: Array, data_rows: int
) -> None:
    """Add the `group_sums` of some of `data_rows` rows. With several scores, a group is a class."""
    if problem.scores == 1 and problem.loss.is_smooth and data_rows <= _FEW_ROWS:
        out += _few_group_sums(problem.loss, rows, probe)
        return
    if problem.scores == 1:
        rows, whole = ScoredRows(*map(np.ascontiguousarray, rows)), np.array([0, rows.costs.size])
        out += group_sums(problem.loss, rows, probe, problem.loss.is_smooth, whole)[0]
        return
    classes, values = rows.targets.astype(np.int64), np.asarray(slopes.smoothed)
    _add_by_class(
        classes, rows.costs, problem.loss.shrunk_gaps(values, probe), values, slopes.duals, out
    )


def next_probe(certified: Certified) -> float:
    """About twice the shrinkage that the next pass will need."""
    return min(max(2 * certified.shrinkage, 1e-8), 0.5)


def total_duals(sums: Array) -> Array:
    """C Σ a for each score, from `group_sums`."""
    return np.split(sums[:, 3:], 2, axis=1)[0].sum(axis=0)


def certify(
    problem: Problem, sums: Array, probe: float, over: OverPieces, noise: Array | None = None
) -> Certified:
    """`sums` are the `group_sums` of all the rows.

    `noise` has, for each score, what the rounding of scores adds to the correlation of a feature of
    norm 1. If it is given, a correlation counts as the best that rounding could have hidden.
    """
    penalty = problem.penalty
    primal = float(sums[:, 2].sum()) + sum(over(lambda piece: penalty.value(piece.coef)))
    if not math.isfinite(primal + sums.sum()):
        return OVERFLOWED
    if not problem.loss.is_convex:
        return Certified(Bounds(primal, 0.0, SUM_ROUNDING), 1.0, 0.0)
    shrinkages, errors = balance(problem, sums)
    squares = np.split(sums[:, 3:], 2, axis=1)[1]
    dual_norms = np.sqrt(squares.sum(axis=0))
    slack = 0.0 if noise is None else noise + _CORRELATION_ROUNDING * dual_norms
    errors -= (excused := np.minimum(errors, slack))

    def ranges(piece: FeatureSlice) -> tuple[Array, Array]:
        """The correlations of the balanced duals, and how far off they may be."""
        coef, found, norms = piece.coef, piece.correlations, piece.norms[:, np.newaxis]
        if noise is not None:
            best = penalty.l2 * coef + penalty.l1 * np.sign(coef)
            of_means = np.minimum(_MEAN_ROUNDING * piece.mean_norms, _MOST_HIDDEN * piece.norms)
            hidden = norms * slack + np.outer(of_means, dual_norms)
            found = best.clip(found - hidden, found + hidden)
        return found, norms * errors + piece.errors

    def reach(piece: FeatureSlice) -> float:
        found, off = ranges(piece)
        return float((penalty.reach(found) + off).max())

    def moved(piece: FeatureSlice) -> float:
        by = np.abs(ranges(piece)[0] - piece.correlations) + np.outer(piece.norms, excused)
        return inner(np.abs(piece.coef), by)

    def at(share: float) -> Certified:
        gap = sum(over(lambda p: penalty.gap(p.coef, *(share * each for each in ranges(p)))))
        gap += 0 if noise is None else sum(over(moved))
        return at_share(sums, probe, shrinkages, share, primal, gap)

    shares = [1.0] if penalty.l2 else []
    if penalty.l1 or not shares:
        shares.append(penalty.feasible_share(max(over(reach), default=0.0)))
    return max(map(at, shares), key=lambda each: each.bounds.dual)


def balance(problem: Problem, sums: Array) -> tuple[Array, Array]:
    """The share that each group loses, and how far that moves a unit feature's correlations."""
    masses, squares = np.split(sums[:, 3:], 2, axis=1)
    shrinkages = _balancing(masses) if problem.fit_intercept else np.zeros(len(sums))
    return shrinkages, np.sqrt(shrinkages**2 @ squares)


def at_share(
    sums: Array, probe: float, shrinkages: Array, share: float, primal: float, penalty_gap: float
) -> Certified:
    """From a `share` of the balanced duals, which leave the penalty that gap."""
    (at_0, probed, values), lost = sums[:, :3].T, 1 - share + share * shrinkages
    below, above = np.minimum(lost / probe, 1), np.maximum(lost - probe, 0) / (1 - probe)
    gap = float((at_0 * (1 - below) + probed * (below - above) + values * above).sum())
    dual = (
        primal - abs(gap) - max(penalty_gap, 0)
    )  # below 0 it is rounding, which counts against us
    return Certified(Bounds(primal, dual, SUM_ROUNDING), lost.max(), at_0.sum())


def _balancing(masses: Array) -> Array:
    """The least share that each group must lose, for the duals of each score to sum to 0."""
    masses = masses[:, : len(masses) - 1]  # with several scores, the last sum follows from the rest
    sizes = np.abs(masses).max(axis=0) + np.finfo(float).tiny
    equations, imbalance = (masses / sizes).T, masses.sum(axis=0) / sizes
    # With the last group's share at 0. The shift makes up for groups that nothing links to it.
    shifted = equations[:, :-1] + 1e-16 * np.eye(sizes.size)
    lost = np.append(scipy.linalg.lapack.dgesv(shifted, imbalance)[2], 0)
    lost = ((lost - lost.min()) / max(1 - lost.min(), 1e-300)).clip(0, 1)
    unmet = equations @ lost - imbalance
    return lost if inner(unmet, unmet) <= SUM_ROUNDING**2 else np.ones(len(masses))


@kernel
def _add_by_class(
    classes: Array, costs: Array, probed: Array, values: Array, duals: Array, out: Array
) -> None:
    scores = duals.shape[1]
    for row in range(costs.size):
        cost, group = costs[row], classes[row]
        if cost > 0:
            out[group, 1] += cost * probed[row]
            out[group, 2] += cost * values[row]
            for k in range(scores):
                out[group, 3 + k] += cost * duals[row, k]
                out[group, 3 + scores + k] += (cost * duals[row, k]) ** 2

"""Bounds on the optimum, from any weights w and any valid duals a, in one pass over the rows.

With the correlations v = C Σ a x, and duals that sum to 0 if there is an intercept,

    P - D = C Σ row_gap(a) + penalty(w) + penalty*(v) - w·v.

So the duals are shrunk: by group (sign, or class) until they sum to 0, and all together until no
correlation is too strong for an L1 penalty. Those shares are known only after the pass, so two
things are bounded and not computed.

- A row's gap is convex in the share. It is summed at three shares, and lies below their chords.
- Shrinking by group moves feature j's correlation by at most ‖x_j - mean_j‖ ‖C (a - a')‖, beside the
  part that is due to its mean and is known.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snugfit.linear.objective.bounds import SUM_ROUNDING, Bounds
from snugfit.linear.objective.loss import row_gaps
from snugfit.linear.objective.penalty import inner
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel


class Scored(NamedTuple):
    targets: Array
    costs: Array  # C times the rows' weights
    scores: Array
    duals: Array


class Piece(NamedTuple):
    """Some of the features, centred. `coef` and `correlations` have a column for each score."""

    coef: Array
    correlations: Array
    norms: Array
    errors: Array | float = 0.0  # how far rounding may have moved the correlations


OverPieces = Callable[[Callable[[Piece], float]], list[float]]  # applies a function to each


class Certified(NamedTuple):
    bounds: Bounds
    shrinkage: float  # the most that any dual lost, as a share
    share: float  # of the pulls that the dual bound used
    errors: Array  # for each score: how far those pulls may be off, for a feature of norm 1
    rounding_gap: float  # the part of the gap that is due to rounding a loss's kinks
    gap_if_balanced: float = math.inf  # were it not for the intercept. A forecast, and no bound


def load_certificate_kernel() -> None:
    nothing, none = np.empty(0), np.empty(0, np.int64)
    _add_by_group(none, none, nothing, (nothing,) * 3, np.empty((0, 0)), np.empty((0, 0, 0)))


def group_sums(
    problem: Problem, rows: Scored, probe: float, *, are_slopes: bool, parts: Array | None = None
) -> Array:
    """A row for each group: its gaps at a shrinkage of 0, `probe` and 1; its duals; their squares.

    The gap at a shrinkage of 1 is the loss, and that at 0 is 0 for duals that `are_slopes`.
    Given the bounds of `parts` of the rows, there is such a table for each.
    """
    loss, (targets, costs, scores, duals) = problem.loss, rows
    values = loss.value(targets, scores)
    probed = row_gaps(loss, targets, scores, (1 - probe) * duals, values)
    gaps = np.zeros(values.size) if are_slopes else row_gaps(loss, targets, scores, duals, values)
    groups = (duals < 0 if duals.ndim == 1 else targets).astype(np.int64)
    bounds = np.array([0, values.size]) if parts is None else parts
    sums = np.zeros((bounds.size - 1, max(2, problem.scores), 3 + 2 * problem.scores))
    by_score = np.ascontiguousarray(duals.reshape(-1, problem.scores))
    _add_by_group(groups, bounds, costs, (gaps, probed, values), by_score, sums)
    return sums[0] if parts is None else sums


def next_probe(certified: Certified) -> float:
    """About twice the shrinkage that the next pass will need."""
    return min(max(2 * certified.shrinkage, 1e-8), 0.5)


def total_duals(sums: Array) -> Array:
    """C Σ a for each score, from `group_sums`."""
    return np.split(sums[:, 3:], 2, axis=1)[0].sum(axis=0)


def certify(
    problem: Problem, sums: Array, probe: float, over: OverPieces, *, forecast: bool = False
) -> Certified:
    """`sums` are the `group_sums` of all the rows. A `forecast` fills in `gap_if_balanced`."""
    penalty = problem.penalty
    gaps_at, (masses, squares) = sums[:, :3], np.split(sums[:, 3:], 2, axis=1)
    primal = float(gaps_at[:, 2].sum()) + sum(over(lambda piece: penalty.value(piece.coef)))
    rounding_gap = gaps_at[:, 0].sum()
    if not math.isfinite(primal + sums.sum()):
        return Certified(Bounds(math.inf, 0.0), 1.0, 0.0, np.zeros(problem.scores), 0.0)

    def at(share: float, shrinkages: Array, errors: Array) -> Certified:
        lost = 1 - share + share * shrinkages
        rows = sum(np.interp(x, (0, probe, 1), y) for x, y in zip(lost, gaps_at, strict=True))
        gap = float(rows) + sum(
            over(lambda p: penalty.gap(p.coef, share * p.correlations, share * _off(p, errors)))
        )
        bounds = Bounds(primal, primal - max(gap, 0), SUM_ROUNDING)
        return Certified(bounds, lost.max(), share, share * errors, rounding_gap)

    def best(shrinkages: Array) -> Certified:
        errors, shares = np.sqrt(shrinkages**2 @ squares), [1.0] if penalty.l2 else []
        if penalty.l1 or not shares:
            reaches = over(lambda p: (penalty.reach(p.correlations) + _off(p, errors)).max())
            shares.append(penalty.feasible_share(max(reaches, default=0.0)))
        return max((at(each, shrinkages, errors) for each in shares), key=lambda x: x.bounds.dual)

    balanced = np.zeros(len(sums))
    if not problem.fit_intercept:
        return best(balanced)
    hoped = best(balanced).bounds.gap if forecast else math.inf
    return best(_balancing(masses))._replace(gap_if_balanced=hoped)


def _off(piece: Piece, errors: Array) -> Array:
    """How far the correlations of the shrunk duals may be from the piece's."""
    return piece.norms[:, np.newaxis] * errors + piece.errors


def safely_zero(
    problem: Problem, certified: Certified, heaviest: float, pulls: Array, norms: Array
) -> Array:
    """Which weights are proven to be 0 at the optimum. `heaviest` is the largest C × row weight.

    The gap bounds how far the duals are from the optimal ones, and so how far a pull can still go.
    """
    gap = certified.bounds.gap * certified.bounds.primal
    radius = math.sqrt(2 * gap * problem.loss.most_curvature * heaviest)
    reach = problem.penalty.reach(certified.share * pulls)
    return reach + np.outer(norms, certified.errors + radius) < problem.penalty.l1


def _balancing(masses: Array) -> Array:
    """The least share that each group must lose, for the duals of each score to sum to 0."""
    masses = masses[:, : len(masses) - 1]  # with several scores, the last sum follows from the rest
    sizes = np.abs(masses).max(axis=0) + np.finfo(float).tiny
    equations, imbalance = (masses / sizes).T, masses.sum(axis=0) / sizes
    lost = np.linalg.lstsq(equations, imbalance)[0]
    lost = ((lost - lost.min()) / max(1 - lost.min(), 1e-300)).clip(0, 1)
    unmet = equations @ lost - imbalance
    return lost if inner(unmet, unmet) <= SUM_ROUNDING**2 else np.ones(len(masses))


@kernel
def _add_by_group(
    groups: Array, bounds: Array, costs: Array, gaps: tuple[Array, ...], duals: Array, out: Array
) -> None:
    scores = duals.shape[1]
    for part in range(bounds.size - 1):
        for row in range(bounds[part], bounds[part + 1]):
            cost, group = costs[row], groups[row]
            if cost > 0:
                for k in range(3):
                    out[part, group, k] += cost * gaps[k][row]
                for k in range(scores):
                    dual = cost * duals[row, k]
                    out[part, group, 3 + k] += dual
                    out[part, group, 3 + scores + k] += dual * dual

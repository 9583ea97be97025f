"""Bounds on the optimum for a solver that keeps only weights, from the pass for its gradient.

The duals are minus the slopes at the weights, shrunk as in `dual_certificate`: by group (sign, or
class) until they sum to 0, and all together until no pull is too strong for an L1 penalty. Those
shares are known only after the pass, so two things are bounded and not computed.

- A row's gap is convex in the share. It is summed at three shares, and lies below their chords.
- Shrinking by group moves feature j's pull by at most ‖x_j - mean_j‖ ‖C (a - a')‖, beside the
  part that is due to its mean and is known.
"""

import math
from typing import NamedTuple

import numpy as np

from snugfit.linear.objective.bounds import SUM_ROUNDING, Bounds
from snugfit.linear.objective.loss import Slopes, row_gaps
from snugfit.linear.objective.penalty import inner, pieces
from snugfit.linear.objective.problem import Problem
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel


class Certified(NamedTuple):
    bounds: Bounds
    shrinkage: float  # the most that any dual lost, as a share
    share: float  # of the pulls that the dual bound used
    errors: Array  # for each score: how far those pulls may be off, for a feature of norm 1
    rounding_gap: float  # the part of the gap that is due to rounding a loss's kinks
    gap_if_balanced: float = math.inf  # were it not for the intercept. A forecast, and no bound


def load_certificate_kernel() -> None:
    nothing, no_rows = np.empty(0), np.empty((0, 0))
    _add_by_group(np.empty(0, np.int64), nothing, (nothing,) * 3, no_rows, no_rows)


def group_sums(
    problem: Problem, targets: Array, weights: Array, scores: Array, slopes: Slopes, probe: float
) -> Array:
    """A row for each group: its gaps at a shrinkage of 0, `probe` and 1; its duals; their squares.

    The gap at a shrinkage of 1 is the loss. `weights` include C. Any thread may ask.
    """
    loss, duals = problem.loss, slopes.duals
    values = loss.value(targets, scores)
    probed = row_gaps(loss, targets, scores, (1 - probe) * duals, values)
    exact = slopes.smoothed is None
    gaps = np.zeros(values.size) if exact else row_gaps(loss, targets, scores, duals, values)
    groups = (duals < 0 if duals.ndim == 1 else targets).astype(np.int64)
    sums = np.zeros((max(2, problem.scores), 3 + 2 * problem.scores))
    by_score = np.ascontiguousarray(duals.reshape(-1, problem.scores))
    _add_by_group(groups, weights, (gaps, probed, values), by_score, sums)
    return sums


def total_duals(sums: Array) -> Array:
    """C Σ a for each score, from `group_sums`."""
    return np.split(sums[:, 3:], 2, axis=1)[0].sum(axis=0)


def certify(
    problem: Problem, sums: Array, probe: float, coef: Array, pulls: Array, norms: Array
) -> Certified:
    """`pulls` and `norms` are those of the centred features. `pulls` has the shape of `coef`."""
    penalty, parts = problem.penalty, list(pieces(len(coef)))
    gaps_at, (masses, squares) = sums[:, :3], np.split(sums[:, 3:], 2, axis=1)
    primal, rounding_gap = float(gaps_at[:, 2].sum()) + penalty.value(coef), gaps_at[:, 0].sum()
    if not math.isfinite(primal + sums.sum()):
        return Certified(Bounds(math.inf, 0.0), 1.0, 0.0, np.zeros(problem.scores), 0.0)

    def at(share: float, shrinkages: Array, errors: Array) -> Certified:
        lost = 1 - share + share * shrinkages
        rows = sum(np.interp(x, (0, probe, 1), y) for x, y in zip(lost, gaps_at, strict=True))
        gap = float(rows) + sum(
            penalty.gap(coef[p], share * pulls[p], np.outer(norms[p], share * errors))
            for p in parts
        )
        bounds = Bounds(primal, primal - max(gap, 0), SUM_ROUNDING)
        return Certified(bounds, lost.max(), share, share * errors, rounding_gap)

    def best(shrinkages: Array) -> Certified:
        errors, shares = np.sqrt(shrinkages**2 @ squares), [1.0] if penalty.l2 else []
        if penalty.l1 or not shares:
            reaches = (penalty.reach(pulls[p]) + np.outer(norms[p], errors) for p in parts)
            shares.append(penalty.feasible_share(max(float(each.max()) for each in reaches)))
        return max((at(each, shrinkages, errors) for each in shares), key=lambda x: x.bounds.dual)

    hoped = best(np.zeros(len(sums)))
    if not problem.fit_intercept:
        return hoped
    return best(_balancing(masses))._replace(gap_if_balanced=hoped.bounds.gap)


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
    groups: Array, weights: Array, gaps: tuple[Array, Array, Array], duals: Array, sums: Array
) -> None:
    scores = duals.shape[1]
    for row in range(groups.size):
        weight, group = weights[row], groups[row]
        if weight > 0:
            for k in range(3):
                sums[group, k] += weight * gaps[k][row]
            for k in range(scores):
                dual = weight * duals[row, k]
                sums[group, 3 + k] += dual
                sums[group, 3 + scores + k] += dual * dual

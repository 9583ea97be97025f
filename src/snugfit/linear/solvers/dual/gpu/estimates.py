"""The gap after a sweep on a GPU, by the certificate's formulas but from float32, so no proof."""

import math

import numpy as np
import torch
import triton

from snugfit.execution.gpu.device import launch
from snugfit.linear.backends.gpu import batches
from snugfit.linear.objective import certificate
from snugfit.linear.solvers.dual.gpu.replica import GpuReplica, Tiers
from snugfit.linear.solvers.dual.passes import SweepRequest, SweepResult
from snugfit.memory.arrays import Array

_MOST_PROGRAMS = 256


@np.errstate(all="ignore")
def estimates(
    tiers: Tiers, replicas: list[GpuReplica], requests: list[SweepRequest], groups: Array
) -> list[SweepResult]:
    """`groups` are the `group_sums` of all the rows. The weights stay on the device."""
    are_finite = np.array([np.isfinite(each).all() for each in groups])
    problems = [each.problem for each in requests]
    groups = np.where(are_finite[:, None, None], groups, 0)
    shrinkages, errors = zip(*map(certificate.balance, problems, groups), strict=True)
    totals = [
        certificate.total_duals(sums)[0] * each.fit_intercept
        for each, sums in zip(problems, groups, strict=True)
    ]

    def terms_at(shares: list[float]) -> Array:
        gpu, count = tiers.gpu, tiers.found.columns.size
        grid = (min(_MOST_PROGRAMS, triton.cdiv(count, 4 * tiers.block)),)
        with gpu.arena.temporarily():
            out = gpu.arena.take(len(replicas), *grid, 5, dtype=torch.float64)
            for k, replica in enumerate(replicas):
                state = (
                    replica.model.frozen,
                    replica.estimated_correlations,
                    count,
                    replica.schedule.given,
                )
                given = float(totals[k]), float(errors[k][0]), shares[k], out[k], tiers.block
                launch(batches.penalty_terms, grid, tiers.features, *state, *given)
            found = gpu.bus.fetch(out)
        return np.column_stack([found[:, :, :4].sum(axis=1), found[:, :, 4].max(axis=1)])

    whole = terms_at([1.0] * len(replicas))
    shares = [
        each.penalty.feasible_share(reach) if each.penalty.l1 else 1.0
        for each, reach in zip(problems, whole[:, 4].tolist(), strict=True)
    ]
    shrunk, replies = terms_at(shares) if min(shares) < 1 else whole, []
    for k, (request, sums) in enumerate(zip(requests, groups, strict=True)):
        (value, gap, margin_cost, slack, _), penalty = whole[k].tolist(), request.problem.penalty
        primal, certified = float(sums[:, 2].sum()) + value, certificate.OVERFLOWED
        if are_finite[k] and math.isfinite(primal + gap):
            tries = [(shares[k], float(shrunk[k, 1]))] + [(1.0, gap)] * bool(penalty.l2)
            found = (
                certificate.at_share(sums, request.probe, shrinkages[k], share, primal, gap)
                for share, gap in tries
            )
            certified = max(found, key=lambda each: each.bounds.dual)
        slack *= bool(penalty.l1)
        replies.append(SweepResult(None, 0.0, certified, 0.0, 0.0, margin_cost, slack, None, False))
    return replies

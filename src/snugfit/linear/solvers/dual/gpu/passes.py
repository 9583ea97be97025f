"""The passes of dual ascent on a GPU. They load PyTorch only where they run."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugfit.execution.executor import Pass
from snugfit.execution.shard import Shard
from snugfit.linear.backends.batch_weights import Constants, TieredFeatures
from snugfit.linear.objective import certificate
from snugfit.linear.objective.problem import Problem
from snugfit.linear.solvers.dual.passes import Start, SweepRequest, SweepResult, SweepSums, reply
from snugfit.linear.solvers.dual.replica import Iterate
from snugfit.linear.solvers.task import View
from snugfit.memory.arrays import Array

MOST_SAMPLED = 4096  # rows, whose priorities set a working set's threshold


class TaskSpec(NamedTuple):
    problem: Problem
    view: View
    constants: Constants


@dataclass
class GpuStart(Pass[None]):
    """Give each task its replicas, and a working set if the footprint `selects`."""

    specs: list[TaskSpec]
    features: TieredFeatures
    host_scores: bool
    reserve: int

    def run(self, shard: Shard) -> None:
        from snugfit.linear.solvers.dual.gpu.sweep import GpuAscent

        shard.state[Start] = sweeper = GpuAscent(self, shard)
        shard.state |= dict(enumerate(sweeper.replicas))


class _ForEachTask(Pass[Array]):
    """Its result has the `group_sums` of each request."""

    def combine(self, first: Array, second: Array) -> Array:
        return first + second


@dataclass
class GpuSweep(_ForEachTask):
    """Update every dual once, and estimate the gap."""

    requests: list[SweepRequest]
    ranks: bool  # whether the weights can tell which rows matter
    returns_weights: bool
    seed: int

    def run(self, shard: Shard) -> Array:
        return shard.kept(Start).sweep(self.requests, self.ranks, self.seed)

    def finish(self, total: Array, shard: Shard) -> list[SweepResult]:
        return shard.kept(Start).estimates(self.requests, total, self.returns_weights)


@dataclass
class Certify(_ForEachTask):
    """Prove the gap of some weights and the stored duals, in float64 and on the user's values.

    The replicas go on from there, rid of the rounding that their correlations had gathered.
    """

    requests: list[SweepRequest]
    points: list[tuple[Iterate, bool]]  # and whether each is the one of the last estimate

    def run(self, shard: Shard) -> Array:
        replicas = [shard.kept(each.number) for each in self.requests]
        for replica, (_, was_estimated) in zip(replicas, self.points, strict=True):
            if was_estimated:
                replica.return_to_the_estimate()
        points = [each for each, _ in self.points]
        sums, groups = shard.kept(Start).exact_sums(self.requests, points)
        for replica, point, own, of_groups in zip(replicas, points, sums, groups, strict=True):
            both = np.append(own, certificate.total_duals(of_groups))
            if shard.source.all_reduce:
                shard.source.all_reduce(both)
            replica.on_the_host().freeze(point._replace(correlations=both[:-1], total=both[-1]))
        return groups

    def finish(self, total: Array, shard: Shard) -> list[SweepResult]:
        sums = (SweepSums(each, float(each[:, 4].sum()), None) for each in total)
        return [reply(shard, *each) for each in zip(self.requests, sums, strict=True)]

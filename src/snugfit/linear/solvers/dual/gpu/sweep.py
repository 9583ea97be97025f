"""A shard's side of dual ascent on a GPU: rows are held there, streamed, or scored by the host."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from snugfit.data.windows import Window
from snugfit.execution.gpu.chunks import Chunk
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.products import Ranks, spans
from snugfit.execution.gpu.streaming import OnHost, stream, visit_all
from snugfit.execution.shard import Shard
from snugfit.linear.backends.gpu import losses
from snugfit.linear.backends.gpu.sums import GpuSums, TaskArrays, Weights
from snugfit.linear.objective import certificate
from snugfit.linear.solvers.dual.gpu.estimates import estimates
from snugfit.linear.solvers.dual.gpu.host_scoring import HostScoring
from snugfit.linear.solvers.dual.gpu.passes import MOST_SAMPLED, GpuStart
from snugfit.linear.solvers.dual.gpu.replica import GpuReplica, Tiers
from snugfit.linear.solvers.dual.gpu.working_set import WorkingSet
from snugfit.linear.solvers.dual.passes import SweepRequest, SweepResult
from snugfit.linear.solvers.dual.replica import Iterate
from snugfit.linear.solvers.gpu_views import upload_views
from snugfit.memory.arrays import Array

_LEAST_SAMPLED, _SAMPLED_SHARE = 256, 64  # a sample that has to be sent is a small part of a pass


class GpuAscent:
    """A shard's replicas and working sets on its GPU, and the passes that use them."""

    def __init__(self, start: GpuStart, shard: Shard) -> None:
        self._shard, gpu, source = shard, gpu_of(shard), shard.source
        self._tiers, self.host_scores = Tiers(start.features, shard), start.host_scores
        labels = upload_views([each.view for each in start.specs], shard)
        self.replicas = [
            GpuReplica(*each, self._tiers, shard) for each in zip(start.specs, labels, strict=True)
        ]
        self.sets: list[WorkingSet] = []
        for left in range(len(self.replicas) * shard.footprint.selects, 0, -1):
            room = (gpu.arena.free - start.reserve - gpu.budget.scratch) // left
            self.sets.append(WorkingSet(self.replicas[-left], self._tiers, shard, room))
        self._hot = np.zeros(source.features)
        self._hot[start.features.columns] = np.arange(start.features.columns.size, 0, -1)

    def sweep(self, requests: list[SweepRequest], ranks: bool, seed: int) -> Array:
        with gpu_of(self._shard).arena.temporarily():
            return _SweepRun(self, self._shard, requests, ranks).run(seed)

    def estimates(
        self, requests: list[SweepRequest], groups: Array, with_weights: bool
    ) -> list[SweepResult]:
        replicas = [self.replicas[each.number] for each in requests]
        replies = estimates(self._tiers, replicas, requests, groups)
        for place, replica in enumerate(replicas * with_weights):
            coef, intercept = replica.frozen_weights()
            replies[place] = replies[place]._replace(coef=coef, intercept=intercept)
        return replies

    def exact_sums(
        self, requests: list[SweepRequest], points: list[Iterate]
    ) -> tuple[Array, Array]:
        """In float64: each task's C Σ a x, in the features' order, and its `group_sums`."""
        gpu, columns, on_host = gpu_of(self._shard), self._tiers.found.columns, None
        coefs, intercepts = np.zeros((len(points), self._hot.size)), [p.intercept for p in points]
        coefs[:, columns] = [each.coef for each in points]
        terms = [self.replicas[each.number].term._replace(probe=each.probe) for each in requests]
        if self.host_scores and gpu.blocks_to_stream(exact=True).size:
            weights = list(zip(coefs, intercepts, strict=True))
            duals = [self.replicas[each.number].duals for each in requests]
            on_host = HostScoring(gpu, requests, weights, duals, []).sums
        sums, groups = self._sums(terms, coefs, intercepts, on_host, exact=True)
        return sums[:, columns], groups

    def correlations(self, number: int, weights: tuple[Array, float] | None, width: float) -> Array:
        """C Σ a x and then C Σ a, after setting the duals to the slopes at any `weights`."""
        term = self.replicas[number].term._replace(
            duals_from=losses.SLOPE if weights else losses.STORED, width=width
        )
        coef, intercept = weights or (0 * self._hot, 0.0)
        sums, groups = self._sums([term], coef[np.newaxis], [intercept], None, exact=False)
        return np.append(sums, certificate.total_duals(groups[0]))

    def _sums(
        self,
        terms: list[TaskArrays],
        coefs: Array,
        intercepts: list[float],
        on_host: OnHost[tuple[Array, Array]] | None,
        *,
        exact: bool,
    ) -> tuple[Array, Array]:
        gpu, source = gpu_of(self._shard), self._shard.source
        weights = Weights(coefs.T, np.zeros(len(terms)), np.array(intercepts))
        with gpu.arena.temporarily():
            own = GpuSums(gpu, source, Ranks.by(self._hot, gpu, source), terms, weights, exact)
            parts = visit_all(self._shard, own.add, on_host, exact=exact)
            sums, groups, _ = own.fetch()
        return sum((p[0] for p in parts), sums.T), sum((p[1] for p in parts), np.array(groups))


class _SweepRun:
    """One pass. A batch has a part of the held rows, and its share of those that stream."""

    def __init__(
        self, sweeper: GpuAscent, shard: Shard, requests: list[SweepRequest], ranks: bool
    ) -> None:
        self._sweeper = sweeper
        self._shard = shard
        self._requests = requests
        self._gpu = gpu_of(shard)
        self._replicas = [sweeper.replicas[each.number] for each in requests]
        self._sets = [sweeper.sets[each.number] for each in requests if ranks and sweeper.sets]
        self._batches, self._done, self._seen = self._replicas[0].constants.batches, 0, 0.0

    def run(self, seed: int) -> Array:
        gpu, shard, found = self._gpu, self._shard, []
        for replica, request in zip(self._replicas, self._requests, strict=True):
            replica.prepare(request, seed + int(shard.source.first_rows[0]))
        self._allocate()
        for replica in self._replicas:
            replica.freeze()
        if self._sets:
            self._choose(seed)
        if gpu.held and gpu.holds_all and not shard.source.all_reduce:
            for replica in self._replicas:
                replica.sweep(replica.schedule, gpu.held, gpu.held_rows, self._batches)
        else:
            on_host = None
            if self._sets and self._sweeper.host_scores:
                weights = [each.frozen_weights() for each in self._replicas]
                duals = [each.estimated_duals for each in self._replicas]
                scoring = HostScoring(gpu, self._requests, weights, duals, self._sets)
                on_host = partial(self._send_those_that_matter, scoring)
            found = stream(shard, self._visit, on_host, seed=seed)
            while self._done < self._batches:
                self._end_batch()
        if gpu.held:
            self._score(gpu.held, gpu.held_rows, self._sums)
        for each in self._sets:
            each.solve()
        return sum(found, gpu.bus.fetch(self._sums)[:, :10].reshape(-1, 2, 5))

    def _allocate(self) -> None:
        gpu, rows, tasks = self._gpu, self._shard.source.rows, len(self._replicas)
        count = rows if gpu.holds_all else max(_LEAST_SAMPLED, rows // _SAMPLED_SHARE)
        count = min(count, MOST_SAMPLED, rows) * bool(self._sets)
        self._picks = gpu.bus.upload(_evenly(count * gpu.holds_all, rows), torch.int32)
        self._sample, self._sums = gpu.arena.take(tasks, count), gpu.arena.zeros(tasks, losses.SUMS)
        step = gpu.rows_at_once(8, 2)
        self._scratch, self._priorities = gpu.arena.take(step, 1), gpu.arena.take(step)

    def _choose(self, seed: int) -> None:
        """Set each working set's threshold from a sample, and drop the members below it."""
        gpu, wanted, done = self._gpu, self._sample.shape[1], 0

        def score(chunk: Chunk, count: int) -> None:
            nonlocal done
            for span in spans(count, len(self._scratch)):
                for replica, out in zip(self._replicas, self._sample, strict=True):
                    replica.score(chunk, span, self._scratch, None, self._priorities)
                    out[done : done + len(span)].copy_(self._priorities[: len(span)])
                done += len(span)

        if gpu.held and gpu.holds_all:
            score(gpu.held._replace(picks=self._picks), wanted)
        else:
            with self._shard.sample(self._shard.footprint.window) as window:
                gpu.send(window, score, _evenly(min(wanted, window.count), window.count))
        samples = gpu.bus.fetch(self._sample)[:, :done]
        for each, request, sample in zip(self._sets, self._requests, samples, strict=True):
            each.plan(request, sample, seed)
        for each in self._sets:
            each.evict(self._scratch, self._priorities)

    def _visit(self, chunk: Chunk, count: int, rows_each: float | None = None) -> None:
        """If the host has scored these rows, each stands for `rows_each` of the pass."""
        self._step(chunk, count, count * (rows_each or 1))
        self._score(chunk, count, [None] * len(self._sums) if rows_each else self._sums)

    def _step(self, chunk: Chunk | None, count: int, covered: float) -> None:
        self._seen += covered
        streamed = self._shard.source.rows - self._gpu.held_rows
        ends = min(int(self._batches * self._seen / streamed), self._batches - 1) - self._done
        for part in range(max(ends, 1)):
            for replica in self._replicas:
                if chunk:
                    replica.step(replica.schedule, chunk, count, part, max(ends, 1))
            if ends:
                self._end_batch()
        for each in self._sets if ends else ():
            each.keep_busy()

    def _end_batch(self) -> None:
        gpu, batch, self._done = self._gpu, self._done, self._done + 1
        for replica in self._replicas:
            if gpu.held:
                replica.step(replica.schedule, gpu.held, gpu.held_rows, batch, self._batches)
            if self._shard.source.all_reduce:
                replica.exchange(batch)
            replica.update(replica.schedule, batch, self._batches)

    def _score(self, chunk: Chunk, count: int, sums: Any) -> None:
        """Add the rows to the estimates, and offer them to the working sets."""
        priorities = self._priorities if self._sets else None
        for span in spans(count, len(self._scratch)):
            for place, replica in enumerate(self._replicas):
                replica.score(chunk, span, self._scratch, sums[place], priorities)
                if self._sets:
                    self._sets[place].offer(chunk, span, self._priorities)

    def _send_those_that_matter(self, scoring: HostScoring, windows: Iterator[Window]) -> Array:
        groups = np.zeros((len(self._replicas), 2, 5))
        for window in windows:
            if (picks := scoring.picks(window, groups)).size:
                visit = partial(self._visit, rows_each=window.count / picks.size)
                self._gpu.send(window, visit, picks)
            else:
                with self._gpu.bus.turn():
                    self._step(None, 0, window.count)
        return groups


def _evenly(count: int, rows: int) -> Array:
    """So many of the rows, from all over, at no step that data is likely to have."""
    places = np.arange(count) + np.arange(count) * 0.618 % 1
    return (places * (rows / max(count, 1))).astype(np.int64)

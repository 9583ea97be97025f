"""One task's state in dual ascent on a GPU, and the launches that change it."""

import math
from typing import Any

import numpy as np
import torch
import triton

from snugfit.execution.gpu.budget import HOT, copies_for
from snugfit.execution.gpu.chunks import Chunk
from snugfit.execution.gpu.device import launch
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.products import Tile, times
from snugfit.execution.shard import Shard
from snugfit.linear.backends import batch_weights
from snugfit.linear.backends.gpu import batches, losses
from snugfit.linear.backends.gpu.batches import (
    MOST_TIERS,
    DeviceFeatures,
    DeviceState,
    SweepSchedule,
)
from snugfit.linear.backends.gpu.formulas import formulas_of
from snugfit.linear.backends.gpu.losses import DeviceLabels, Scores
from snugfit.linear.backends.gpu.sums import TaskArrays, find_duals
from snugfit.linear.solvers.dual.gpu.passes import TaskSpec
from snugfit.linear.solvers.dual.passes import RELAXING, SweepRequest
from snugfit.linear.solvers.dual.replica import Replica
from snugfit.memory.arrays import Array

_CHUNKS_AT_ONCE = 32
_SCALARS = slice(batches.INTERCEPT.value, batches.ALONG.value)
_VECTORS = ("correlations", "slopes", "centres", "last", "moves")  # that the host has as well


class Tiers:
    """The features on the device, and what the tasks share to update them."""

    def __init__(self, found: batch_weights.TieredFeatures, shard: Shard) -> None:
        gpu, source, count = gpu_of(shard), shard.source, found.columns.size
        self.gpu, self.found, self.tile = gpu, found, Tile.of(source, gpu.device.tuning)
        self.block = min(gpu.device.tuning.block, triton.next_power_of_2(count))
        self.ends = found.chunks[found.due]
        starts = [
            np.arange(a, b, self.block) for a, b in zip([0, *self.ends], self.ends, strict=False)
        ]
        sizes = [each.size for each in starts]
        self.due: list[int] = np.cumsum(sizes).tolist()
        # A column that is left out occurs only in rows of weight 0, so any rank does for it.
        ranks, upload = np.zeros(source.features, np.int32), gpu.bus.upload
        ranks[found.columns] = np.arange(count)
        self.features = DeviceFeatures(
            upload(found.columns, torch.int32),
            upload(found.means, torch.float32),
            upload(found.norms, torch.float32),
            upload(np.concatenate([*starts, [count]]), torch.int32),
            upload(np.arange(len(sizes)).repeat(sizes), torch.int32),
            None if source.layout.dense else upload(ranks, torch.int32),
        )
        self.hot, self.copies = min(count, HOT), copies_for(source.rows)
        self.levels = gpu.arena.take(count, dtype=torch.float64)
        self.partial = gpu.arena.take(self.due[-1], batches.PARTIALS, dtype=torch.float64)

    def schedule(self) -> SweepSchedule:
        arena = self.gpu.arena
        return SweepSchedule(
            arena.zeros(len(batches.GIVEN)), arena.zeros(len(batches.TIERS), MOST_TIERS)
        )

    def paces(self, count: int) -> Array:
        """The rows `PACE` and `KEPT` of a schedule that has so many batches."""
        paces = np.zeros((2, MOST_TIERS))
        paces[0] = np.minimum(2.0 ** np.arange(MOST_TIERS) / count, 1)
        paces[1, : self.ends.size] = np.maximum(
            0, 1 - np.diff(self.ends, prepend=0) / batch_weights.SAMPLES
        )
        return paces


class GpuReplica:
    def __init__(self, spec: TaskSpec, labels: DeviceLabels, tiers: Tiers, shard: Shard) -> None:
        self._gpu = gpu = tiers.gpu
        self.problem, self._tiers, self._source = spec.problem, tiers, shard.source
        self._host, self._is_on_host = Replica(spec.constants, tiers.found, 1), True
        count, source = tiers.found.columns.size, shard.source

        def floats(*shape: int) -> torch.Tensor:
            return gpu.arena.zeros(*shape, dtype=torch.float32)

        self.model = DeviceState(
            floats(count, 2),
            floats(batches.SUMS_START + count + tiers.hot * (tiers.copies - 1)),
            floats(source.features, 1),
            weights=gpu.arena.zeros(count),
            correlations=gpu.arena.zeros(count),
            **{name: floats(count) for name in _VECTORS[1:]},
            levels=tiers.levels,
            partial=tiers.partial,
            scalars=gpu.arena.zeros(batches.MULTIPLIERS.value + MOST_TIERS),
        )
        self.schedule, self._least_thetas = tiers.schedule(), gpu.arena.zeros(MOST_TIERS)
        gpu.bus.send(self.schedule.tiers[batches.PACE.value :], tiers.paces(spec.constants.batches))
        self.term = TaskArrays(
            spec.problem, labels, duals_from=losses.STORED, state=floats(source.rows)
        )
        self._given = gpu.arena.take(len(losses.GIVEN), dtype=torch.float64)
        # A working set moves duals while a pass is under way, so that estimates those of its start.
        self.estimated_duals, self.estimated_correlations = self.duals, self.model.correlations
        if shard.footprint.selects:
            self.estimated_duals = floats(source.rows)
            self.estimated_correlations = gpu.arena.zeros(count)

    @property
    def duals(self) -> Any:
        return self.term.state

    @property
    def constants(self) -> batch_weights.Constants:
        return self._host.given

    def on_the_host(self) -> Replica:
        """Fetch all the state but the duals. The next sweep sends it back, with any changes."""
        if not self._is_on_host:
            host, fetch, self._is_on_host = self._host.model, self._gpu.bus.fetch, True
            for name in _VECTORS:
                getattr(host, name)[:] = fetch(getattr(self.model, name))
            host.table["frozen"] = frozen = fetch(self.model.frozen)[self._tiers.found.columns, 0]
            host.table["change"] = fetch(self.model.weights) - np.subtract(
                frozen, host.centres, dtype=float
            )
            scalars, tiers = fetch(self.model.scalars), fetch(self.schedule.tiers)
            host.scalars[:] = tuple(scalars[_SCALARS])
            by_tier = tiers[0], scalars[batches.MULTIPLIERS.value :], *tiers[1:4]
            host.tiers[:] = list(zip(*by_tier, strict=True))[: self._tiers.ends.size]
            self._host.given = self.constants._replace(
                intercept=float(scalars[batches.FROZEN.value])
            )
        return self._host

    def prepare(self, request: SweepRequest, seed: int) -> None:
        """Send what a sweep needs."""
        send = self._gpu.bus.send
        if self._is_on_host:
            self._leave_the_host()
        self._host.given = self.constants._replace(margin=request.margin)
        send(self.schedule.given, given_of(self.constants, request.momentum, seed))
        send(self._least_thetas, request.thetas)
        send(self._given, self.term._replace(probe=request.probe).given)

    def freeze(self) -> None:
        """Start a pass."""
        thetas = self.schedule.tiers[batches.THETA.value]
        torch.maximum(thetas.mul_(RELAXING), self._least_thetas, out=thetas)
        if self.estimated_duals is not self.duals:
            self.estimated_duals.copy_(self.duals)
            self.estimated_correlations.copy_(self.model.correlations)
        self.begin(self.schedule, freezes=True)

    def return_to_the_estimate(self) -> None:
        self.duals.copy_(self.estimated_duals)

    def begin(self, schedule: SweepSchedule, *, freezes: bool = False) -> None:
        tiers = self._tiers
        launch(
            batches.begin,
            (tiers.due[-1],),
            tiers.features,
            self.model,
            schedule,
            freezes,
            tiers.block,
        )

    def sweep(
        self, schedule: SweepSchedule, chunk: Chunk, count: int, parts: int, counter: Any = None
    ) -> None:
        """Step all the rows of a chunk that stays where it is, in so many batches."""

        def launches() -> None:
            for batch in range(parts):
                self.step(schedule, chunk, count, batch, parts, counter)
                self.update(schedule, batch, parts)

        each = 3 if self.problem.fit_intercept else 5
        self._gpu.device.repeat((schedule.given.data_ptr(), parts), launches, each * parts)

    def step(
        self,
        schedule: SweepSchedule,
        chunk: Chunk,
        count: int,
        part: int,
        parts: int,
        counter: Any = None,
    ) -> None:
        """Step a part of `count` rows. A `counter` has their number, of which that is a guess."""
        tiers, model, (rows, lanes, _) = self._tiers, self.model, self._tiers.tile
        grid = (min(self._gpu.device.tuning.programs, math.ceil(count / parts / rows)),)
        given = chunk, count, counter, part, parts, self.term.labels, self.duals
        state = tiers.features.ranks, model.table, model.sums, model.scalars, schedule.given
        loss = formulas_of(self.problem.loss, torch.float32)
        launch(batches.step, grid, *given, *state, tiers.hot, tiers.copies, loss, rows, lanes)

    def update(self, schedule: SweepSchedule, batch: int, count: int) -> None:
        """Move the weights that are due after this batch, of `count`."""
        tiers, has_intercept, is_last = self._tiers, self.problem.fit_intercept, batch == count - 1
        top = self._top_tier(batch, count)
        parts, due = (tiers.features, self.model, schedule), tiers.due[top]
        sums, shape = (tiers.hot, tiers.copies), (triton.next_power_of_2(tiers.copies), tiers.block)
        launch(batches.update, (due,), *parts, *sums, True, has_intercept, *shape)
        if not has_intercept:
            launch(batches.along_mean, (1,), *parts[1:], due, tiers.block)
            launch(batches.update, (due,), *parts, *sums, False, True, *shape)
        launch(batches.adapt, (1,), *parts, due, top, int(is_last), has_intercept, _CHUNKS_AT_ONCE)

    def exchange(self, batch: int) -> None:
        """Replace the sums that are due after this batch by those of all the shards."""
        tiers, bus, start = self._tiers, self._gpu.bus, batches.SUMS_START
        due = int(tiers.ends[self._top_tier(batch, self.constants.batches)])
        first = start + tiers.hot * (tiers.copies - 1)  # of the last copy, which the rest follows
        found = bus.fetch(self.model.sums[: first + due])
        copies = found[start:first].reshape(-1, tiers.hot)[:, :due]
        sums = np.append(found[0], found[first:]).astype(float)
        sums[1 : 1 + copies.shape[1]] += copies.sum(axis=0)
        assert self._source.all_reduce is not None
        self._source.all_reduce(sums)
        found[0], found[first:], copies[:] = sums[0], sums[1:], 0
        bus.send(self.model.sums, found)

    def score(
        self, chunk: Chunk, span: range, scratch: torch.Tensor, sums: Any, priorities: Any
    ) -> None:
        """With the frozen weights. Add to the `sums` and set the `priorities`, where given."""
        times(self._tiers.tile, chunk, span, self.model.frozen, scratch)
        scores = Scores(scratch, self.model.scalars, priorities=priorities)
        term = self.term._replace(state=self.estimated_duals)
        find_duals(self._gpu.device.tuning, chunk, span, term, self._given, scores, 0, sums)

    def frozen_weights(self) -> tuple[Array, float]:
        """The weights that the latest pass scored, by column, and their intercept."""
        coef, scalars = map(self._gpu.bus.fetch, (self.model.frozen, self.model.scalars))
        return coef[:, 0].astype(float), float(scalars[batches.FROZEN.value])

    def _top_tier(self, batch: int, count: int) -> int:
        return (
            self._tiers.ends.size - 1
            if batch == count - 1
            else (batch + 1 & ~batch).bit_length() - 1
        )

    def _leave_the_host(self) -> None:
        host, send, self._is_on_host = self._host.model, self._gpu.bus.send, False
        for name in _VECTORS:
            send(getattr(self.model, name), getattr(host, name))
        frozen, change = host.table["frozen"] - host.centres, host.table["change"]
        send(self.model.weights, (frozen + change) * (change != -frozen.astype(np.float32)))
        by_column = np.zeros(self._source.features, np.float32)
        by_column[self._tiers.found.columns] = host.table["frozen"]
        send(self.model.frozen, by_column)
        send(self.model.scalars, [0, 0, *host.scalars[0].tolist(), 0, *host.tiers[0]["multiplier"]])
        for place, name in enumerate(("theta", "now", "across", "before")):
            send(self.schedule.tiers[place], host.tiers[0][name])


def given_of(constants: batch_weights.Constants, momentum: float, seed: int) -> list[float]:
    """The numbers that the kernels read from a schedule's `given`, in their order."""
    C, l2, low, high, _, rows, curvature, _, _, least_response, margin, _ = constants
    return [C, l2, low, high, rows, curvature, least_response, margin, momentum, seed % 2**31]

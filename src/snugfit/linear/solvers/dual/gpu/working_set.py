"""The rows of largest gap, kept on a GPU and swept again and again (after DuHL).

They take the batches of any sweep, with a proximal term in proportion to their number.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from snugfit.execution.gpu.chunks import Chunk
from snugfit.execution.gpu.device import launch
from snugfit.execution.gpu.executor import gpu_of
from snugfit.execution.gpu.packing import PADDING
from snugfit.execution.gpu.products import spans
from snugfit.execution.shard import Shard
from snugfit.linear.backends.gpu import batches, selection
from snugfit.linear.backends.gpu.selection import Destination
from snugfit.linear.solvers.dual.gpu.replica import GpuReplica, Tiers, given_of
from snugfit.linear.solvers.dual.passes import SweepRequest
from snugfit.linear.solvers.dual.working_set import LEAST_RESTING_ROWS
from snugfit.memory.arrays import Array

_PASSES = 4  # a solve makes as many updates as so many passes. 30 saved no pass in trials
_FILL = 0.85  # of its room, since the threshold is from a sample
_SPARE_SHARE = 16  # of its room, through which the members that stay are moved up
_QUEUED = 2  # sweeps of the set, that keep the device busy
_LOWEST = -1e30  # a threshold that any row of some weight reaches


class _ResidentRows(NamedTuple):
    target: Destination
    rows: int  # that it has room for
    entries: int


class WorkingSet:
    def __init__(self, replica: GpuReplica, tiers: Tiers, shard: Shard, room: int) -> None:
        """It lists rows if the device holds them all, and else copies them into `room` bytes."""
        self._gpu = gpu = gpu_of(shard)
        self._replica, self._tiers, self._rows = replica, tiers, shard.source.rows
        arena = gpu.arena
        end = arena.used + room
        self._schedule, counts = tiers.schedule(), arena.zeros(2, dtype=torch.int64)
        self._spare: _ResidentRows | None = None
        if gpu.held and gpu.holds_all:
            picks = arena.take(rows := min(self._rows, selection.MOST_ROWS), dtype=torch.int32)
            self._own = _ResidentRows(
                Destination(gpu.held._replace(picks=picks), counts, None), rows, 0
            )
        else:
            members = arena.zeros(self._rows, dtype=torch.uint8)
            spare_counts = arena.zeros(2, dtype=torch.int64)
            length = shard.source.entries / self._rows
            chunk, *sizes = self._allocate((end - arena.used) // _SPARE_SHARE, length)
            self._spare = _ResidentRows(Destination(chunk, spare_counts, None), *sizes)
            chunk, *sizes = self._allocate(end - arena.used, length)
            self._own = _ResidentRows(Destination(chunk, counts, members), *sizes)
        self.threshold, self._is_ready = _LOWEST, False
        self._queue: deque[Any] = deque()

    @property
    def members(self) -> torch.Tensor:
        return self._own.target.members

    def plan(self, request: SweepRequest, sample: Array, seed: int) -> None:
        """From the priorities of a sample of the rows: twice those that move, if they fit."""
        rows, given = self._rows, self._replica.constants
        moving = rows * (np.count_nonzero(sample >= 0) + 1) / sample.size
        size = max(
            1, min(2 * moving + LEAST_RESTING_ROWS, self._own.rows * (_FILL if self._spare else 1))
        )
        place = min(int(sample.size * size / rows), sample.size)
        self.threshold = max(float(np.append(-np.sort(-sample), _LOWEST)[place]), _LOWEST)
        self._size, share = math.ceil(size), min(1.0, size / given.rows)
        self._batches = min(given.batches, triton.next_power_of_2(math.ceil(given.batches * share)))
        self._solve_sweeps = math.ceil(_PASSES / share)
        self._has_all_moving = size >= min(moving, rows)
        tiers = np.zeros((len(batches.TIERS), batches.MOST_TIERS))
        shift = (given.batches // self._batches).bit_length() - 1
        tiers[0] = request.thetas.take(np.arange(batches.MOST_TIERS) + shift, mode="clip")
        tiers[batches.PACE.value :] = self._tiers.paces(self._batches)
        if not self._has_all_moving:
            # The weights lag behind the duals. A few rows that made up all the lag would ruin them.
            tiers[batches.PACE.value] *= size / moving / self._solve_sweeps
        self._gpu.bus.send(self._schedule.tiers, tiers)
        given = given._replace(curvature=given.curvature * share)
        self._gpu.bus.send(self._schedule.given, given_of(given, -1.0, seed + 1))

    def evict(self, scratch: torch.Tensor, priorities: torch.Tensor) -> None:
        """Keep the members that reach the threshold, at the start of the set's memory."""
        own, bus = self._own.target, self._gpu.bus
        count = int(bus.fetch(own.counts)[0]) if self._spare else 0
        own.counts.zero_()
        if self._spare and count:
            spare, rows, _ = self._spare
            own.members.zero_()
            for span in spans(count, max(1, min(int(_FILL * rows), len(scratch)))):
                self._replica.score(own.chunk, span, scratch, None, priorities)
                spare.counts.zero_()
                self._append(own.chunk, span, None, priorities, self._spare)
                self._append(spare.chunk, range(len(span)), spare.counts, None, self._own)
        # A set that is only beginning to fill stands for nothing.
        self._is_ready = self._has_all_moving and 2 * count >= self._size

    def offer(self, chunk: Chunk, span: range, priorities: torch.Tensor) -> None:
        self._append(chunk, span, None, priorities, self._own)

    def keep_busy(self) -> None:
        """Queue a sweep of the set if the device is about to run out. This never waits for it."""
        while self._queue and self._queue[0].query():
            self._queue.popleft()
        if self._is_ready and len(self._queue) < _QUEUED:
            self._sweep(1)
            self._queue.append(event := self._gpu.device.event())
            event.record(self._gpu.device.kernels)

    def solve(self) -> None:
        self._sweep(self._solve_sweeps)

    def _allocate(self, room: int, length: float) -> tuple[Chunk, int, int]:
        """For rows of about that `length`. Returns how many rows and entries it has room for."""
        packing, room = self._gpu.packing, max(0, room - PADDING)
        rows = min(
            int(room / (packing.row_bytes + packing.entry_bytes * length)),
            self._rows,
            selection.MOST_ROWS,
        )
        entries = (room - packing.row_bytes * rows) // packing.entry_bytes
        entries = min(entries, math.ceil(length * self._rows), selection.MOST_ENTRIES)
        return packing.allocate(self._gpu.arena, rows, entries), rows, entries

    def _append(
        self, chunk: Chunk, span: range, counter: Any, priorities: Any, to: _ResidentRows
    ) -> None:
        rows, lanes, _ = self._tiers.tile
        given = chunk, span.start, span.stop, counter, priorities, self.threshold, *to
        launch(
            selection.append, (triton.cdiv(len(span), rows) * bool(to.rows),), *given, rows, lanes
        )

    def _sweep(self, times: int) -> None:
        (chunk, counts, _), replica = self._own.target, self._replica
        guess = math.ceil(self._rows * self._batches / replica.constants.batches)
        replica.begin(self._schedule)
        for _ in range(times * bool(self._own.rows)):
            replica.sweep(self._schedule, chunk, guess, self._batches, counts)

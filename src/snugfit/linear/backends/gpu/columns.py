"""A working set of whole columns of dense rows on the device, and their quadratic model."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from snugfit.data.products import as_matrix
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.gpu.budget import ALIGNMENT
from snugfit.execution.gpu.chunks import Chunk, rows_at
from snugfit.execution.gpu.device import launch
from snugfit.execution.gpu.rows import Gpu
from snugfit.linear.backends.gpu import column_steps
from snugfit.linear.backends.gpu.column_steps import (
    MOST_STEPS,
    ColumnArrays,
    RowArrays,
    StepScalars,
)
from snugfit.linear.backends.gpu.sums import Curvatures
from snugfit.linear.objective.penalty import Penalty
from snugfit.memory.arrays import Array

_MOST_HELD = 2**16
_COLUMN_BYTES = 4 * (len(ColumnArrays._fields) - 1) + 24
_PADDING = 16  # rows, so that every column starts on a whole sector of memory
_LEAST_COLUMNS_IN_A_TILE = 8
_FIRST_STEPS = 512  # that are queued before the host looks whether more are needed
_FULL = 0.6
_EASY = 0.1  # the share of the squared slope that a solve may leave


class GpuColumns:
    """The number after the last feature is the constant 1."""

    def __init__(self, gpu: Gpu, source: Source, room: int) -> None:
        """It takes up to `room` bytes of the device, from its first choice until its release."""
        self._gpu, self._features, self._rows = gpu, source.features, source.rows
        self._height = -(-source.rows // _PADDING) * _PADDING
        room -= 4 * len(RowArrays._fields) * self._height + 12 * ALIGNMENT
        each = 4 * self._height + _COLUMN_BYTES
        in_a_staging_buffer = (gpu.bus.staging_bytes - 3 * ALIGNMENT) // 4 - 2
        self.most = min(room // each, source.features + 1, _MOST_HELD, in_a_staging_buffer)
        self._chosen, self._slots = np.empty(0, np.int64), np.empty(0, np.int64)
        self._floor: int | None = None  # of its memory in the arena
        self._crowding = 1.0

    def choose(self, chosen: Array, shifts: Array) -> None:
        """The next pass brings those that are not held yet, to be centred on their `shifts`."""
        if self._floor is None:
            self._allocate()
        slots, is_held = np.empty(chosen.size, np.int64), np.isin(chosen, self._chosen)
        slots[is_held] = self._slots[np.searchsorted(self._chosen, chosen[is_held])]
        self._new = new = chosen[~is_held]
        slots[~is_held] = np.setdiff1d(np.arange(self.most), slots[is_held])[: new.size]
        self._chosen, self._slots, is_constant = chosen, slots, new == self._features
        table = np.where(is_constant, -1, new), slots[~is_held], np.append(shifts, -1)[new]
        self._gpu.bus.send(self._columns.slots, slots)
        self._gpu.bus.send(self._table, np.column_stack(table))

    def release(self) -> None:
        if self._floor is not None:
            self._gpu.arena.used, self._floor, self._chosen = self._floor, None, self._chosen[:0]

    def add_chunk(self, rows: Curvatures) -> None:
        self._gather(rows.chunk, rows.span, rows.scores.curvatures, is_picked=False)

    def add_window(self, window: Window, curvatures: Array) -> None:
        """Only the new columns of these rows cross the bus."""
        bus, new = self._gpu.bus, self._new[self._new < self._features]
        matrix = as_matrix(window.rows, window.count, self._features)
        numbers = self._gpu.packing.numbers(window)
        step = (bus.staging_bytes - 3 * ALIGNMENT) // (4 * new.size + 8)
        for start in range(0, window.count, step):
            some = slice(start, start + step)
            arrays = matrix[some].take(new, axis=1), curvatures[some], numbers[some]
            types = torch.float32, torch.float32, torch.int32
            with bus.staged(list(zip(arrays, types, strict=True))) as (data, own, places):
                # Without new columns no entry is read, but Triton wants an address.
                chunk = Chunk(None, None, data if new.size else own, None, None, places, None, 0, 0)
                self._gather(chunk, range(len(places)), own, is_picked=True)

    def minimise(
        self, gradient: Array, centre: Array, penalty: Penalty, accuracy: float
    ) -> tuple[Array, bool]:
        """A lower point of the losses' model plus `penalty`, and whether it came easily."""
        bus, columns, count = self._gpu.bus, self._columns, centre.size
        start = count, *penalty, accuracy**2, _FULL * self.most, self._crowding, math.inf
        for target, values in (
            (columns.gradient, gradient),
            (columns.penalised, self._chosen < self._features),
            (columns.weights, centre),
            (self._numbers, np.pad(start, (0, len(StepScalars._fields) - len(start)))),
        ):
            bus.send(target, values)
        with bus.turn():
            for vector in (columns.velocities, *self._of_rows[1:]):
                vector.zero_()
            state = self._run(_FIRST_STEPS)
            state = self._run(MOST_STEPS - _FIRST_STEPS) if state.count else state
        self._crowding = min(state.crowding, count) if state.crowding > 0 else 1.0
        found = bus.fetch(columns.weights[:count])
        if not np.isfinite(found).all():
            return centre, False
        # Those that have not moved keep the digits that float32 lacks.
        found = np.where(found == centre.astype(np.float32), centre, found)
        return found, state.slope <= _EASY * state.first_slope and bool((found != centre).any())

    def _allocate(self) -> None:
        arena, device, most = self._gpu.arena, self._gpu.device, self.most
        self._floor, data = arena.used, arena.take(most, self._height)
        data[:, self._rows :].zero_()
        self._columns = ColumnArrays(
            data, arena.take(most, dtype=torch.int32), *(arena.take(most) for _ in range(5))
        )
        self._of_rows = RowArrays(
            *arena.zeros(len(RowArrays._fields), self._height, dtype=torch.float32)
        )
        self._table = arena.take(
            most, 3, dtype=torch.float64
        )  # each new column, its slot and shift
        self._numbers = arena.take(len(StepScalars._fields))
        self._left = device.pinned(4).view(torch.float32)  # the state's count, as of some time ago

    def _gather(
        self, chunk: Chunk, span: range, curvatures: torch.Tensor, *, is_picked: bool
    ) -> None:
        side, new = self._gpu.device.tuning.side, self._new
        grid = triton.cdiv(len(span), side), max(1, triton.cdiv(new.size, side))
        given = chunk, span.start, span.stop, curvatures, self._table, new.size
        out = self._columns.data, self._of_rows.curvatures, self._height
        launch(_gather, grid, *given, int((new < self._features).sum()), *out, is_picked, side)

    def _run(self, steps: int) -> StepScalars:
        """Steps after the last are empty, and are left out as far as the host has heard of it."""
        self._left.fill_(1)
        device = self._gpu.device
        for _ in range(steps // device.tuning.burst):
            if self._left.item():
                device.repeat(GpuColumns, self._launch_steps, 4 * device.tuning.burst)
                self._left.copy_(self._numbers[:1], non_blocking=True)
        return StepScalars(*self._gpu.bus.fetch(self._numbers).tolist())

    def _launch_steps(self) -> None:
        tuning, height, block = self._gpu.device.tuning, self._height, self._gpu.device.tuning.block
        lanes = min(triton.next_power_of_2(height), tuning.tile // _LEAST_COLUMNS_IN_A_TILE)
        at_once = min(tuning.tile // lanes, triton.next_power_of_2(self.most))
        parts = self._columns, self._of_rows, StepScalars(*self._numbers.split(1)), height
        grid = (min(tuning.programs, triton.cdiv(self.most, at_once)),)
        for _ in range(tuning.burst):
            launch(column_steps.propose, grid, *parts, at_once, lanes)
            launch(column_steps.measure, (triton.cdiv(height, block),), *parts[1:], block)
            launch(column_steps.decide, (1,), parts[2], num_warps=1)
            launch(
                column_steps.advance, (triton.cdiv(max(height, self.most), block),), *parts, block
            )


@triton.jit(do_not_specialize=["first", "end", "count", "width"])
def _gather(
    chunk,
    first,
    end,
    curvatures,
    table,
    count,
    width,
    out,
    out_curvatures,
    height,
    IS_PICKED: tl.constexpr,
    SIDE: tl.constexpr,
):
    """Put some rows' part of the new columns in place. A picked chunk has only `width` of those."""
    own = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    new = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    real, is_new = own < end - first, new < count
    rows, numbers = rows_at(chunk, first + own, real)
    columns = tl.load(table + 3 * new, is_new, 0).to(tl.int64)
    if IS_PICKED:
        at = rows[:, None] * width + new
    else:
        at = rows.to(tl.int64)[:, None] * chunk.row_stride + columns * chunk.column_stride
    values = tl.load(chunk.data + at, real[:, None] & is_new & (columns >= 0), 0).to(tl.float32)
    values -= tl.load(table + 3 * new + 2, is_new, 0).to(tl.float32)  # the constant's shift is -1
    slots = tl.load(table + 3 * new + 1, is_new, 0).to(tl.int64)
    tl.store(out + slots * height + numbers[:, None], values, real[:, None] & is_new)
    curvature = tl.load(curvatures + own, real, 0)
    curvature = tl.where(
        curvature < float("inf"), curvature, 0
    )  # its value turns such a point down
    tl.store(out_curvatures + numbers, curvature, real)

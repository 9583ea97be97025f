"""A shard's GPU: its memory, and the rows that it holds from pass to pass."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from snugfit.data.source import Source
from snugfit.data.windows import Window, in_order
from snugfit.execution.gpu.arena import Arena
from snugfit.execution.gpu.budget import (
    ALIGNMENT,
    MOST_SCRATCH,
    ROUNDED_FAR_UP,
    SEGMENT,
    DeviceBudget,
)
from snugfit.execution.gpu.bus import Bus
from snugfit.execution.gpu.chunks import Chunk
from snugfit.execution.gpu.device import CudaDevice
from snugfit.execution.gpu.packing import Packing
from snugfit.execution.shard import Shard
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB, LimitSetting

Visit = Callable[[Chunk, int], None]  # launches kernels on so many rows

_FOR_LATER_STATE = 1000 * MB  # so that the rows need not be sent again when the solver changes
_WORTH_SENDING_AGAIN = 1.25  # times the rows that are held
_MOST_SPAN = 2**24  # rows that one launch takes


class Gpu:
    def __init__(self, limit: LimitSetting, source: Source) -> None:
        self._source, tensor = source, source.tensor
        self.device = device = CudaDevice(None if tensor is None else tensor.device)
        self.packing, self._exact = Packing(source, exact=False), Packing(source, exact=True)
        ceiling, beside = device.ceiling_and_held(limit)
        self.budget = DeviceBudget(
            device.name,
            ceiling,
            beside + 2 * SEGMENT * device.is_real,
            source.rows,
            self.packing.bytes_of(source.rows, source.entries * (tensor is None)),
            self._exact.bytes_of(1, min(source.features, int(source.block_entries.max()))),
            device.tuning.least_batches,
        )
        self.held: Chunk | None = None
        self.held_rows, self._is_held = 0, np.zeros(source.block_rows.size, bool)
        self.kept: dict[object, Any] = {}  # for as long as the fit lasts
        self._size = self._rows_start = self._rows_end = 0
        self._earlier = np.zeros(3, np.int64)  # the `use` of arenas that were too small

    @property
    def holds_all(self) -> bool:
        return self.held_rows == self.budget.rows

    @property
    def holds_exact_values(self) -> bool:
        return self.packing.is_exact or bool(self.held and self.held.data is self._source.tensor)

    @property
    def use(self) -> Array:
        """The peak of its memory, the bytes sent to it, and those that it returned."""
        if not self._size:
            return self._earlier
        peak, bus = max(0, self.arena.peak - self._earlier[0]), self.bus
        return self._earlier + np.array([peak, bus.bytes_sent, bus.bytes_returned])

    def close(self) -> None:
        """The allocator does not know of our streams, so they must be done with the arena."""
        if self._size:
            self.device.finish()
            self._earlier, self._size, self.held, self.held_rows = self.use, 0, None, 0
            del self.arena, self.bus
            self.device.return_freed_memory()

    def prepare(self, shard: Shard) -> None:
        """Drop earlier passes' state, and hold the rows that leave room for this shard's."""
        budget, source, state = self.budget, self._source, self.budget.state(shard.footprint)
        budget.require(state)
        self.device.finish()
        for_rows = budget.usable - state
        if budget.size - for_rows + min(budget.data, for_rows) > self._size:
            self._allocate(
                budget.size - for_rows + budget.data + budget.data // 4 + _FOR_LATER_STATE
            )
        # Any first part of this order has blocks from all over the shard.
        order = np.argsort(np.arange(source.block_rows.size) * 0.5 * (5**0.5 - 1) % 1)
        sums = (each[order].cumsum() for each in (source.block_rows, source.block_entries))
        count = int(np.searchsorted(self.packing.bytes_of(*sums), for_rows, "right"))
        count = order.size if budget.data <= for_rows else count * (not shard.footprint.selects)
        if not shard.footprint.repeats:  # a single pass is worth sending only what later ones keep
            count *= count == order.size and (self.packing.is_exact or source.tensor is not None)
        held = int(self._is_held.sum())
        self.arena.used = self._rows_end
        fits = self._rows_end - self._rows_start <= for_rows and held <= count
        if not fits or (held < count and count >= min(order.size, _WORTH_SENDING_AGAIN * held)):
            self._hold(shard, np.sort(order[:count]))

    def clear_for(self, size: int) -> bool:
        """Drop the last solver's state, if it holds all the user's values and can free `size`."""
        if not (self.holds_all and self.holds_exact_values):
            return False
        self.arena.used = self._rows_end
        return size <= self.arena.free

    def rows_at_once(self, row_bytes: int, arrays: int) -> int:
        """For how many rows the free memory has scratch, in so many `arrays`."""
        size = min(self.arena.free, MOST_SCRATCH) - arrays * ALIGNMENT
        staging = self.bus.staging_bytes // self.packing.row_bytes
        return max(
            1, min(size // row_bytes, self.budget.rows, max(self.held_rows, staging), _MOST_SPAN)
        )

    def send(
        self, window: Window, visit: Visit, picks: Array | None = None, *, exact: bool = False
    ) -> None:
        """Stream some or all of a window's rows through the device. Any thread may."""
        packing = self._exact if exact else self.packing
        for arrays in packing.parts(window, picks, self.bus.staging_bytes):
            with self.bus.staged(arrays) as tensors:
                visit(packing.chunk(tensors), len(tensors[-1]))

    def blocks_to_stream(self, *, exact: bool) -> Array:
        """Those that are not held, or all if their values must be more `exact` than those."""
        return np.flatnonzero(~self._is_held | (exact and not self.holds_exact_values))

    def _allocate(self, wanted: int) -> None:
        self.close()
        self._size = min(self.budget.size, max(wanted, ROUNDED_FAR_UP.stop))
        self.arena = Arena(self.device, self._size)
        self.bus = Bus(self.device, self.arena, self.budget)
        self._rows_start = self._rows_end = self.arena.used
        self._is_held[:] = False

    def _hold(self, shard: Shard, blocks: Array) -> None:
        source, self.arena.used = self._source, self._rows_start
        self.held, self.held_rows, self._is_held[:] = None, 0, False
        with self.bus.turn():
            if source.tensor is not None and blocks.size == source.block_rows.size:
                self.held, self.held_rows = self._in_place(shard), source.rows
            elif blocks.size:
                sizes = source.block_rows[blocks].sum(), source.block_entries[blocks].sum()
                self.held = self.packing.allocate(self.arena, *map(int, sizes))
        self._rows_end, entries = self.arena.used, 0

        def append(chunk: Chunk, count: int) -> None:
            nonlocal entries
            assert self.held is not None
            rows = slice(self.held_rows, self.held_rows + count)
            if chunk.offsets is not None:
                torch.add(chunk.offsets[1:], entries, out=self.held.offsets[1:][rows])
            size = len(chunk.data if chunk.indices is None else chunk.indices)
            parts = [slice(entries, entries + size)] * 2 + [rows] * 3
            for ours, theirs, part in zip(self.held[1:6], chunk[1:6], parts, strict=True):
                if ours is not None:
                    ours[part].copy_(theirs)
            self.held_rows, entries = rows.stop, entries + size

        def work(windows: Iterator[Window]) -> None:
            self.device.select()
            for window in windows:
                self.send(window, append)

        if blocks.size and not self.holds_all:
            groups = in_order(blocks.size, shard.window_blocks)
            shard.share_out([blocks[each] for each in groups], work)
        self._is_held[blocks] = True
        if self.holds_all and self.holds_exact_values:
            source.keep_resident(0)  # the host has no more use for them

    def _in_place(self, shard: Shard) -> Chunk:
        """Of the caller's tensor. Only the labels and the weights are sent."""
        source, arena = self._source, self.arena
        labels = arena.take(source.rows, dtype=torch.float64)
        has_weights = source.windows_are_weighted
        weights = arena.take(source.rows, dtype=torch.float64) if has_weights else None
        for window in shard.labels():
            first = source.first_rows[window.blocks[0]]
            self.bus.send(labels[first:], window.targets)
            if weights is not None:
                self.bus.send(weights[first:], window.weights)
        shape = source.features, *source.tensor.stride()
        return Chunk(None, None, source.tensor, labels, weights, None, None, *shape)

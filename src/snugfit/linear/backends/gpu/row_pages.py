"""A working set's rows on the device, in pages of one size.

A row that stays is never moved or sent again, and a new one fits whatever pages are free.
"""

from collections.abc import Iterator

import numpy as np
import torch

from snugfit.data.products import as_matrix
from snugfit.data.rows import Rows
from snugfit.data.source import Source
from snugfit.linear.backends.backend import Capacity
from snugfit.linear.backends.gpu.arena import aligned
from snugfit.linear.backends.gpu.bus import host_type
from snugfit.linear.backends.gpu.step_kernels import Pages
from snugfit.linear.backends.gpu.steps import ITEM_BYTES, MOST_ITEMS, Equipment
from snugfit.memory.arrays import Array
from snugfit.runtime.kernels import kernel

DENSE_PADDING = 16  # entries, so that every row starts on a whole sector of memory
_SPARSE_PAGES = (4, 8, 16, 32)
_SPARE_PAGES = 2  # times the pages of typical rows, where all the data fits


def row_bytes(source: Source) -> float:
    """What a typical row takes on the device, with its state."""
    return ITEM_BYTES + 4 + _pages_per_row(source) * (4 + _page(source) * _entry_bytes(source))


class RowPages:
    def __init__(self, equipment: Equipment, source: Source, room: int) -> None:
        _, arena, self._bus = equipment
        page, dense, each = _page(source), source.layout.dense, _pages_per_row(source)
        rows = min(int(room / row_bytes(source)), source.rows, int(MOST_ITEMS / each))
        spare = (room - rows * (ITEM_BYTES + 4)) // (4 + page * _entry_bytes(source))
        count = rows if dense else min(spare, int(_SPARE_PAGES * each * rows), MOST_ITEMS)
        self.capacity, self._features = Capacity(rows, count * page, page), source.features
        kind = _value_type(source)
        self.pages = Pages(
            arena.take(count, dtype=torch.int32),
            None if dense else arena.take(rows + 1, dtype=torch.int32),
            None if dense else arena.take(count, page, dtype=torch.int32),
            None if kind is None else arena.take(count, page, dtype=kind),
        )
        self._table, self._counts = np.empty(0, np.int64), np.empty(0, np.int64)
        self._is_sent = True

    def replace(self, rows: Rows, count: int, survivors: Array) -> Iterator[int]:
        """Hold `survivors`, then the rest of `count` rows. Yields how many are in place so far.

        Rows are sent as it is iterated, with no step under way. If it is not, none survives.
        """
        stays = np.zeros(self._counts.size, bool)
        stays[survivors if self._is_sent else []] = True
        self._is_sent = False
        return self._send(rows, count, self._table[np.repeat(stays, self._counts)])

    def _send(self, rows: Rows, count: int, kept: Array) -> Iterator[int]:
        free = np.ones(len(self.pages.table), bool)
        free[kept] = False
        self._counts = -(-np.diff(rows.offsets[: count + 1]).astype(np.int64) // self.capacity.page)
        starts = np.append(0, self._counts.cumsum())
        self._table = np.append(kept, np.flatnonzero(free)[: starts[-1] - kept.size])
        self._bus.write(self.pages.table, self._table)
        if self.pages.starts is not None:
            self._bus.write(self.pages.starts, starts)
        targets = [each for each in self.pages[2:] if each is not None]
        size = 8 + sum(each[0].nbytes for each in targets)
        for part in self._bus.pieces(self._table.size - kept.size, size):
            new = slice(kept.size + part.start, kept.size + part.stop)
            yield int(np.searchsorted(starts, new.start, "right")) - 1
            arrays = self._table[new], *self._packed(rows, starts, new)
            with self._bus.landed(*arrays, aside=True) as landed:
                for target, entries in zip(targets, landed[1:], strict=True):
                    target.index_copy_(0, landed[0], entries)
        self._is_sent = True

    def _packed(self, rows: Rows, starts: Array, pages: slice) -> list[Array]:
        shape, kind = (pages.stop - pages.start, self.capacity.page), self.pages.data
        if rows.indices is None:
            values = np.zeros(shape, host_type(kind))
            values[:, : self._features] = as_matrix(rows, pages.stop, self._features)[pages]
            return [values]
        indices = np.full(shape, -1, np.int32)
        _paginate(rows.offsets, starts, pages.start, rows.indices, indices)
        if rows.values is None:
            return [indices]
        _paginate(rows.offsets, starts, pages.start, rows.values, own := np.zeros(shape))
        return [indices, own.astype(host_type(kind))]


def _page(source: Source) -> int:
    if source.layout.dense:
        return aligned(source.features, DENSE_PADDING)
    typical = source.entries / source.rows
    return max(size for size in _SPARSE_PAGES if size <= max(typical / 2, _SPARSE_PAGES[0]))


def _pages_per_row(source: Source) -> float:
    return 1 if source.layout.dense else source.entries / source.rows / _page(source) + 0.5


def _value_type(source: Source) -> torch.dtype | None:
    if source.layout.value_type is None:
        return None
    if source.layout.value_type == np.uint8:
        return torch.uint8
    return torch.float16 if source.float16 else torch.float32


def _entry_bytes(source: Source) -> int:
    kind = _value_type(source)
    return 4 * (not source.layout.dense) + (kind.itemsize if kind else 0)


@kernel
def _paginate(offsets: Array, starts: Array, first: int, entries: Array, out: Array) -> None:
    """Fill `out` with the pages from `first` on. Row i has the pages from starts[i]."""
    row, size = np.searchsorted(starts, first, "right") - 1, out.shape[1]
    for page in range(first, first + len(out)):
        while starts[row + 1] <= page:
            row += 1
        start = np.int64(offsets[row]) + (page - starts[row]) * size
        for k in range(min(size, np.int64(offsets[row + 1]) - start)):
            out[page - first, k] = entries[start + k]

"""A source's rows in the device's types: their sizes there, and their way from a window."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snugfit.data.runs import join_runs
from snugfit.data.source import Source
from snugfit.data.windows import Window
from snugfit.execution.gpu.arena import Arena
from snugfit.execution.gpu.budget import ALIGNMENT
from snugfit.execution.gpu.bus import Typed
from snugfit.execution.gpu.chunks import Chunk
from snugfit.memory.arrays import Array

PADDING = 7 * ALIGNMENT  # of a chunk's arrays
_TYPES = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.float64}


class Packing:
    def __init__(self, source: Source, *, exact: bool) -> None:
        """Values in float64 are rounded to float32, unless they must be `exact`."""
        self._source, layout = source, source.layout
        own = layout.value_type.itemsize if layout.value_type else 0
        own = 2 if source.float16 and not source.expander else own
        size = own if exact else min(own, 4)
        self.is_exact, self._value_type = size == own, _TYPES.get(size)
        self._is_weighted = source.windows_are_weighted
        self._starts = source.block_rows.cumsum() - source.block_rows
        self.entry_bytes = size + 4 * (not layout.dense)
        self.row_bytes = 12 + 8 * self._is_weighted + 8 * (not layout.dense)

    def bytes_of(self, rows: Any, entries: Any) -> Any:
        return PADDING + self.row_bytes * rows + self.entry_bytes * entries

    def allocate(self, arena: Arena, rows: int, entries: int) -> Chunk:
        sparse, kind = not self._source.layout.dense, self._value_type
        offsets = arena.take(rows + 1, dtype=torch.int64) if sparse else None
        if offsets is not None:
            offsets[:1].zero_()
        return self.chunk(
            [
                offsets,
                arena.take(entries, dtype=torch.int32) if sparse else None,
                arena.take(entries, dtype=kind) if kind else None,
                arena.take(rows, dtype=torch.float64),
                arena.take(rows, dtype=torch.float64) if self._is_weighted else None,
                arena.take(rows, dtype=torch.int32),
            ]
        )

    def chunk(self, tensors: list[Any]) -> Chunk:
        return Chunk._make([*tensors, None, self._source.features, self._source.features, 1])

    def numbers(self, window: Window) -> Array:
        """Each row's place in the shard."""
        return window.row_numbers(self._starts)

    def parts(self, window: Window, picks: Array | None, size: int) -> Iterator[list[Typed]]:
        """A chunk's arrays, for some or all of the window's rows, in parts of up to `size` bytes.

        Each part has rows from all over the window.
        """
        offsets = window.rows.offsets[: window.count + 1].view(np.int64)
        if picks is None and self.bytes_of(window.count, offsets[-1]) <= size:
            entries = (None if each is None else each[: offsets[-1]] for each in window.rows[1:])
            yield self._typed(window, slice(None), offsets, *entries)
            return
        picks = np.arange(window.count) if picks is None else picks
        lengths, numbers = np.diff(offsets), np.arange(picks.size)
        count = self.bytes_of(picks.size, lengths[picks].sum()) // (size - PADDING) + 1
        picks = picks[np.argsort(numbers % count, kind="stable")]
        ends, first = self.bytes_of(numbers + 1, lengths[picks].cumsum()) - PADDING, 0
        while first < picks.size:
            end = np.searchsorted(ends, size - PADDING + (first and ends[first - 1]), "right")
            some, first = picks[first:end], int(end)
            runs = offsets[some], lengths[some]
            entries = (None if each is None else join_runs(each, *runs) for each in window.rows[1:])
            yield self._typed(window, some, np.append(0, runs[1].cumsum()), *entries)

    def _typed(
        self, window: Window, rows: Array | slice, offsets: Array, *entries: Array | None
    ) -> list[Typed]:
        indices, values = entries
        return [
            (None if indices is None else offsets, torch.int64),
            (None if indices is None else indices.view(np.int32), torch.int32),
            (values, self._value_type or torch.float32),
            (window.targets[rows], torch.float64),
            (window.weights[rows] if self._is_weighted else None, torch.float64),
            (self.numbers(window)[rows], torch.int32),
        ]

"""Windows: several blocks copied side by side into a reused buffer, in the kernels' types."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snugfit.data.source import Source
from snugfit.memory.arrays import Array

LabelEncoder = Callable[[Array], Array]


class WindowShape(NamedTuple):
    """Room for any `blocks` blocks of a source."""

    blocks: int
    rows: int
    entries: int
    size: int  # in bytes

    @classmethod
    def within(cls, source: Source, size: int, row_bytes: int) -> "WindowShape":
        """The largest window of at most `size` bytes, or else that of one block.

        `row_bytes` is what the user of the window needs for each row.
        """
        rows = np.sort(source.block_rows)[::-1].cumsum()
        entries = np.sort(source.block_entries)[::-1].cumsum()
        sizes = rows * (24 + row_bytes) + entries * source.layout.entry_bytes
        last = max(0, int(np.searchsorted(sizes, size, "right")) - 1)
        return cls(last + 1, int(rows[last]), int(entries[last]), int(sizes[last]))


def in_order(blocks: int, per_window: int) -> list[Array]:
    return np.array_split(np.arange(blocks), -(-blocks // per_window))


def deal(blocks: int, per_window: int, rng: np.random.Generator) -> list[Array]:
    """Deal the blocks into fresh random windows.

    Each stretch of the file gives one block to every window, so that a file sorted by label
    or by time still yields windows that resemble the whole.
    """
    windows = -(-blocks // per_window)
    stretches = np.arange(-(-blocks // windows) * windows).reshape(-1, windows)
    return [hand[hand < blocks] for hand in rng.permuted(stretches, axis=1).T]


class Window:
    """Rows, and their labels as numbers. The first `count` are in use."""

    def __init__(
        self, source: Source, shape: WindowShape, encode: LabelEncoder | None, *, weighted: bool
    ) -> None:
        self._weighted = weighted
        self._source = source
        self._encode = encode
        self._targets, self._weights = np.empty((2, shape.rows))
        self.rows = source.layout.allocate(shape.rows, shape.entries)
        self.count = 0
        self.spans: list[tuple[int, slice]] = []  # each block, and its rows here

    @property
    def targets(self) -> Array:
        return self._targets[: self.count]

    @property
    def weights(self) -> Array:
        """0 for a row on the other side of a split."""
        return self._weights[: self.count]

    def fill(self, blocks: Array) -> None:
        offsets, indices, values = self.rows
        first_index = np.uint32(self._source.first_index or 0)
        self.count, self.spans, filled = 0, [], 0
        for number in blocks.tolist():
            block = self._source.read(number)
            rows = slice(self.count, self.count + block.size)
            entries = slice(filled, filled + int(block.rows.offsets[-1]))
            offsets[1:][rows] = block.rows.offsets[1:]
            offsets[1:][rows] += filled
            if indices is not None and block.rows.indices is not None:
                np.subtract(
                    block.rows.indices,
                    first_index,
                    indices[entries],
                    dtype=np.uint32,
                    casting="unsafe",
                )
            if values is not None:
                values[entries] = 1 if block.rows.values is None else block.rows.values
            if self._encode and block.labels is not None:
                self._targets[rows] = self._encode(block.labels)
            self._weights[rows] = (
                1 if block.weights is None or not self._weighted else block.weights
            )
            if self._source.share:
                self._weights[rows] *= self._source.is_used(
                    self._source.first_rows[number], block.size
                )
            self.spans.append((number, rows))
            self.count, filled = rows.stop, entries.stop

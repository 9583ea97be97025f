"""Windows: several blocks copied side by side into a reused buffer, in the kernels' types."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from snugfit.data.source import Block, Source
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


class LabelWindow:
    """The labels of some blocks' rows, as numbers, and their weights."""

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder | None) -> None:
        self._source = source
        self._encode = encode
        if encode and source.label_names is not None:
            self._encode = encode(source.label_names).take
        self._targets, self._weights = np.empty((2, shape.rows))
        self.count = 0
        self.spans: list[tuple[int, slice]] = []  # each block, and its rows here

    @property
    def targets(self) -> Array:
        return self._targets[: self.count]

    @property
    def weights(self) -> Array:
        """0 for a row on the other side of a split."""
        return self._weights[: self.count]

    def row_numbers(self) -> Array:
        """Each row's place in the source."""
        shifts = [self._source.first_rows[block] - rows.start for block, rows in self.spans]
        sizes = [rows.stop - rows.start for _, rows in self.spans]
        return np.arange(self.count) + np.repeat(shifts, sizes)

    def fill(self, blocks: Array) -> None:
        ends = self._source.block_rows[blocks].cumsum().tolist()
        self.spans = list(zip(blocks.tolist(), map(slice, [0, *ends], ends), strict=True))
        self.count = ends[-1]
        for rows, labels, weights in self._read():
            if self._encode and labels is not None:
                self._targets[rows] = self._encode(labels)
            self._weights[rows] = 1 if weights is None else weights
        if self._source.share:
            self._weights[: self.count] *= self._source.is_used(self.row_numbers())

    def _read(self) -> Iterator[tuple[slice, Array | None, Array | None]]:
        for number, rows in self.spans:
            yield rows, *self._source.read_labels(number)


class Window(LabelWindow):
    """The rows themselves too. The first `count` are in use."""

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder | None) -> None:
        super().__init__(source, shape, encode)
        self.rows = self._buffer = source.layout.allocate(shape.rows, shape.entries)
        self._first_index = np.uint32(source.first_index or 0)

    def _read(self) -> Iterator[tuple[slice, Array | None, Array | None]]:
        numbers = [number for number, _ in self.spans]
        consecutive = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        if consecutive and (view := self._source.view(numbers[0], numbers[-1])):
            self.rows = view.rows._replace(offsets=view.rows.offsets.astype(np.uint64))
            yield slice(0, self.count), view.labels, view.weights
            return
        self.rows = self._buffer
        for number, rows in self.spans:
            block = self._source.read(number)
            self._copy(block, rows)
            yield rows, block.labels, block.weights

    def _copy(self, block: Block, rows: slice) -> None:
        offsets, indices, values = self._buffer
        filled = int(offsets[rows.start])
        entries = slice(filled, filled + int(block.rows.offsets[-1]))
        np.add(block.rows.offsets[1:], np.int64(filled), offsets[1:][rows], casting="unsafe")
        if indices is not None and block.rows.indices is not None:
            theirs, ours = block.rows.indices, indices[entries]
            np.subtract(theirs, self._first_index, ours, dtype=np.uint32, casting="unsafe")
        if values is not None:
            values[entries] = 1 if block.rows.values is None else block.rows.values

"""Windows: several blocks copied side by side into a reused buffer, in the kernels' types."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snugfit.data.source import Block, Source
from snugfit.memory.arrays import Array, run_places

LabelEncoder = Callable[[Array], Array]

# Blocks are copied several at a time, since each call into NumPy contends for the GIL.
_ENTRIES_AT_ONCE, _ENTRIES_PER_ROW = 2**18, 4


class WindowShape(NamedTuple):
    """Room for any `blocks` blocks of a source."""

    blocks: int
    rows: int
    entries: int
    size: int  # in bytes

    @classmethod
    def within(cls, source: Source, size: int, row_bytes: int, least: int = 1) -> "WindowShape":
        """The largest window of at most `size` bytes, or else that of `least` blocks.

        `row_bytes` is what the user of the window needs for each row.
        """
        rows = np.sort(source.block_rows)[::-1].cumsum()
        entries = np.sort(source.block_entries)[::-1].cumsum()
        sizes = rows * (24 + row_bytes) + entries * source.layout.entry_bytes
        last = max(least, int(np.searchsorted(sizes, size, "right"))) - 1
        return cls(last + 1, int(rows[last]), int(entries[last]), int(sizes[last]))


def in_order(blocks: int, per_window: int) -> list[Array]:
    return np.array_split(np.arange(blocks), -(-blocks // per_window))


def shuffled(blocks: int, windows: int, rng: np.random.Generator) -> list[Array]:
    """Draw the blocks into so many random windows, some of which may be empty.

    Each stretch of the file gives one block to every window, so that a file sorted by label
    or by time still yields windows that resemble the whole.
    """
    stretches = np.arange(-(-blocks // windows) * windows).reshape(-1, windows)
    return [drawn[drawn < blocks] for drawn in rng.permuted(stretches, axis=1).T]


def reading_bytes(source: Source) -> int:
    """What filling a window may take beside the window."""
    others = (_blocks_at_once(source) - 1) / source.block_rows.size
    return source.read_bytes + int(others * (12 * source.entries + 24 * source.rows))


def _blocks_at_once(source: Source) -> int:
    largest = max(source.block_entries.max(), _ENTRIES_PER_ROW * source.block_rows.max())
    return max(1, min(_ENTRIES_AT_ONCE // int(largest), source.block_rows.size))


class LabelWindow:
    """The labels of some blocks' rows, as numbers, and their weights."""

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder | None) -> None:
        self._source = source
        self._encode = encode
        if encode and source.label_names is not None:
            self._encode = encode(source.label_names).take
        self._targets, self._weights = np.empty((2, shape.rows))
        self.count = 0
        self.blocks = np.empty(0, np.int64)
        self.bounds = np.zeros(1, np.int64)  # of those blocks' rows here

    @property
    def targets(self) -> Array:
        return self._targets[: self.count]

    @property
    def weights(self) -> Array:
        """0 for a row on the other side of a split."""
        return self._weights[: self.count]

    def row_numbers(self) -> Array:
        """Each row's place in the source."""
        return run_places(self._source.first_rows[self.blocks], self.bounds)

    def fill(self, blocks: Array) -> None:
        self.blocks, self.bounds = blocks, np.append(0, self._source.block_rows[blocks].cumsum())
        self.count = int(self.bounds[-1])
        self._read()
        if self._source.share:
            self._weights[: self.count] *= self._source.is_used(self.row_numbers())

    def _read(self) -> None:
        for place, number in enumerate(self.blocks.tolist()):
            labels, weights = self._source.read_labels(number)
            self._copy_labels([labels], [weights], self.bounds[place : place + 2])

    def _copy_labels(
        self, labels: list[Array | None], weights: list[Array | None], bounds: Array
    ) -> None:
        rows, given = slice(bounds[0], bounds[-1]), [each for each in labels if each is not None]
        if self._encode and len(given) == len(labels):
            self._targets[rows] = self._encode(np.concatenate(given))
        _join(weights, np.diff(bounds).tolist(), self._weights[rows])


class Window(LabelWindow):
    """The rows themselves too. The first `count` are in use."""

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder | None) -> None:
        super().__init__(source, shape, encode)
        self.rows = self._buffer = source.layout.allocate(shape.rows, shape.entries)
        self._at_once = _blocks_at_once(source)

    def _read(self) -> None:
        numbers, source = self.blocks.tolist(), self._source
        consecutive = numbers and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        if consecutive and (view := source.view(numbers[0], numbers[-1])):
            self.rows = view.rows._replace(offsets=view.rows.offsets.astype(np.uint64))
            self._copy_labels([view.labels], [view.weights], self.bounds[[0, -1]])
            return
        self.rows = self._buffer
        for start in range(0, len(numbers), self._at_once):
            blocks = list(map(source.read, numbers[start : start + self._at_once]))
            self._copy(blocks, self.bounds[start : start + len(blocks) + 1])
        if self.rows.indices is not None and source.first_index:
            self.rows.indices[: self.rows.offsets[self.count]] -= np.uint32(source.first_index)

    def _copy(self, blocks: list[Block], bounds: Array) -> None:
        offsets, indices, values = self._buffer
        rows, labels, weights = map(list, zip(*blocks, strict=True))
        sizes = [int(each.offsets[-1]) for each in rows]
        starts = np.cumsum([int(offsets[bounds[0]]), *sizes])
        ends = offsets[bounds[0] + 1 : bounds[-1] + 1].view(np.int64)
        np.concatenate([each.offsets[1:] for each in rows], out=ends, casting="unsafe")
        ends += np.repeat(starts[:-1], np.diff(bounds))
        if indices is not None:
            _join([each.indices for each in rows], sizes, indices[starts[0] : starts[-1]])
        if values is not None:
            _join([each.values for each in rows], sizes, values[starts[0] : starts[-1]])
        self._copy_labels(labels, weights, bounds)


def _join(parts: list[Array | None], sizes: list[int], out: Array) -> None:
    """None stands for ones."""
    if all(part is None for part in parts):
        out[:] = 1
        return
    whole = [np.ones(n, np.uint8) if p is None else p for p, n in zip(parts, sizes, strict=True)]
    np.concatenate(whole, out=out, casting="unsafe")

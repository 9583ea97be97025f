"""Windows: several blocks copied side by side into a reused buffer, in the kernels' types."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snugfit.data.rows import Rows
from snugfit.data.runs import join_renumbered, join_runs
from snugfit.data.source import LOCATED_BYTES, Runs, Source
from snugfit.memory.arrays import Array
from snugfit.runtime.overrides import overrides

LabelEncoder = Callable[[Array], Array]

_LABEL_BYTES, _ROW_START_BYTES, _ROW_NUMBER_BYTES = 16, 8, 8  # the first: a target and a weight
_KEY_AND_OFFSET_BYTES = 40  # a row's split key and offset, and the temporaries made from those


class WindowShape(NamedTuple):
    """The capacity of a window, which is enough for any `blocks` blocks of a source."""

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
        sizes = Window.bytes_for(source, rows, entries) + rows * row_bytes
        last = (
            max(least, int(np.searchsorted(sizes, min(size, overrides.window_bytes), "right"))) - 1
        )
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


def reading_bytes(source: Source, shape: WindowShape) -> int:
    """What filling a window may take beside the window."""
    return source.read_bytes + min(shape.size, LOCATED_BYTES)


def _has_extras(source: Source) -> bool:
    """Whether a row's label and weight depend on more than what is stored as those."""
    return bool(source.split_by or source.offset)


class LabelWindow:
    """A reused buffer that holds the labels, as numbers, and the weights of some blocks."""

    MOST_ROW_BYTES = _LABEL_BYTES + _KEY_AND_OFFSET_BYTES + _ROW_NUMBER_BYTES

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder | None) -> None:
        self._source = source
        self._encode = encode
        if encode and source.label_names is not None:
            self._encode = encode(source.label_names).take
        self._targets, self._weights = np.empty((2, shape.rows))
        self._keys, self._offsets = np.empty((2, shape.rows * _has_extras(source)))
        self.count = 0
        self.blocks = np.empty(0, np.int64)
        self.bounds = np.zeros(1, np.int64)  # of those blocks' rows here

    @property
    def targets(self) -> Array:
        return self._targets[: self.count]

    @property
    def weights(self) -> Array:
        """Each row's weight, which is 0 on the other side of a split."""
        return self._weights[: self.count]

    def row_numbers(self, first_rows: Array | None = None) -> Array:
        """Each row's place in the source, or where the blocks begin at these `first_rows`."""
        first_rows = self._source.first_rows if first_rows is None else first_rows
        shifts = first_rows[self.blocks] - self.bounds[:-1]
        return np.arange(self.count) + shifts.repeat(np.diff(self.bounds))

    def split_keys(self) -> Array:
        """What decides each row's fold, and its side of a split."""
        return self._keys[: self.count] if self._source.split_by else self.row_numbers()

    def is_used(self) -> Array:
        return self._source.is_used(self.split_keys())

    def fill(self, blocks: Array) -> None:
        self.blocks, self.bounds = blocks, np.append(0, self._source.block_rows[blocks].cumsum())
        self.count = int(self.bounds[-1])
        self._read()
        if offset := self._source.offset:
            if offset.values is not None:
                self._offsets[: self.count] = offset.values[self.row_numbers()]
            offset.absorb(self._offsets[: self.count], self.targets, self.weights)
        if self._source.share:
            self._weights[: self.count] *= self.is_used()

    def _read(self) -> None:
        for place, number in enumerate(self.blocks.tolist()):
            rows = slice(*self.bounds[place : place + 2])
            if _has_extras(self._source):
                block = self._source.read(number)
                self._copy_labels(rows, *block[1:])
                self._copy_offsets(rows, block.rows)
            else:
                self._copy_labels(rows, *self._source.read_labels(number))

    def _copy_offsets(self, place: slice, rows: Rows) -> None:
        if (offset := self._source.offset) and offset.values is None:
            self._offsets[place] = offset.of(rows, place.stop - place.start)

    def _copy_labels(
        self, rows: slice, labels: Array | None, weights: Array | None, keys: Array | None = None
    ) -> None:
        if keys is not None:
            self._keys[rows] = keys
        if self._encode and labels is not None:
            self._targets[rows] = self._encode(labels)
        self._weights[rows] = 1 if weights is None else weights


class Window(LabelWindow):
    """A reused buffer that holds the rows of some blocks, with their labels and weights.

    The first `count` rows are in use.
    """

    def __init__(self, source: Source, shape: WindowShape, encode: LabelEncoder | None) -> None:
        super().__init__(source, shape, encode)
        self.rows = self._buffer = source.layout.allocate(shape.rows, shape.entries)
        self._numbers: Array | None = None

    @staticmethod
    def bytes_for(source: Source, rows: Array, entries: Array) -> Array:
        """The size of the buffers of windows that have so many rows and entries."""
        row_bytes = _LABEL_BYTES + _ROW_START_BYTES + _KEY_AND_OFFSET_BYTES * _has_extras(source)
        return rows * row_bytes + entries * source.layout.entry_bytes

    def fill(self, blocks: Array, numbers: Array | None = None) -> None:
        """Copy these blocks in. Given `numbers`, each sparse column j becomes numbers[j]."""
        self._numbers = numbers
        super().fill(blocks)

    def _read(self) -> None:
        numbers, source = self.blocks.tolist(), self._source
        consecutive = numbers and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        if consecutive and (view := source.view(numbers[0], numbers[-1])):
            self.rows = view.rows._replace(offsets=view.rows.offsets.astype(np.uint64))
            self._copy_labels(slice(self.count), view.labels, view.weights)
            return
        self.rows, done, expander = self._buffer, 0, source.expander
        self.rows.offsets[0] = self.count * expander.expansion.row_entries if expander else 0
        for runs in source.locate(self.blocks) if numbers else ():
            self._copy(runs, self.bounds[done : (done := done + runs.starts.shape[1]) + 1])
            del runs  # before the next are read
        self._copy_offsets(slice(0, self.count), self.rows)
        if source.offset and source.offset.values is None:
            self.rows.values[source.offset.entries(self.rows, self.count)] = 0  # type: ignore[index]
        if expander:
            expander.expand(self.rows, self.count)
            if self._numbers is not None and (indices := self.rows.indices) is not None:
                size = self.rows.offsets[self.count :][:1].view(np.int64)
                join_renumbered(indices, 0 * size, size, self._numbers, 0, indices)

    def _copy(self, runs: Runs, bounds: Array) -> None:
        (offsets, indices, values, *others), starts = runs
        own, counts = self._buffer.offsets.view(np.int64), np.diff(bounds)
        rows, first = slice(bounds[0], bounds[-1]), own[bounds[0]]
        ends = own[1:][rows]
        if offsets is None:
            ends[:] = np.arange(bounds[0] + 1, bounds[-1] + 1) * self._source.features
        else:
            ends[:] = join_runs(offsets, starts[0] + 1, counts)
            before = offsets[starts[0]].astype(np.int64)
            sizes = ends[bounds[1:] - bounds[0] - 1] - before
            ends += (first + sizes.cumsum() - sizes - before).repeat(counts)
        entries, sizes = slice(first, ends[-1]), np.diff(own[bounds])
        if indices is not None and (out := self._buffer.indices) is not None:
            self._copy_indices(indices, starts[1], sizes, out[entries])
        if (out := self._buffer.values) is not None and values is None:
            out[entries] = 1
        elif out is not None and values is not None:
            join_runs(values, starts[2], sizes, out[entries])
        joined = (
            None if array is None else join_runs(array, at, counts)
            for array, at in zip(others, starts[3:], strict=True)
        )
        self._copy_labels(rows, *joined)

    def _copy_indices(self, indices: Array, starts: Array, sizes: Array, out: Array) -> None:
        first = self._source.first_index or 0
        if self._numbers is not None and not self._source.expander:
            join_renumbered(indices, starts, sizes, self._numbers, first, out)
            return
        join_runs(indices, starts, sizes, out.view(np.int32) if indices.dtype == np.int32 else out)
        if first:
            out -= np.uint32(first)

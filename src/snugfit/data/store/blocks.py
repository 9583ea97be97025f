"""Reading stored blocks, many at a time, through a cache of as many as there is room for."""

import itertools
import threading
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from snugfit.data.source import LOCATED_BYTES, Block, Runs, Source
from snugfit.data.store.format import decode, sections
from snugfit.memory.arrays import Array


class StoredBlocks(Source):
    """A source of blocks in the store's format. A subclass fetches their bytes."""

    def _lay_out(self, index: Array, bounds: Array) -> None:
        """`bounds` are where the blocks would start in one file, and then where they end."""
        self._index, self._bounds, self._counting = index, bounds, threading.Lock()
        self.block_rows = index["rows"].astype(np.int64)
        self.block_entries = index["entries"].astype(np.int64)
        self.read_bytes = int(np.diff(bounds).max())
        self.disk_bytes = self.resident_bytes = int(bounds[-1])
        self.keep_resident(0)

    @abstractmethod
    def fetch(self, block: int, out: Any) -> None:
        """Read the block's bytes into this view, and check them."""

    @abstractmethod
    def announce(self, block: int) -> None:
        """Give notice that the block will be fetched soon."""

    def keep_resident(self, size: int) -> None:
        # A mirror of the file's start. Windows are drawn at random, so any part saves as much.
        self._mirrored = int(np.searchsorted(self._bounds[1:], size, "right"))
        self._mirror = np.empty(self._bounds[self._mirrored] if self._mirrored else 0, np.uint8)
        self._in_mirror = np.zeros(self._index.size, bool)

    def prefetch(self, blocks: Array) -> None:
        for block in blocks[~self._in_mirror[blocks]].tolist():
            self.announce(block)

    def read(self, block: int) -> Block:
        payload, places = self._load(np.array([block]))
        _, _, entries, rows, types = self._index[block].item()
        return decode(payload[places[0] :], rows, entries, types.tolist())

    def locate(self, blocks: Array) -> Iterator[Runs]:
        records, is_read = self._index[blocks], blocks >= self._mirrored
        reads = (self._extents(blocks)[1] * is_read).cumsum() // LOCATED_BYTES
        kinds = np.column_stack([records["types"], is_read, reads])
        changes = np.flatnonzero((kinds[1:] != kinds[:-1]).any(axis=1)) + 1
        for start, end in itertools.pairwise([0, *changes.tolist(), blocks.size]):
            yield sections(*self._load(blocks[start:end]), records[start:end])

    def _load(self, blocks: Array) -> tuple[Array, Array]:
        """Bytes that hold these blocks, all or none of which are mirrored, and where they start."""
        starts, sizes = self._extents(blocks)
        is_mirrored = blocks[0] < self._mirrored
        payload = self._mirror if is_mirrored else np.empty(sizes.sum(), np.uint8)
        places = starts if is_mirrored else sizes.cumsum() - sizes
        wanted, view = ~self._in_mirror[blocks], payload.data
        for block, low, high in np.array([blocks, places, places + sizes]).T[wanted].tolist():
            self.fetch(block, view[low:high])
        self._in_mirror[blocks] = is_mirrored
        with self._counting:
            self.bytes_from_disk += int(sizes[wanted].sum())
        return payload, places

    def _extents(self, blocks: Array) -> Array:
        return np.array([starts := self._bounds[blocks], self._bounds[blocks + 1] - starts])

"""The partitions that a worker holds, their summaries, and the source that joins them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snugfit.data.dataset import SplitSide
from snugfit.data.expansion.terms import Expansion
from snugfit.data.labels import LabelCounts
from snugfit.data.offsets import Offset
from snugfit.data.rows import Layout
from snugfit.data.source import Block, Runs, Source
from snugfit.data.store.chain import ChainedSource
from snugfit.data.store.reader import Store
from snugfit.memory.arrays import Array


class PartitionSummary(NamedTuple):
    """The sizes and the labels of a partition, which is all that the client learns of it."""

    rows: int
    entries: int
    blocks: int
    longest_block: int  # in rows
    columns: int
    layout: Layout
    labels: LabelCounts
    weighted: bool
    libsvm_has_index_0: bool | None
    digest: str
    skipped: dict[str, int]
    split_by: str | None


class SourceSettings(NamedTuple):
    """The attributes of the client's source, which each worker's source takes over."""

    name: str
    layout: Layout
    features: int
    first_index: int | None
    weighted: bool
    is_table: bool
    # These may change from one request to the next.
    share: SplitSide | None
    first_held_out: float
    offset: Offset | None
    expansion: Expansion | None


class Partition(NamedTuple):
    """A range of a store's blocks, which one worker holds."""

    store: Store
    blocks: range

    def summary(self) -> PartitionSummary:
        store, own = self.store, slice(self.blocks.start, self.blocks.stop)
        return PartitionSummary(
            int(store.block_rows[own].sum()),
            int(store.block_entries[own].sum()),
            len(self.blocks),
            int(store.block_rows.max()),
            store.columns,
            store.layout,
            LabelCounts() if own.start else store.labels,  # which is of all its blocks
            store.weighted,
            store.libsvm_has_index_0,
            store.content_digest(),
            {} if own.start else dict(store.skipped),
            store.split_by,
        )

    def close(self) -> None:
        self.store.close()


class WorkerSource(ChainedSource):
    """One worker's partitions as a source. Rows keep their numbers in the whole of the data."""

    def __init__(self, parts: list[Partition], starts: list[int], shared: SourceSettings) -> None:
        self.name, self.layout, self.features, self.first_index, self.weighted = shared[:5]
        self._parts, self._starts, self.split_by = parts, starts, parts[0].store.split_by
        super().__init__([part.store for part in parts], [part.blocks for part in parts])
        self.resident_bytes = 0  # a worker leaves its rows to the page cache
        sizes = [part.store.block_rows[part.blocks] for part in parts]
        self.first_rows = np.concatenate(
            [first + rows.cumsum() - rows for first, rows in zip(starts, sizes, strict=True)]
        )
        self.labels = LabelCounts()
        # A table's parts name their labels alike. Each part of an array has only its own.
        self._names: list[Array | None] = [None] * len(parts)
        if shared.is_table:
            self.label_names = self.stores[0].label_names
        else:
            lists = (store.label_names for store in self.stores)
            self._names = [None if each is None else np.array(each.tolist()) for each in lists]
        self.follow(shared)

    def follow(self, shared: SourceSettings) -> None:
        """Read the rows as the client's source now does."""
        self._shared, self.share, self.offset = shared, shared.share, shared.offset
        self.first_held_out, ours, theirs = shared.first_held_out, self.expansion, shared.expansion
        if (ours and ours.digest) != (theirs and theirs.digest):
            self.expand(theirs)

    def piece(self, part: int, blocks: slice) -> "WorkerSource":
        """A source of some blocks of one of its partitions."""
        store, all_blocks = self._parts[part]
        own = all_blocks[blocks]
        first = self._starts[part] + int(store.block_rows[all_blocks.start : own.start].sum())
        return WorkerSource([Partition(store, own)], [first], self._shared)

    def read(self, block: int) -> Block:
        found, names = super().read(block), self._names[self._owners[block]]
        return found if names is None else found._replace(labels=names[found.labels])

    def locate(self, blocks: Array) -> Iterator[Runs]:
        has_names = any(each is not None for each in self._names)
        return Source.locate(self, blocks) if has_names else super().locate(blocks)

    def keep_resident(self, size: int) -> None:
        super().keep_resident(0)

    def close(self) -> None:
        for each in self.kept.values():
            each.close()
        if self.gpu:
            self.gpu.close()

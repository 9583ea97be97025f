"""Blocks of several stores, one after another, as one source."""

from typing import Any

import numpy as np

from snugfit.data.store.blocks import StoredBlocks
from snugfit.data.store.reader import Store


class ChainedSource(StoredBlocks):
    """The blocks of several stores as one source. Its maker sets their layout and labels."""

    def __init__(self, stores: list[Store], blocks: list[range]) -> None:
        self.stores = stores
        self._owners = np.repeat(np.arange(len(stores)), list(map(len, blocks)))
        self._blocks = np.concatenate(blocks)
        index, sizes = map(np.concatenate, zip(*map(Store.records, stores, blocks), strict=True))
        self._lay_out(index, np.append(0, sizes.cumsum()))

    def fetch(self, block: int, out: Any) -> None:
        self.stores[self._owners.item(block)].fetch(self._blocks.item(block), out)

    def announce(self, block: int) -> None:
        self.stores[self._owners.item(block)].announce(self._blocks.item(block))

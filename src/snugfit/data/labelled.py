"""A frame that is encoded into a store, with its labels and weights in the caller's arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from snugfit.data.arrays import ArraySource
from snugfit.data.source import Block, Runs
from snugfit.data.store.reader import Store
from snugfit.memory.arrays import Array

_NUMBERS = {"floating", "integer", "mixed-integer-float", "decimal", "boolean"}


def is_all_numeric(frame: Any) -> bool:
    if hasattr(frame, "iloc"):
        from pandas.api.types import infer_dtype, is_numeric_dtype

        return all(
            is_numeric_dtype(kind) or (kind == "O" and infer_dtype(frame.iloc[:, k]) in _NUMBERS)
            for k, kind in enumerate(frame.dtypes)
        )
    kinds = frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types
    names = ("int", "uint", "float", "halffloat", "double", "decimal", "bool")
    return all(str(kind).lower().startswith(names) for kind in kinds)


class LabelledStore(ArraySource):
    """A source whose rows come from a store, and whose labels and weights come from arrays."""

    def __init__(self, rows: int, y: Any, weights: Any) -> None:
        """The labels are checked before the frame is read. `attach` then gives its store."""
        super().__init__([np.empty(0)], np.array([0, rows]), np.zeros(1, int))
        self.attach_labels(y)
        self.attach_weights(weights)

    @property
    def y(self) -> Array | None:
        return self._y

    def attach(self, store: Store) -> None:
        self._store, self._starts = store, np.append(store.first_rows, store.rows).tolist()
        self.block_rows, self.block_entries = store.block_rows, store.block_entries
        self.layout, self.features, self.encoding = store.layout, store.features, store.encoding
        self.read_bytes, self.description_bytes = store.read_bytes, store.description_bytes
        self.disk_bytes, self.resident_bytes = store.disk_bytes, store.resident_bytes
        self.held_bytes = sum(each.nbytes for each in self._parts)

    @property
    def bytes_moved(self) -> dict[str, int]:
        return self._store.bytes_moved

    def read(self, block: int) -> Block:
        return Block(self._store.read(block).rows, *self.read_labels(block))

    def locate(self, blocks: Array) -> Iterator[Runs]:
        for arrays, starts in self._store.locate(blocks):
            own, blocks = np.split(blocks, [starts.shape[1]])
            starts[3:] = self.first_rows[own]
            yield Runs((*arrays[:3], self._y, self._weights, None), starts)

    def prefetch(self, blocks: Array) -> None:
        self._store.prefetch(blocks)

    def keep_resident(self, size: int) -> None:
        self._store.keep_resident(size)

    def close(self) -> None:
        self._store.close()

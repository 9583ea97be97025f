"""Writing a store, block after block."""

import json
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from snugfit.data.labels import Label, LabelCensus
from snugfit.data.source import Block
from snugfit.data.store.format import HEADER, MAGIC, RECORD, TRAILER, VERSION, encode


class EncodedBlock(NamedTuple):
    payload: bytes
    checksum: int
    entries: int
    rows: int
    types: list[int]

    @classmethod
    def of(cls, block: Block) -> "EncodedBlock":
        """The costly part of writing, which any thread can do."""
        payload, types = encode(block)
        entries = int(block.rows.offsets[-1])
        return cls(payload, xxhash.xxh3_64_intdigest(payload), entries, block.size, types)


class StoreWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._index = bytearray()
        self._written = file.write(HEADER.pack(MAGIC, VERSION))

    def append(self, block: EncodedBlock) -> None:
        record = (self._written, block.checksum, block.entries, block.rows, block.types)
        self._index += np.array(record, RECORD).tobytes()
        self._written += self._file.write(block.payload)

    def finish(
        self,
        *,
        dense: bool,
        columns: int,
        labels: LabelCensus,
        label_names: list[Label] | None = None,
        libsvm_has_index_0: bool | None = None,
    ) -> None:
        """Write the index and the description. `columns` is one more than the largest index."""
        description = {
            "dense": dense,
            "columns": columns,
            "libsvm_has_index_0": libsvm_has_index_0,
            "label_names": label_names,
            "labels": [
                [label, n, labels.first_places[label]] for label, n in labels.counts.items()
            ],
            "more_labels": labels.overflowed,
            "first_missing_label": labels.first_missing,
        }
        footer = bytes(self._index) + json.dumps(description).encode()
        blocks = len(self._index) // RECORD.itemsize
        self._file.write(footer)
        self._file.write(TRAILER.pack(self._written, blocks, xxhash.xxh3_64_intdigest(footer)))
        self._file.flush()

"""Writing a store, block after block."""

import itertools
import json
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from snugfit.data.encoding.schema import Encoding
from snugfit.data.formats import STORE_MAGIC
from snugfit.data.labels import Label, LabelCensus
from snugfit.data.source import Block, block_starts, slice_block
from snugfit.data.store.format import HEADER, RECORD, TRAILER, VERSION, encode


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


class Float16RangeError(ValueError):
    def __init__(self, row: int) -> None:
        super().__init__(
            "a value is beyond 65504, the largest float16. Scale it, or drop --float16."
        )
        self.row = row


def encode_blocks(rows: Block, *, float16: bool) -> list[EncodedBlock]:
    """Any number of rows, cut into blocks."""
    offsets, _, values = rows.rows
    if float16 and values is not None:
        with np.errstate(over="ignore"):
            rounded = values[: offsets[-1]].astype(np.float16)
        if (infinite := np.isinf(rounded)).any():
            raise Float16RangeError(int(np.searchsorted(offsets, infinite.argmax(), "right")) - 1)
        rows = rows._replace(rows=rows.rows._replace(values=rounded))
    cuts = itertools.pairwise(block_starts(offsets))
    return [EncodedBlock.of(slice_block(rows, start, end)) for start, end in cuts]


class StoreWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._index = bytearray()
        self._written = file.write(HEADER.pack(STORE_MAGIC, VERSION))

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
        encoding: Encoding | None = None,
        float16: bool = False,
    ) -> None:
        """Write the index and the description. `columns` is one more than the largest index."""
        description = {
            "dense": dense,
            "columns": columns,
            "libsvm_has_index_0": libsvm_has_index_0,
            "encoding": encoding and encoding.to_json(),
            "float16": bool(float16),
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

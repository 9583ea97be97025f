"""Writing a store, block after block."""

import itertools
import json
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from snugfit.data.encoding.schema import Encoding
from snugfit.data.formats import STORE_MAGIC
from snugfit.data.labels import Label, LabelCounts
from snugfit.data.source import BLOCK_ENTRIES, Block, block_starts, joined_blocks, slice_block
from snugfit.data.store.format import HEADER, RECORD, TRAILER, VERSION, decode, encode

LEAST_BLOCKS = 10_000  # of a joined block's size come before it, so windows can still mix
MOST_BLOCK_ROWS = 8192


class EncodedBlock(NamedTuple):
    """A block as the bytes that a store holds, with what its index records about it."""

    payload: bytes
    checksum: int
    entries: int
    rows: int
    types: list[int]

    @classmethod
    def of(cls, block: Block) -> "EncodedBlock":
        """Encode a block. This is the costly part of writing, and any thread can do it."""
        payload, types = encode(block)
        entries = int(block.rows.offsets[-1])
        return cls(payload, xxhash.xxh3_64_intdigest(payload), entries, block.size, types)


class Float16RangeError(ValueError):
    """A value in this `row` is too large for float16."""

    def __init__(self, row: int) -> None:
        super().__init__(
            "a value is beyond 65504, the largest float16. Scale it, or drop --float16."
        )
        self.row = row


def rounded(rows: Block) -> Block:
    """The block with its values as float16."""
    offsets, _, values = rows.rows
    if values is None:
        return rows
    with np.errstate(over="ignore"):
        values = values[: offsets[-1]].astype(np.float16)
    if (infinite := np.isinf(values)).any():
        raise Float16RangeError(int(np.searchsorted(offsets, infinite.argmax(), "right")) - 1)
    return rows._replace(rows=rows.rows._replace(values=values))


def encode_blocks(rows: Block, *, float16: bool) -> list[EncodedBlock]:
    """Any number of rows, cut into blocks."""
    rows = rounded(rows) if float16 else rows
    cuts = itertools.pairwise(block_starts(rows.rows.offsets))
    return [EncodedBlock.of(slice_block(rows, start, end)) for start, end in cuts]


def _joined(blocks: list[EncodedBlock]) -> EncodedBlock:
    """Concatenate blocks that have the same types, but for their offsets."""
    parts = [decode(np.frombuffer(b.payload, np.uint8), b.rows, b.entries, b.types) for b in blocks]
    return EncodedBlock.of(joined_blocks(parts))


class StoreWriter:
    """Writes a store: `append` each block, then `finish`.

    Far into a store it joins blocks of short rows, for a small index and for large reads.
    """

    def __init__(self, file: BinaryIO, *, joins: bool = True) -> None:
        self._file, self._most_rows = file, MOST_BLOCK_ROWS * joins
        self._index = bytearray()
        self._written = file.write(HEADER.pack(STORE_MAGIC, VERSION))
        self._rows = 0
        self._waiting: list[EncodedBlock] = []

    def append(self, block: EncodedBlock) -> None:
        together = [*self._waiting, block]
        if (
            sum(each.rows for each in together) > min(self._rows // LEAST_BLOCKS, self._most_rows)
            or sum(each.entries for each in together) > BLOCK_ENTRIES
            or together[0].types[1:] != block.types[1:]
        ):
            self._flush()
        self._waiting.append(block)

    def _flush(self) -> None:
        if self._waiting:
            block = _joined(self._waiting) if self._waiting[1:] else self._waiting[0]
            record = (self._written, block.checksum, block.entries, block.rows, block.types)
            self._index += np.array(record, RECORD).tobytes()
            self._written += self._file.write(block.payload)
            self._rows, self._waiting = self._rows + block.rows, []

    def finish(
        self,
        *,
        dense: bool,
        columns: int,
        labels: LabelCounts,
        label_names: list[Label] | None = None,
        libsvm_has_index_0: bool | None = None,
        encoding: Encoding | None = None,
        float16: bool = False,
        split_by: str | None = None,
        skipped: dict[str, int] | None = None,
        warnings: list[str] | None = None,
    ) -> None:
        """Write the index and the description. `columns` is one more than the largest index."""
        self._flush()
        self.description: dict[str, Any] = {
            "dense": dense,
            "columns": columns,
            "libsvm_has_index_0": libsvm_has_index_0,
            "encoding": encoding and encoding.to_json(),
            "float16": bool(float16),
            "split_by": split_by,
            "label_names": label_names,
            "labels": [
                [label, n, labels.first_places[label]] for label, n in labels.counts.items()
            ],
            "more_labels": labels.overflowed,
            "first_missing_label": labels.first_missing,
            "skipped": dict(sorted((skipped or {}).items())),
            "warnings": warnings or [],
        }
        footer = bytes(self._index) + json.dumps(self.description).encode()
        blocks = len(self._index) // RECORD.itemsize
        self._file.write(footer)
        self._file.write(TRAILER.pack(self._written, blocks, xxhash.xxh3_64_intdigest(footer)))
        self._file.flush()

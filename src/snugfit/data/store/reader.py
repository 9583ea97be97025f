"""Reading a store. Every block is checked before a kernel sees it."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from snugfit.data.encoding.schema import JSON_GROWTH, Encoding
from snugfit.data.labels import LabelCounts
from snugfit.data.rows import Layout, kernel_type
from snugfit.data.source import BLOCK_ENTRIES, MAX_INDEX, Block
from snugfit.data.store.blocks import StoredBlocks
from snugfit.data.store.format import (
    ALIGNMENT,
    HEADER,
    TRAILER,
    TYPES,
    VERSION,
    decode,
    record_type,
    upgraded,
)
from snugfit.errors import InputError
from snugfit.memory.arrays import Array
from snugfit.memory.budget import Budget
from snugfit.memory.system import read_at, will_read


class DamagedStoreError(InputError):
    """A store is cut short, or a part of it does not match its checksum."""


class Store(StoredBlocks):
    """A file of parsed rows in blocks, open for reading on any thread."""

    def __init__(self, path: Path, budget: Budget, file: BinaryIO | None = None) -> None:
        """An open `file` is read in place of `path`, and closed with the store."""
        self.path = path
        self.name = str(path)
        self.remedy = "Convert the data again."
        self._file = file or path.open("rb", buffering=0)
        try:
            self._describe(*self._read_footer(budget))
        except BaseException as error:
            self._file.close()
            if isinstance(error, InputError):
                raise
            if isinstance(error, KeyError | IndexError | TypeError | ValueError):
                raise self._damaged("its description makes no sense") from error
            raise

    def _read_footer(self, budget: Budget) -> tuple[Array, int, dict[str, Any]]:
        end = os.fstat(self._file.fileno()).st_size - TRAILER.size
        if end < HEADER.size:
            raise self._damaged("it is cut short")
        _, version = HEADER.unpack(self._bytes_at(0, HEADER.size))
        if version > VERSION:
            raise InputError(
                f"{self.path} is a store of format {version}, and this snugfit reads up to "
                f"{VERSION}. Upgrade snugfit."
            )
        if version < 1:
            raise self._damaged("it has no format version")
        start, blocks, checksum = TRAILER.unpack(self._bytes_at(end, TRAILER.size))
        record = record_type(version)
        if not HEADER.size <= start < start + blocks * record.itemsize < end:
            raise self._damaged("it is cut short")
        self.description_bytes = JSON_GROWTH * (end - start - blocks * record.itemsize)
        budget.require(end - start + self.description_bytes, f"the index of {self.path}")
        footer = self._bytes_at(start, end - start)
        if xxhash.xxh3_64_intdigest(footer) != checksum:
            raise self._damaged("its index fails its checksum")
        index = np.frombuffer(footer, record, blocks)
        return upgraded(index), start, json.loads(footer[index.nbytes :])

    def _bytes_at(self, start: int, size: int) -> bytearray:
        read_at(self._file.fileno(), found := bytearray(size), start)
        return found

    def _describe(self, index: Array, blocks_end: int, description: dict[str, Any]) -> None:
        self._lay_out(index, np.append(index["start"].astype(np.int64), blocks_end))
        self._inspected = np.zeros(index.size, bool)
        sizes = np.diff(self._bounds)
        self.columns = self.features = int(description["columns"])
        if (
            not 1 <= self.block_rows.min() <= self.block_rows.max() <= BLOCK_ENTRIES
            or (sizes < self.block_entries).any()
            or (self._bounds % ALIGNMENT).any()
            or min(self.block_entries.min(), self._bounds.min()) < 0
            or not 0 <= self.columns <= MAX_INDEX + 1
        ):
            raise ValueError
        value_types = [TYPES[code] for code in np.unique(index["types"][:, 2]) if code]
        value_type = kernel_type(np.result_type(*value_types)) if value_types else None
        self.layout = Layout(bool(description["dense"]), value_type)
        self.libsvm_has_index_0: bool | None = description["libsvm_has_index_0"]
        self.weighted = bool(index["types"][:, 4].any())
        self.float16 = description["float16"]
        self.split_by = description.get("split_by")
        self.encoding = description["encoding"] and Encoding.from_json(description["encoding"])
        if self.encoding and self.encoding.offset_feature is not None:  # which windows write over
            self.layout = Layout(False, value_type or np.dtype(np.uint8))
        self.skipped = {str(k): int(n) for k, n in dict(description.get("skipped", {})).items()}
        self.warnings = list(map(str, description.get("warnings", ())))
        names = description["label_names"]
        self.label_names = None if names is None else np.array(names, object)
        self.labels = LabelCounts(
            {label: count for label, count, _ in description["labels"]},
            {label: place for label, _, place in description["labels"]},
            description["more_labels"],
            description["first_missing_label"],
        )
        self._inspect_description()

    def _inspect_description(self) -> None:
        counts, has_index_0 = self.labels.counts, self.libsvm_has_index_0
        if not (
            (has_index_0 is None or (isinstance(has_index_0, bool) and not self.layout.dense))
            and all(isinstance(count, int) and 0 < count <= self.rows for count in counts.values())
            and any(all(isinstance(x, kind) for x in counts) for kind in (str, int | float))
            and (self.labels.first_missing or self._index["types"][:, 3].all())
            and self.split_by in (None, "time", "group")
            and (self._index["types"][:, 5].astype(bool) == bool(self.split_by)).all()
            and (not self.encoding or self.encoding.starts[-1] == self.columns)
        ):
            raise ValueError

    def count_from(self, first_index: int) -> None:
        """Take this LIBSVM index as column 0. An index below it wraps round to a huge column."""
        self.first_index = first_index
        self.features = max(0, self.columns - first_index)

    def records(self, blocks: range) -> tuple[Array, Array]:
        """Their part of the index, and their sizes."""
        return self._index[blocks], np.diff(self._bounds)[blocks]

    def content_digest(self) -> str:
        digest = xxhash.xxh3_128(self._index["checksum"].tobytes())
        digest.update(repr((self.first_index, self.share)).encode())
        return digest.hexdigest()

    def fetch(self, block: int, out: Any) -> None:
        start, checksum, entries, rows, types = self._index.item(block)
        count = read_at(self._file.fileno(), out, start)
        if count < len(out) or xxhash.xxh3_64_intdigest(out) != checksum:
            raise self._damaged(f"block {block} fails its checksum")
        if not self._inspected[block]:
            try:
                self._inspect(decode(out, rows, entries, types.tolist()), entries)
            except (IndexError, ValueError) as error:
                raise self._damaged(f"block {block} makes no sense") from error
            self._inspected[block] = True

    def announce(self, block: int) -> None:
        start, end = self._bounds[block : block + 2].tolist()
        will_read(self._file.fileno(), start, end - start)

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self.keep_resident(0)
        self._file.close()

    def _inspect(self, block: Block, entries: int) -> None:
        """Kernels check no bounds, and anyone can write a file whose checksums are right."""
        offsets, indices, values = block.rows
        if self.layout.dense:
            sound = indices is None and values is not None
            sound = sound and bool((np.diff(offsets) == self.columns).all())
        else:
            sound = indices is not None and indices.dtype.kind == "u"
            sound = sound and (entries == 0 or indices.max() < self.columns)  # type: ignore[union-attr]
            if sound and self.libsvm_has_index_0 is False and entries:
                sound = indices.min() > 0  # type: ignore[union-attr]
        if self.label_names is not None:
            self.label_names[block.labels]  # raises unless each is a place in the list
        sound = sound and (block.weights is None or bool((block.weights >= 0).all()))
        ordered = offsets.dtype.kind in "iu" and (offsets[1:] >= offsets[:-1]).all()
        if not (sound and ordered and offsets[0] == 0 and offsets[-1] == entries):
            raise ValueError

    def _damaged(self, fault: str) -> DamagedStoreError:
        return DamagedStoreError(f"The store {self.path} is damaged: {fault}. {self.remedy}")

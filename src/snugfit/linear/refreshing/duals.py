"""Where dual ascent ended, as a file: sums for each feature that occurs, then each row's dual."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.memory.arrays import Array
from snugfit.runtime.files import write_atomically

ROWS_AT_ONCE = 2**17
_TYPES = "<f8", "<f8", "<f8", "<u4"  # of the arrays of `DualSums`
_DUAL, _COLUMN = np.dtype("<f8"), np.dtype(_TYPES[-1])


class DualSums(NamedTuple):
    """The weights and the sums that dual ascent ended with, for the features that occur.

    The sums leave out the factor C, which may change with the rows.
    """

    coef: Array
    correlations: Array  # Σ a x
    counts: Array  # of their entries, or 0 if it is not known
    columns: Array


def write_duals(path: Path, sums: DualSums, duals: Iterable[Array]) -> dict[str, Any]:
    """Write the file, and return what `SavedDuals` needs. Its loss only costs time, so no fsync."""
    digest = xxhash.xxh3_64()
    with write_atomically(path, durable=False) as file:
        for arrays in (map(np.ascontiguousarray, sums, _TYPES), duals):
            for array in arrays:
                digest.update(array.data)
                file.write(array.data)
    return {"file": path.name, "features": sums.columns.size, "checksum": digest.hexdigest()}


class SavedDuals:
    """Reads the file that `write_duals` wrote."""

    def __init__(self, path: Path, facts: dict[str, Any]) -> None:
        self._path, self.facts, self._features = path, facts, int(facts["features"])
        self.sums_bytes = self._features * sum(np.dtype(each).itemsize for each in _TYPES)

    def is_whole(self, rows: int) -> bool:
        if not self._path.exists() or self._path.stat().st_size != self._offset_of(rows):
            return False
        with self._path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_64)
        return digest.hexdigest() == self.facts["checksum"]

    def sums(self) -> DualSums:
        with self._path.open("rb") as file:
            return DualSums(*(np.fromfile(file, kind, self._features) for kind in _TYPES))

    def columns(self) -> Array:
        """The features that the saved sums are for."""
        offset = self.sums_bytes - _COLUMN.itemsize * self._features
        return np.fromfile(self._path, _COLUMN, self._features, offset=offset)

    def duals(self, spans: Iterable[range]) -> Iterator[Array]:
        """The saved duals of these rows, some at a time."""
        for span in spans:
            for start in span[::ROWS_AT_ONCE]:
                count = min(ROWS_AT_ONCE, span.stop - start)
                yield np.fromfile(self._path, _DUAL, count, offset=self._offset_of(start))

    def _offset_of(self, row: int) -> int:
        return self.sums_bytes + _DUAL.itemsize * row

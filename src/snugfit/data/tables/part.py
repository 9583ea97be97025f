"""What a reader of one file or frame provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from snugfit.data.tables.spelling import Spelling
from snugfit.memory.budget import Budget
from snugfit.memory.limits import MB

Cells = Any  # a pyarrow.Array, of whatever type the file has

# Batches are cut by the data alone, so that what is learned from them ignores the limit.
BATCH_CELLS = 400_000
BATCH_BYTES = 4 * 2**20
BATCH_WORK_BYTES = 44 * MB  # a batch, and all that is made from it on its way to a store


class RawBatch(NamedTuple):
    columns: list[Cells]
    size: int
    place: Callable[[int], str]  # of a row, for a message
    blank_rows: int = 0  # of bare separators, which were left out


class Piece(NamedTuple):
    """A batch that any thread can finish reading."""

    read: Callable[[], RawBatch]
    share_done: float  # of the part


class Part(ABC):
    name: str
    columns: list[str]
    has_header = True
    spelling = Spelling()
    reader_bytes = 0  # held while it is read, beyond the batches

    @abstractmethod
    def pieces(self, columns: list[int], budget: Budget) -> Iterator[Piece]:
        """These columns, which ascend."""


def batch_rows(columns: int, bytes_per_row: float) -> int:
    return max(1, int(min(BATCH_CELLS / max(1, columns), BATCH_BYTES / max(1, bytes_per_row))))


def numbered(name: str, first_row: int, columns: list[Cells], size: int) -> RawBatch:
    """A batch whose rows are known by their number, from 1."""
    return RawBatch(columns, size, lambda row: f"{name}, row {first_row + row + 1}")

"""How a GPU's memory is divided: places for arriving rows, the rows it holds, and state."""

from typing import NamedTuple

from snugfit.errors import MemoryLimitError
from snugfit.execution.footprint import Footprint
from snugfit.memory.limits import MB, format_size

ALIGNMENT = 256  # what CUDA's own allocations have, so that every array's loads coalesce
MOST_ROWS = 2_000_000_000  # kernels count them in 32 bits
MOST_SCRATCH = 256 * MB
# Sums of this many of the most frequent features have up to so many copies, each for some rows.
HOT, MOST_COPIES = 2048, 32
_ROWS_PER_COPY = 1024
_MOST_STAGING, _MOST_STAGING_BUFFERS = 8 * 2**20, 64
_SHARE = 32  # a staging buffer, and the scratch, each take this part of the memory
# PyTorch reserves large blocks in these units, and one more for the few bytes of graphs' state.
SEGMENT = 2 * 2**20
ROUNDED_FAR_UP = range(2**20 + 1, 10 * 2**20)  # it reserves 20MiB for a block of such a size


class DeviceBudget(NamedTuple):
    """Of one GPU, for the rows of its shard. Sizes are in bytes."""

    name: str
    ceiling: int
    beside: int  # of the ceiling, that is taken otherwise
    rows: int
    data: int  # to hold all the rows
    widest: int  # of a row as it arrives, at most
    least_batches: int

    @property
    def size(self) -> int:
        size = max(0, self.ceiling - self.beside)
        return ROUNDED_FAR_UP.start - 1 if self.beside and size in ROUNDED_FAR_UP else size

    @property
    def staging(self) -> int:
        return aligned(max(self.widest, min(self.size // _SHARE, _MOST_STAGING, 3 * self.data)))

    @property
    def staging_buffers(self) -> int:
        """Enough that rows keep arriving while the device goes once through all its memory."""
        streams = self.data > self.size
        return max(2, min(self.size // _SHARE // self.staging, _MOST_STAGING_BUFFERS * streams))

    @property
    def scratch(self) -> int:
        return min(self.size // _SHARE, MOST_SCRATCH)

    @property
    def usable(self) -> int:
        """For the rows that it holds, and for state."""
        return self.size - self.staging_buffers * self.staging - self.scratch

    def state(self, footprint: Footprint) -> int:
        return footprint.device + footprint.device_row * self.rows

    def require(self, state: int) -> None:
        if state <= self.usable:
            return
        enough = self._replace(ceiling=self.beside + state)
        while enough.usable < state:
            enough = enough._replace(ceiling=enough.ceiling + enough.ceiling // 64 + ALIGNMENT)
        raise MemoryLimitError(
            f"The device memory limit of {format_size(self.ceiling)} is too small for this fit. "
            f"Raise it to {format_size(enough.ceiling)} or more, or fit on the CPU.",
            enough.ceiling,
        )


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def copies_for(rows: int, scores: int = 1) -> int:
    """Of the sums of frequent features. Several scores already spread a feature's atomics."""
    return max(1, min(MOST_COPIES // scores, rows // _ROWS_PER_COPY))


def sums_length(features: int, rows: int, scores: int = 1) -> int:
    """The most that a sum for each feature takes, with those copies."""
    return features + min(features, HOT) * copies_for(rows, scores)

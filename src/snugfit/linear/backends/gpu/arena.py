"""All the device memory of a fit: one allocation, handed out in order and taken back at once."""

import math

import torch

from snugfit.errors import MemoryLimitError
from snugfit.linear.backends.gpu.device import Device
from snugfit.memory.limits import LimitSetting, format_size

ALIGNMENT = 256  # what CUDA's own allocations have, so that every array's loads coalesce
# PyTorch reserves large blocks in these units, and one more for a graph's few bytes of state.
_SEGMENT = 2 * 2**20


class Arena:
    def __init__(self, device: Device, limit: LimitSetting, wanted: int) -> None:
        self._ceiling, held = device.ceiling_and_held(limit)
        self._beside = held + 2 * _SEGMENT * device.is_real
        self.size = max(0, min(self._ceiling - self._beside, wanted))
        self._block = torch.empty(self.size, dtype=torch.uint8, device=device.place)
        device.finish()  # the allocator ordered the block's earlier use on the caller's stream only
        self.used = self.peak = 0

    @property
    def free(self) -> int:
        return self.size - self.used

    def require(self, size: int, purpose: str) -> None:
        if size > self.free:
            needed = self._beside + 2 * (self.used + size)  # the bus grows with the arena
            raise MemoryLimitError(
                f"The device memory limit of {format_size(self._ceiling)} is too small for "
                f"{purpose}. Raise it to {format_size(needed)} or more, or fit on the CPU.",
                needed,
            )

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        self.require(aligned(size), "this fit")
        start, self.used = self.used, self.used + aligned(size)
        self.peak = max(self.peak, self.used)
        return self._block[start : start + size].view(dtype).view(shape)


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit

"""All the device memory of a fit: one allocation, handed out in order and taken back at once."""

import math

import torch

from snugfit.errors import MemoryLimitError
from snugfit.linear.backends.gpu.device import Device
from snugfit.memory.limits import LimitSetting, format_size

ALIGNMENT = 256  # what CUDA's own allocations have, so that every array's loads coalesce
# PyTorch reserves large blocks in these units, and one more for a graph's few bytes of state.
_SEGMENT = 2 * 2**20
_ROUNDED_FAR_UP = range(2**20, 10 * 2**20)  # it reserves 20MiB for a block of such a size


class Arena:
    def __init__(self, device: Device, limit: LimitSetting, least: int, wanted: int) -> None:
        ceiling, beside = device.ceiling_and_held(limit)
        beside += 2 * _SEGMENT * device.is_real
        self.size = min(ceiling - beside, wanted)
        if device.is_real and self.size in _ROUNDED_FAR_UP:
            self.size = _ROUNDED_FAR_UP.start
        if self.size < least:
            is_rounded = device.is_real and least in _ROUNDED_FAR_UP
            needed = beside + (_ROUNDED_FAR_UP.stop if is_rounded else least)
            raise MemoryLimitError(
                f"The device memory limit of {format_size(ceiling)} is too small for this fit. "
                f"Raise it to {format_size(needed)} or more, or fit on the CPU.",
                needed,
            )
        self._block = torch.empty(self.size, dtype=torch.uint8, device=device.place)
        device.finish()  # the allocator ordered the block's earlier use on the caller's stream only
        self.used = self.peak = 0

    @property
    def free(self) -> int:
        return self.size - self.used

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        assert size <= self.free
        start, self.used = self.used, self.used + aligned(size)
        self.peak = max(self.peak, self.used)
        return self._block[start : start + size].view(dtype).view(shape)


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit

"""All the device memory of a fit: one allocation, handed out and taken back like a stack."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from snugfit.execution.gpu.budget import aligned
from snugfit.execution.gpu.device import CudaDevice


class Arena:
    def __init__(self, device: CudaDevice, size: int) -> None:
        self._block = torch.empty(size, dtype=torch.uint8, device=device.place)
        device.finish()  # the allocator ordered its earlier use on the stream of kernels only
        self.size, self.used, self.peak = size, 0, 0

    @property
    def free(self) -> int:
        return self.size - self.used

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        assert size <= self.free, "a footprint understates what its passes take of the device"
        start, self.used = self.used, min(self.size, self.used + aligned(size))
        self.peak = max(self.peak, self.used)
        return self._block[start : start + size].view(dtype).view(shape)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return self.take(*shape, dtype=dtype).zero_()

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """What the block takes is free again after it."""
        used = self.used
        try:
            yield
        finally:
            self.used = used

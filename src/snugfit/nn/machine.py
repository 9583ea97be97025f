"""What a plan assumes of a device. The rates are fixed, so that no plan depends on a clock."""

import mmap
from typing import NamedTuple

import numpy as np
import torch

from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB

_CUDA_GRAIN, _CUDA_LARGE, _CUDA_LARGE_GRAIN = 512, 10 * 2**20, 2 * 2**20


class Machine(NamedTuple):
    is_cuda: bool
    flops: float  # a second, as are the next three
    bandwidth: float
    fresh_bytes: float  # that the system hands out
    transfer: float  # to or from the slower tier
    operator_seconds: float
    runtime_bytes: int  # that libraries take on the first step, and keep

    @classmethod
    def of(cls, device_type: str) -> "Machine":
        if device_type == "cuda":
            return cls(True, 2e13, 8e11, np.inf, 1.2e10, 1e-5, 80 * MB)
        threads = torch.get_num_threads()
        share = threads**0.5
        runtime = (40 + 4 * threads) * MB
        return cls(False, 3e10 * threads, 8e9 * share, 2.5e9 * share, 1e9, 1e-5, runtime)

    def rounded(self, sizes: Array) -> Array:
        """As the allocator hands them out.

        CUDA's caching allocator leaves a large block the end of its segment, if that is under 1MiB.
        """
        if not self.is_cuda:
            return sizes + mmap.PAGESIZE * (sizes >= 16 * mmap.PAGESIZE)
        sizes = np.ceil(sizes / _CUDA_GRAIN) * _CUDA_GRAIN
        rest = -sizes % _CUDA_LARGE_GRAIN
        return sizes + rest * ((sizes >= _CUDA_LARGE) & (2 * rest <= _CUDA_LARGE_GRAIN))

"""What the cost model assumes of a device. The rates are fixed, so no plan depends on a clock."""

import mmap
import platform
from typing import NamedTuple

import numpy as np
import torch

from snugfit.memory import system
from snugfit.memory.arrays import Array
from snugfit.memory.limits import MB

_BLOCK, _LARGE_BLOCK, _SEGMENT = 512, 10 * 2**20, 2 * 2**20  # of PyTorch's caching allocator
# On ARM, as on Windows, PyTorch brings an allocator of its own: mimalloc.
TENSORS_USE_GLIBC = system.HAS_GLIBC and platform.machine() != "aarch64"


class Hardware(NamedTuple):
    is_accelerator: bool
    flops: float  # a second, as are the next three
    bandwidth: float
    fresh_bytes: float  # that the system hands out
    transfer: float  # to or from the slower tier
    operator_seconds: float
    runtime_bytes: int  # that libraries take on the first step, and keep
    margin: int  # for what no trace shows

    @classmethod
    def of(cls, device_type: str) -> "Hardware":
        if device_type != "cpu":
            # CUDA's allocator reserves 20MiB at a time for blocks of a few MB.
            margin = 42 * MB if device_type == "cuda" else MB
            return cls(True, 2e13, 8e11, np.inf, 1.2e10, 1e-5, 0, margin)
        threads = torch.get_num_threads()
        share, runtime = threads**0.5, (40 + 4 * threads) * MB
        # Where freed memory cannot be given back, what a process holds differs more between runs.
        margin = (20 if TENSORS_USE_GLIBC else 60) * MB
        return cls(False, 5e10 * threads, 8e9 * share, 1.6e9 * share, 1e9, 1e-5, runtime, margin)

    @property
    def tier(self) -> str:
        return "in host memory" if self.is_accelerator else "on disk"

    @property
    def can_store(self) -> bool:
        """Whether weights, gradients and optimizer state can lie in the slower tier."""
        return self.is_accelerator or system.CAN_DROP_PAGES

    def rounded(self, sizes: Array) -> Array:
        """As the allocator hands them out.

        The caching allocator leaves a large block the end of its segment, if that is under 1MiB.
        """
        if not self.is_accelerator:
            return sizes + mmap.PAGESIZE * (sizes >= 16 * mmap.PAGESIZE)
        sizes = np.ceil(sizes / _BLOCK) * _BLOCK
        rest = -sizes % _SEGMENT
        return sizes + rest * ((sizes >= _LARGE_BLOCK) & (2 * rest <= _SEGMENT))

    def in_the_tier(self, sizes: Array) -> float:
        """What they take there. A pinned block's size is a power of two."""
        return (2 ** np.ceil(np.log2(sizes.clip(1))) if self.is_accelerator else sizes).sum()

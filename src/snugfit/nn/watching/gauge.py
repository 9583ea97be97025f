"""How much memory is held, and how much of that is alive: in the process, or on a GPU."""

import gc
import sys
from typing import NamedTuple

import torch

from snugfit.memory import heap, meter
from snugfit.memory.limits import Limit, LimitSetting, ceiling_of, check_device_limit
from snugfit.nn.devices.hardware import TENSORS_USE_GLIBC


def _used_and_free() -> tuple[int, int]:
    return heap.used_and_free() if TENSORS_USE_GLIBC else (meter.resident(), 0)


class MemoryReading(NamedTuple):
    live: int
    held: int


class Gauge:
    def __init__(self, memory_limit: LimitSetting, device_memory_limit: LimitSetting) -> None:
        check_device_limit(device_memory_limit)
        self._device_limit = device_memory_limit
        self.gpu: torch.device | None = None
        self.calibrate()  # first, or a limit such as "+1GB" would gain all that this frees
        self.ceiling, self.is_stated = Limit.parse(memory_limit).ceiling, memory_limit != "auto"

    def calibrate(self) -> None:
        """Free what is no longer used, and find what the process holds outside malloc."""
        gc.collect()  # earlier garbage, freed in the middle of the loop, would cancel a leak
        if arrow := sys.modules.get("pyarrow"):  # its pool keeps a dropped frame for a while
            arrow.default_memory_pool().release_unused()
        meter.return_freed_memory()
        self._outside = meter.resident() - _used_and_free()[0]

    def turn_to(self, gpu: torch.device) -> None:
        held, free = torch.cuda.memory_reserved(gpu), torch.cuda.mem_get_info(gpu)[0]
        self.gpu, self.ceiling = gpu, ceiling_of(self._device_limit, held, free)
        self.is_stated = self._device_limit != "auto"

    def read(self) -> MemoryReading:
        if self.gpu:
            return MemoryReading(
                torch.cuda.memory_allocated(self.gpu), torch.cuda.memory_reserved(self.gpu)
            )
        held, (used, free) = meter.resident(), _used_and_free()
        # Not all that malloc keeps is resident.
        return MemoryReading(held - min(max(held - used - self._outside, 0), free), held)

    def allocated(self) -> int:
        """Exact to the byte, and of both kinds: a GPU's tensors have their graphs on the host."""
        return _used_and_free()[0] + (torch.cuda.memory_allocated(self.gpu) if self.gpu else 0)

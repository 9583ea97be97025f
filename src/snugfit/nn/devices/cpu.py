"""The CPU, whose limit is on the resident memory of the process and of its workers."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from snugfit.memory import meter
from snugfit.nn.devices.device import Device, worker_bytes
from snugfit.nn.devices.disk import Disk
from snugfit.nn.devices.tier import resident_bytes


class Cpu(Device):
    limit_name = "memory limit"

    def __init__(self, limit: int, spill_dir: Path) -> None:
        super().__init__(torch.device("cpu"), limit, Disk(spill_dir))

    def held(self) -> int:
        meter.return_freed_memory()
        return meter.resident()

    def peak(self) -> int:
        return meter.peak()

    def free(self) -> int:
        return meter.available()

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        return resident_bytes(tensors, self.limit)

    def seems_over(self, size: int) -> bool:
        return meter.resident() > size

    def can_spill(self) -> bool:
        return self.hardware.can_store

    def held_by_others(self) -> int:
        return worker_bytes()

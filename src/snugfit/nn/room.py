"""The limit on the device that computes, and what is held there beside a step's own tensors."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from snugfit.memory import meter, pages
from snugfit.memory.limits import Limit, LimitSetting, ceiling_of
from snugfit.nn.tiers.tier import span_of

_SHARE_OF_FREE = 0.9  # of a GPU or a disk


class Room(Protocol):
    @property
    def device_type(self) -> str: ...

    @property
    def ceiling(self) -> int: ...

    def held(self) -> int: ...

    def peak(self) -> int: ...

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        """What these tensors have of `held`."""

    def slow_bytes(self) -> float:
        """That the slower tier has free."""


@dataclass(frozen=True)
class Process:
    ceiling: int
    spill_dir: Path
    device_type = "cpu"

    def held(self) -> int:
        meter.return_freed_memory()
        return meter.resident()

    def peak(self) -> int:
        return meter.peak()

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        """Weights from a mapped file are not resident until they are touched."""
        spans = {span_of(each) for each in tensors if each.layout == torch.strided and each.numel()}
        return sum(map(pages.resident_bytes, spans))

    def slow_bytes(self) -> float:
        folder = self.spill_dir.absolute()
        existing = next(filter(Path.exists, (folder, *folder.parents)))
        return _SHARE_OF_FREE * shutil.disk_usage(existing).free


@dataclass(frozen=True)
class Gpu:
    """Its limit is on what PyTorch reserves. The driver's context comes on top."""

    ceiling: int
    device: torch.device
    host: Limit
    device_type = "cuda"

    @classmethod
    def within(cls, setting: LimitSetting, device: torch.device, host: Limit) -> "Gpu":
        spare = int(_SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0])
        return cls(ceiling_of(setting, torch.cuda.memory_reserved(device), spare), device, host)

    def held(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        return sum(
            each.nbytes for each in tensors if each.device == self.device and not each.is_sparse
        )

    def slow_bytes(self) -> float:
        return (self.host.ceiling - meter.resident()) / 2  # pinned blocks are rounded up to 2ⁿ

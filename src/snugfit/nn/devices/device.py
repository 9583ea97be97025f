"""The device that computes, with its limit, its meter and its slower tier."""

import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from snugfit.memory import meter
from snugfit.nn.devices.hardware import Hardware
from snugfit.nn.devices.tier import Tier


class Device(ABC):
    limit_name: str

    def __init__(self, place: torch.device, limit: int, tier: Tier) -> None:
        self.place, self.limit, self.tier = place, limit, tier

    @property
    def hardware(self) -> Hardware:
        return Hardware.of(self.place.type)

    @abstractmethod
    def held(self) -> int: ...

    @abstractmethod
    def peak(self) -> int: ...

    @abstractmethod
    def free(self) -> int:
        """What it could still hand out, whatever the limit."""

    @abstractmethod
    def share_of(self, tensors: Iterable[Tensor]) -> int:
        """What these tensors have of `held`."""

    def ceiling(self) -> int:
        """The limit, or what the device has if that is less and it would refuse more."""
        return self.limit

    def seems_over(self, size: int) -> bool:
        """A quick look at whether `held` may be above it, where no limit can be enforced."""
        return False

    def can_spill(self) -> bool:
        """Whether it can compute on a tensor that lies in the slower tier."""
        return False

    def held_by_others(self) -> int:
        """What counts against the limit, beside what is `held`."""
        return 0

    @contextmanager
    def enforced(self, limit: int | None = None) -> Iterator[None]:
        """In this block, if the device can, it fails before it passes its limit, or this one."""
        with self.tier.in_step():
            yield

    def reserve(self, sizes: Iterable[float]) -> None:  # noqa: B027
        """Run out of memory now, if blocks of these sizes would."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for what is queued."""


def worker_bytes() -> int:
    """What the child processes, such as a `DataLoader`'s workers, hold and do not share."""
    return sum(meter.unshared(each.pid) for each in multiprocessing.active_children())

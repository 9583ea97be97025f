"""What the slower tier of a device provides, and moving a tensor there and back in slices."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import Protocol

import torch
from torch import Tensor

from snugfit.memory import pages
from snugfit.memory.pages import AddressRange

LEAST_BYTES = 2**16  # a smaller tensor is not worth moving
SLICE_BYTES = 4 * 2**20


class TierFullError(Exception):
    """Its message says where, and the way out."""


class Tier(Protocol):
    """Weights, gradients and optimizer state are stored. Activations are stashed."""

    def free_bytes(self) -> float: ...

    def reserve(self, size: int) -> None:
        """Raise `TierFullError` now, unless so much more can be stored."""

    def empty_like(self, like: Tensor) -> Tensor: ...

    def holds(self, tensor: Tensor) -> bool:
        """Whether it could be fetched from where it lies."""

    def owns(self, tensor: Tensor) -> bool:
        """Whether it lies in memory that only the tier should keep."""

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        """What these take of the tier's room."""

    def adopt(self, tensor: Tensor) -> bool:
        """Take in a tensor that will only be read, where it lies, if that can be."""

    def fetch(self, stored: Tensor) -> Tensor:
        """A stored tensor, or a part of one, for the device to compute with."""

    def release(self, stored: Tensor) -> None:
        """It is no longer in use."""

    def stash(self, data: Tensor) -> Callable[[], Tensor]:
        """`data` is bytes, and the result keeps and loads them. The last is needed first."""

    def in_step(self) -> AbstractContextManager[None]:
        """Between steps, the user's code may read whatever is stored."""

    def close(self) -> None: ...


def slices_of(tensor: Tensor) -> list[slice | EllipsisType]:
    if tensor.nbytes <= SLICE_BYTES:
        return [...]
    rows = max(1, SLICE_BYTES * len(tensor) // tensor.nbytes)
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def span_of(tensor: Tensor) -> AddressRange:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return AddressRange(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def resident_bytes(tensors: Iterable[Tensor], limit: int) -> int:
    """Of those on the host. Weights from a mapped file are not resident until they are touched."""
    dense = (each for each in tensors if each.is_cpu and each.layout == torch.strided)
    return pages.resident_bytes({span_of(each) for each in dense if each.numel()}, limit)


def store(tensor: Tensor, tier: Tier, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in the tier."""
    stored = tier.empty_like(torch.empty_like(tensor, device="meta", dtype=dtype))
    tier.adopt(tensor)  # so that reading it does not make it resident
    return _copied(tensor.detach(), stored, tier)


def retrieve(stored: Tensor, tier: Tier, device: torch.device) -> Tensor:
    return _copied(stored.detach(), torch.empty_like(stored, device=device), tier)


def _copied(source: Tensor, target: Tensor, tier: Tier) -> Tensor:
    for part in slices_of(source):
        target[part].copy_(source[part])
        tier.release(target[part])
        tier.release(source[part])
    return target

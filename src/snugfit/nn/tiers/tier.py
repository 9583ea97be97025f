"""What a slower tier provides, and moving a tensor there and back in slices."""

from contextlib import AbstractContextManager
from types import EllipsisType
from typing import Protocol

import torch
from torch import Tensor

from snugfit.memory.pages import Span

LEAST_BYTES = 2**16  # a smaller tensor is not worth moving
SLICE_BYTES = 4 * 2**20


class Stashed(Protocol):
    def load(self) -> Tensor: ...


class Tier(Protocol):
    """Weights and optimizer state have homes here. Activations are stashed, for one pass."""

    def new_home(self, like: Tensor) -> Tensor: ...

    def is_home(self, tensor: Tensor) -> bool: ...

    def adopt(self, tensor: Tensor) -> bool:
        """Make a tensor that will only be read its own home, if that can be."""

    def bring(self, home: Tensor) -> Tensor:
        """A home, or a part of one, for the device to compute with."""

    def release(self, home: Tensor) -> None: ...

    def stash(self, data: Tensor) -> Stashed:
        """`data` is bytes. They are loaded in about the reverse order."""

    def forget_stashes(self) -> None: ...

    def in_step(self) -> AbstractContextManager[None]:
        """Between steps, the user's code may read any home."""

    def close(self) -> None: ...


def slices_of(tensor: Tensor) -> list[slice | EllipsisType]:
    if tensor.nbytes <= SLICE_BYTES:
        return [...]
    rows = max(1, SLICE_BYTES * len(tensor) // tensor.nbytes)
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def span_of(tensor: Tensor) -> Span:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def move_home(tensor: Tensor, tier: Tier) -> Tensor:
    home = tier.new_home(tensor)
    tier.adopt(tensor)  # so that reading it does not make it resident
    for part in slices_of(tensor):
        home[part].copy_(tensor.detach()[part])
        tier.release(home[part])
        tier.release(tensor.detach()[part])
    return home


def move_back(home: Tensor, tier: Tier, device: torch.device) -> Tensor:
    tensor = torch.empty_like(home, device=device)
    for part in slices_of(home):
        tensor[part].copy_(home[part])
        tier.release(home[part])
    return tensor

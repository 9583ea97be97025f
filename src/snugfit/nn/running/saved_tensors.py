"""How autograd saves a tensor. Techniques take turns to claim it, and what is left is kept."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from snugfit.nn import internals

Unpack = Callable[[], Tensor]
Pack = Callable[[Tensor], Unpack]
Claim = Callable[[Tensor], Unpack | None]


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def first_of(claims: Sequence[Claim]) -> Pack:
    def pack(tensor: Tensor) -> Unpack:
        if is_ordinary(tensor):
            for claim in claims:
                if unpack := claim(tensor):
                    return unpack
        return keep(tensor)

    return pack


def saving_by(pack: Pack) -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def are_hooks_set() -> bool:
    """As inside `torch.utils.checkpoint`, which would fail if other hooks took its tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def keep(tensor: Tensor) -> Unpack:
    """Under hooks, autograd no longer checks for changes in place."""
    kept, version = tensor.detach(), internals.version(tensor)

    def unpack() -> Tensor:
        if internals.version(kept) != version:
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} was modified by an inplace operation, and "
                "the backward pass needs it as it was. Use the operation's other form."
            )
        return kept

    return unpack

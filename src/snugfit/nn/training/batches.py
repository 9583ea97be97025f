"""A batch's rows. They run along the first axis of its tensors."""

import statistics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from snugfit.errors import InputError
from snugfit.nn.training.trees import map_tensors, tensors_in

Shapes = tuple[tuple[int, ...], ...]


def refuse_a_loader(batch: Any) -> None:
    if isinstance(batch, DataLoader):
        raise InputError("This takes one batch, not the loader. Pass next(iter(loader)).")


def count_rows(batch: Any) -> int:
    return statistics.mode([len(tensor) for tensor in tensors_in(batch) if tensor.ndim] or [1])


def take_rows(batch: Any, rows: slice | list[int]) -> Any:
    """A tensor of another length is kept whole."""
    count = count_rows(batch)

    def taken(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.ndim and len(tensor) == count else tensor

    return map_tensors(taken, batch)


def split(batch: Any, most_rows: int) -> list[Any]:
    """As few parts as will do, as even as they can be."""
    rows = count_rows(batch)
    if rows <= most_rows:
        return [map_tensors(lambda each: each, batch)]  # a loss function may pop its labels
    parts = -(-rows // most_rows)
    return [
        take_rows(batch, slice(rows * k // parts, rows * (k + 1) // parts)) for k in range(parts)
    ]


def unlike_rows(batch: Any, count: int) -> Any:
    """So many, from the least padded to the most. Equal rows would hide a wrong weighting."""
    rows = count_rows(batch)
    padding = np.zeros(rows)
    for tensor in tensors_in(batch):
        if tensor.ndim and len(tensor) == rows and not tensor.is_floating_point():
            padding += (tensor.long() <= 0).reshape(rows, -1).sum(1).cpu().numpy()
    places = np.linspace(0, rows - 1, count).round().astype(int)
    return take_rows(batch, np.argsort(padding, kind="stable")[places].tolist())


def shortened(batch: Any, length: int) -> Any | None:
    """With evenly spaced entries of its longest axis but the rows. None if that is short."""
    longest = max((size for each in tensors_in(batch) for size in each.shape[1:]), default=0)
    if (step := longest // length) < 2:
        return None

    def thinned(tensor: Tensor) -> Tensor:
        steps = (step if axis and size == longest else 1 for axis, size in enumerate(tensor.shape))
        return tensor[tuple(slice(None, None, each) for each in steps)].contiguous()

    return map_tensors(thinned, batch)


def moved(tree: Any, device: torch.device) -> Any:
    return map_tensors(lambda each: each.to(device), tree)


def shapes_of(batch: Any) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(batch))


def full_masks(batch: Any) -> list[bool]:
    """Which of its tensors are masks that hide nothing. A model may then do without them."""
    return [
        each.ndim == 2 and not (each.is_floating_point() or each.is_meta) and bool(each.eq(1).all())
        for each in tensors_in(batch)
    ]


def batch_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))

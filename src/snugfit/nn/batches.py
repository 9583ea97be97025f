"""A batch's rows. They run along the first axis of its tensors."""

import statistics
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from snugfit.errors import InputError
from snugfit.nn.trees import map_tensors, tensors_in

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


def shapes_of(batch: Any) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(batch))


def batch_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))

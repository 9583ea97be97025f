"""A step's gradients: in the weights' `.grad`, or offloaded to the slower tier."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.nn.devices.tier import Tier, slices_of
from snugfit.nn.training.training import Training

_CLIPPING_EPSILON = 1e-6  # PyTorch's


class Gradient(NamedTuple):
    values: Tensor
    factor: float = 1.0  # by which they are still to be multiplied
    norm: Tensor | None = None  # of the values, if they are offloaded


class Gradients:
    def __init__(self, training: Training, tier: Tier) -> None:
        self._training, self._weights, self._tier = training, training.weights(), tier
        self._offloaded: dict[Tensor, Gradient] = {}
        self._buffers: dict[Tensor, Tensor] = {}  # in the tier, for every step

    def __iter__(self) -> Iterator[tuple[Tensor, Gradient]]:
        yield from self._offloaded.items()
        yield from ((each, Gradient(each.grad)) for each in self._weights if each.grad is not None)

    @property
    def buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    def offload(self, weight: Tensor) -> None:
        """Add its `.grad` to what is in the tier, and drop that."""
        if (gradient := weight.grad) is None:
            return
        if weight not in self._buffers:
            self._buffers[weight] = self._tier.empty_like(weight)
        stored, earlier = self._buffers[weight], self._offloaded.get(weight)
        for part in slices_of(stored):
            if earlier:
                gradient[part].add_(self._tier.fetch(stored[part]), alpha=earlier.factor)
            stored[part].copy_(gradient[part], non_blocking=True)
            self._tier.release(stored[part])
        self._offloaded[weight] = Gradient(stored, norm=torch.linalg.vector_norm(gradient))
        weight.grad = None

    def take(self, weight: Tensor) -> Gradient | None:
        found, weight.grad = weight.grad, None
        return self._offloaded.pop(weight, None) if found is None else Gradient(found)

    def scale(self, factor: float) -> None:
        for weight, gradient in list(self) if factor != 1 else ():
            if gradient.norm is None:
                gradient.values.mul_(factor)
            else:
                self._offloaded[weight] = gradient._replace(factor=gradient.factor * factor)

    def norm(self) -> Tensor:
        """Of those that the optimizer has, over all the processes."""
        updated, found = self._training.param_groups(), {}
        for weight, (values, factor, norm) in self:
            if weight in updated:
                dense = values.coalesce().values() if values.is_sparse else values
                found[weight] = dense if norm is None else norm * factor
        return self._training.group.total_norm(found)

    def clip(self, most: float, norm: Tensor) -> None:
        torch.nn.utils.clip_grads_with_norm_(list(self._training.param_groups()), most, norm)
        if self._offloaded:  # reading the norm waits for the device
            factor = min(most / (float(norm) + _CLIPPING_EPSILON), 1.0)
            for weight, gradient in self._offloaded.items():
                self._offloaded[weight] = gradient._replace(factor=gradient.factor * factor)

    def clear(self) -> None:
        self._offloaded.clear()
        for weight in self._weights:
            weight.grad = None

    def close(self) -> None:
        self._offloaded.clear()
        self._buffers.clear()

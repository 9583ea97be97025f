"""Everything that crosses between the host and the device, counted.

Two lanes take turns. Each has a pinned buffer, and a landing place on the device, and the copy
between them runs on the stream of copies.

- The host refills a pinned buffer once its last copy has `arrived`.
- A copy overwrites a landing place once what was there has been `used`.
- A landing place is used once its copy has `arrived`, and later kernels wait for that use.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.linear.backends.gpu.arena import ALIGNMENT, Arena, aligned
from snugfit.linear.backends.gpu.device import Device
from snugfit.memory.arrays import Array

LANE_BYTES = 4 * 2**20
_LANE_SHARE = 32
_MOST_ARRAYS = 3  # in one copy


class _Lane(NamedTuple):
    pinned: torch.Tensor
    landing: torch.Tensor
    arrived: Any
    used: Any


class Bus:
    def __init__(self, device: Device, arena: Arena, widest: int) -> None:
        """`widest` is the bytes of the largest thing that cannot be cut into pieces."""
        self._size = lane_bytes(arena.size, widest)
        self._device = device
        self._lanes = deque(
            _Lane(
                self._pinned(),
                arena.take(self._size, dtype=torch.uint8),
                device.event(),
                device.event(),
            )
            for _ in range(2)
        )
        self._returns = self._pinned()
        self.bytes_sent = self.bytes_returned = 0

    def pieces(self, count: int, bytes_each: int) -> Iterator[slice]:
        """Stretches of `count` things that each fit a lane."""
        step = (self._size - _MOST_ARRAYS * ALIGNMENT) // bytes_each
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    @contextmanager
    def landed(self, *arrays: Array, aside: bool = False) -> Iterator[list[torch.Tensor]]:
        """The arrays on the device, for the kernels that this block launches.

        `aside`, those do not wait for the queued steps, and must write nothing that the steps read.
        """
        device, lane, end, tensors = self._device, self._lanes[0], 0, []
        self._lanes.rotate()
        lane.arrived.synchronize()
        for array in arrays:
            part = slice(aligned(end), end := aligned(end) + array.nbytes)
            pinned = lane.pinned[part].numpy().view(array.dtype).reshape(array.shape)
            pinned[...] = array
            dtype = torch.from_numpy(pinned).dtype
            tensors.append(lane.landing[part].view(dtype).view(array.shape))
        lane.used.wait(device.copies)
        with device.on(device.copies):
            lane.landing[:end].copy_(lane.pinned[:end], non_blocking=True)
        lane.arrived.record(device.copies)
        lane.arrived.wait(stream := device.copies if aside else device.kernels)
        self.bytes_sent += end
        with device.on(stream):
            yield tensors
        lane.used.record(stream)
        lane.used.wait(device.kernels)

    def write(self, target: torch.Tensor, array: Array) -> None:
        """Set the start of a vector on the device, in its own type."""
        for part in self.pieces(array.size, target.itemsize):
            with self.landed(array[part].astype(host_type(target))) as (tensor,):
                target[part].copy_(tensor)

    def read(self, source: torch.Tensor, out: Array | None = None) -> Array:
        """A vector, as it is once the kernels that were launched so far have run."""
        device, done = self._device, self._device.event()
        out = np.empty(len(source), host_type(source)) if out is None else out
        for part in self.pieces(out.size, source.itemsize):
            pinned = self._returns[: source[part].nbytes].view(source.dtype)
            with device.on(device.kernels):
                pinned.copy_(source[part], non_blocking=True)
            done.record(device.kernels)
            done.synchronize()
            out[part] = pinned.numpy()
        self.bytes_returned += source.nbytes
        return out

    def _pinned(self) -> torch.Tensor:
        return torch.empty(
            self._size, dtype=torch.uint8, device="cpu", pin_memory=self._device.is_real
        )


def lane_bytes(arena_size: int, widest: int) -> int:
    return aligned(
        max(widest + _MOST_ARRAYS * ALIGNMENT, min(LANE_BYTES, arena_size // _LANE_SHARE))
    )


def host_type(tensor: torch.Tensor) -> np.dtype[Any]:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))

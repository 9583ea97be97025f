"""Everything that crosses between the host and the device, counted.

`send` and `fetch` are for vectors, and return once the stream of kernels has got that far. Rows
cross without a wait. Each thread has a pinned buffer, the device has a ring of staging buffers, and
the copy between them runs on the stream of copies.

- A thread refills its buffer once its last copy has `arrived`.
- A copy overwrites a staging buffer once what was there has been `used`.
- A staging buffer is used once its copy has `arrived`.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from snugfit.execution.gpu.arena import Arena
from snugfit.execution.gpu.budget import DeviceBudget, aligned
from snugfit.execution.gpu.device import CudaDevice
from snugfit.memory.arrays import Array

Typed = tuple[Array | None, torch.dtype]  # an array, and the type that it is to have there


class Bus:
    def __init__(self, device: CudaDevice, arena: Arena, budget: DeviceBudget) -> None:
        self._device, self._arena, self.staging_bytes = device, arena, budget.staging
        self._staging_buffers = deque(
            (arena.take(budget.staging, dtype=torch.uint8), device.event())
            for _ in range(budget.staging_buffers)
        )
        self._own, self._turn = threading.local(), threading.RLock()
        self.bytes_sent = self.bytes_returned = 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """This thread alone launches kernels in the block."""
        with self._turn, self._device.on(self._device.kernels):
            yield

    def send(self, target: torch.Tensor, array: Any) -> torch.Tensor:
        """Set the start of `target`, in its own type."""
        with np.errstate(over="ignore"):
            values = np.require(array, host_type(target.dtype), ["C", "W"]).reshape(-1)
        with self.turn():
            target.view(-1)[: values.size].copy_(torch.from_numpy(values))
            self.bytes_sent += values.nbytes
        return target

    def upload(self, array: Any, dtype: torch.dtype) -> torch.Tensor:
        return self.send(self._arena.take(*np.shape(array), dtype=dtype), array)

    def fetch(self, source: torch.Tensor) -> Array:
        """A contiguous tensor, as it is once the kernels that were launched so far have run."""
        out = np.empty(source.shape, host_type(source.dtype))
        with self.turn():
            torch.from_numpy(out).copy_(source)
            self.bytes_returned += out.nbytes
        return out

    def is_busy(self) -> bool:
        """Whether this thread would have to wait before it could send more rows."""
        return hasattr(self._own, "arrived") and not self._own.arrived.query()

    @contextmanager
    def staged(self, arrays: Sequence[Typed]) -> Iterator[list[Any]]:
        """The arrays on the device, for the kernels that this block launches in its turn."""
        device, own, end, parts = self._device, self._own, 0, list[Any]()
        if not hasattr(own, "arrived"):
            own.pinned, own.arrived = device.pinned(self.staging_bytes), device.event()
        own.arrived.synchronize()
        for array, dtype in arrays:
            if array is None:
                parts.append(None)
                continue
            parts.append(slice(aligned(end), end := aligned(end) + array.size * dtype.itemsize))
            with np.errstate(over="ignore"):
                own.pinned.numpy()[parts[-1]].view(host_type(dtype)).reshape(array.shape)[:] = array
        with self.turn():
            staging, used = self._staging_buffers[0]
            self._staging_buffers.rotate()
            used.wait(device.copies)
            with device.on(device.copies):
                staging[:end].copy_(own.pinned[:end], non_blocking=True)
            own.arrived.record(device.copies)
            own.arrived.wait(device.kernels)
            self.bytes_sent += end
            try:
                yield [
                    part and staging[part].view(dtype)
                    for part, (_, dtype) in zip(parts, arrays, strict=True)
                ]
            finally:
                used.record(device.kernels)


def host_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))

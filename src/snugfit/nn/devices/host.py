"""Host memory as the slower tier of an accelerator. It is pinned for CUDA."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from snugfit.memory import meter
from snugfit.nn import internals
from snugfit.nn.devices.device import worker_bytes
from snugfit.nn.devices.tier import TierFullError, resident_bytes


class Host:
    """Copies from the device are queued, so the host may read them only after `synchronize`."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self._device, self._pins, self._limit = device, device.type == "cuda", limit
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._last: Callable[[], _Stash | None] = lambda: None

    def free_bytes(self) -> float:
        internals.empty_pinned_cache()
        return self._limit - meter.resident() - worker_bytes()

    def reserve(self, size: int) -> None:
        pass  # the system would not refuse it

    def empty_like(self, like: Tensor) -> Tensor:
        try:
            return torch.empty_like(like, device="cpu", pin_memory=self._pins)
        except RuntimeError as error:
            raise TierFullError(f"the host has no more memory to pin ({error})") from error

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and (not self._pins or tensor.is_pinned())

    def owns(self, tensor: Tensor) -> bool:
        return self._pins and tensor.is_pinned()

    def share_of(self, tensors: Iterable[Tensor]) -> int:
        return resident_bytes(tensors, self._limit)

    def adopt(self, tensor: Tensor) -> bool:
        return False

    def fetch(self, stored: Tensor) -> Tensor:
        return stored.to(self._device, non_blocking=True)

    def release(self, stored: Tensor) -> None:
        pass

    def stash(self, data: Tensor) -> Callable[[], Tensor]:
        stash = _Stash(self, self.empty_like(data).copy_(data, non_blocking=True), self._last)
        self._last = weakref.ref(stash)
        return stash.load

    def prefetch(self, stored: Tensor) -> Tensor:
        """On a stream of its own, beside the computation. Call `await_prefetch` before any use."""
        data = torch.empty_like(stored, device=self._device)
        self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            return data.copy_(stored, non_blocking=True)

    def await_prefetch(self) -> None:
        self._module.current_stream(self._device).wait_stream(self._stream)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        self._module.synchronize(self._device)
        internals.empty_pinned_cache()


class _Stash:
    def __init__(self, host: Host, copy: Tensor, before: Callable[[], "_Stash | None"]) -> None:
        self._host, self.copy, self.before = host, copy, before
        self.arriving: Tensor | None = None
        self.was_loaded = False

    def load(self) -> Tensor:
        data = self._host.prefetch(self.copy) if self.arriving is None else self.arriving
        self.arriving, self.was_loaded = None, True
        self._host.await_prefetch()
        if (ahead := self.before()) and not ahead.was_loaded and ahead.arriving is None:
            ahead.arriving = self._host.prefetch(ahead.copy)
        return data

    def __del__(self) -> None:
        if self.arriving is not None:  # its memory must not be handed out while it is written
            self._host.await_prefetch()

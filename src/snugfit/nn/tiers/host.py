"""Pinned host memory as the slower tier of a GPU."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from snugfit.nn.tiers.tier import Stashed


class Host:
    """With the CPU as its device it copies all the same, so it can be tested without a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pinned = device.type == "cuda"
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device) if self._pinned else self._module.Stream()
        self._homes: set[int] = set()
        self._last: _OnHost | None = None

    def new_home(self, like: Tensor) -> Tensor:
        home = torch.empty_like(like, device="cpu", pin_memory=self._pinned)
        self._homes.add(home.untyped_storage()._cdata)
        return home

    def is_home(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage()._cdata in self._homes

    def adopt(self, tensor: Tensor) -> bool:
        return False

    def bring(self, home: Tensor) -> Tensor:
        return home.to(self.device, non_blocking=True, copy=True)

    def release(self, home: Tensor) -> None:
        pass

    def stash(self, data: Tensor) -> Stashed:
        copy = torch.empty_like(data, device="cpu", pin_memory=self._pinned)
        self._last = _OnHost(self, copy.copy_(data, non_blocking=True), self._last)
        return self._last

    def start_bringing(self, home: Tensor) -> Tensor:
        """On a stream of its own, beside the computation. Call `finish_bringing` before any use."""
        data = torch.empty_like(home, device=self.device)
        self._stream.wait_stream(self._module.current_stream(self.device))
        with self._module.stream(self._stream):
            return data.copy_(home, non_blocking=True)

    def finish_bringing(self) -> None:
        self._module.current_stream(self.device).wait_stream(self._stream)

    def forget_stashes(self) -> None:
        self.finish_bringing()
        while self._last:  # one by one, as freeing a long chain would recurse
            self._last.before, self._last = None, self._last.before

    def in_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        self.forget_stashes()


class _OnHost:
    def __init__(self, host: Host, copy: Tensor, before: "_OnHost | None") -> None:
        self._host, self._copy, self.before = host, copy, before
        self._arriving: Tensor | None = None
        self._was_loaded = False

    def load(self) -> Tensor:
        data = self._host.start_bringing(self._copy) if self._arriving is None else self._arriving
        self._arriving, self._was_loaded = None, True
        self._host.finish_bringing()
        if (ahead := self.before) and not ahead._was_loaded and ahead._arriving is None:
            ahead._arriving = self._host.start_bringing(ahead._copy)
        return data

"""Saved activations on their way to the slower tier: at once, or later if room is needed."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.tier import LEAST_BYTES
from snugfit.nn.running.saved_tensors import Unpack, keep
from snugfit.nn.tracing.operators import strided
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in


class Stashes:
    """A storage moves whole and once, however many views of it are saved."""

    def __init__(self, device: Device) -> None:
        self.device, self._staying = device, set[int]()
        self._moved = weakref.WeakKeyDictionary[object, tuple[int, Callable[[], Any]]]()
        self._kept, self._numbers = (
            weakref.WeakValueDictionary[int, _KeptTensor](),
            itertools.count(),
        )

    def leave_alone(self, training: Training, batch: Any) -> None:
        """Moving the model or the batch would free nothing."""
        with internals.as_plain_tensors():
            held = [*training.weights(), *training.model.buffers(), *tensors_in(batch)]
            self._staying = set(map(internals.storage_key, strided(held)))

    def stash(self, tensor: Tensor) -> Unpack | None:
        if not self._is_worth_moving(tensor):
            return None
        storage, place = tensor.untyped_storage(), self.device.place
        version, earlier = self._moved.get(storage, (None, lambda: None))
        load = earlier() if version == internals.version(tensor) else None
        if not load:
            data = torch.empty(0, dtype=torch.uint8, device=place).set_(storage)
            load = _Once(self.device.tier.stash(data))
            self._moved[storage] = internals.version(tensor), weakref.ref(load)
        empty, view = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())
        return lambda: empty.new_empty(0).set_(load().untyped_storage(), *view)

    def copy(self, tensor: Tensor) -> Unpack:
        """Of a tensor that is about to change."""
        if tensor.nbytes < LEAST_BYTES or not tensor.is_contiguous():
            return tensor.detach().clone().detach
        data, dtype, shape = tensor.detach().view(-1).view(torch.uint8), tensor.dtype, tensor.shape
        load = self.device.tier.stash(data)
        self.device.tier.release(tensor)
        return lambda: load().view(dtype).view(shape)

    def keep(self, tensor: Tensor) -> Unpack | None:
        """On the device, until `evict` takes it."""
        if not self._is_worth_moving(tensor):
            return None
        self._kept[next(self._numbers)] = kept = _KeptTensor(tensor)
        return kept

    def kept_bytes(self) -> int:
        return sum(dict(each.storage for each in self._kept.values()).values())

    def evict(self, size: float) -> None:
        """The oldest first, since the backward pass needs those last."""
        evicted = set[int]()
        for number, each in list(self._kept.items()):
            key, nbytes = each.storage
            if size > 0 or key in evicted:
                each.unpack = self.stash(each.unpack()) or each.unpack
                size -= nbytes * (key not in evicted)
                evicted.add(key)
                del self._kept[number]

    def _is_worth_moving(self, tensor: Tensor) -> bool:
        is_large = tensor.untyped_storage().nbytes() >= LEAST_BYTES
        if not is_large or tensor.device != self.device.place:
            return False
        is_held = internals.storage_key(tensor) in self._staying
        return not (is_held or tensor.is_conj() or tensor.is_neg())


class _KeptTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.unpack = keep(tensor)
        self.storage = internals.storage_key(tensor), tensor.untyped_storage().nbytes()

    def __call__(self) -> Tensor:
        return self.unpack()


class _Once:
    def __init__(self, load: Callable[[], Tensor]) -> None:
        self._load, self._loaded = load, list[Tensor]()

    def __call__(self) -> Tensor:
        self._loaded = self._loaded or [self._load()]
        return self._loaded[0]

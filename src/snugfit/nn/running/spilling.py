"""Code that no plan covers, such as evaluation: a result that does not fit is written to disk.

It is a valid tensor there, so the code goes on as it would have, with the same values.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.memory import pages
from snugfit.memory.limits import MB
from snugfit.nn import internals
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.tier import SLICE_BYTES, span_of
from snugfit.nn.running.result_sizes import SizingMode, allocates, new_bytes, on_meta
from snugfit.nn.running.slicing import can_slice, fill
from snugfit.nn.tracing.operators import OperatorCall, strided

_LEAST_BYTES = 2**19
_RESERVE = 48 * MB  # for the pages of files that are in use, and for small results
_FILLS = {"empty": None, "empty_strided": None, "zeros": 0, "ones": 1, "full": None}


class Spilling(SizingMode):
    def __init__(self, device: Device, evict: Callable[[float], None]) -> None:
        """`evict` tries to free so many bytes."""
        super().__init__()
        self._device, self._evict, self._most = device, evict, 0
        self._spilled = weakref.WeakSet[torch.UntypedStorage]()

    def __enter__(self) -> Any:
        self._most = self._device.limit - self._device.held_by_others() - _RESERVE
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {})
        if not hasattr(func, "overloadpacket"):  # one of a higher order, such as `torch.cond`
            return func(*args, **call.kwargs)
        if internals.is_composite(func):  # which inference mode passes on whole
            return internals.decomposed(self, func, *args, **call.kwargs)
        if types or not allocates(func):
            return func(*args, **call.kwargs)
        fits, stored = self._fits(new_bytes(call)), self._stored_among(call)
        if fits and not stored:
            return func(*args, **call.kwargs)
        return self._in_slices(call, fits=fits)

    def _fits(self, size: int) -> bool:
        """Twice, since an operator has temporaries."""
        most, device = self._most - 2 * size, self._device
        if size < _LEAST_BYTES or not device.seems_over(most):
            return True
        self._evict(device.held() - most)
        return device.held() <= most

    def _stored_among(self, call: OperatorCall) -> bool:
        """Whether reading its inputs could bring in much from the disk."""
        large = (each for each in strided(call.args) if each.nbytes > SLICE_BYTES)
        return any(each.untyped_storage() in self._spilled for each in large)

    def _in_slices(self, call: OperatorCall, *, fits: bool) -> Any:
        func, args, kwargs = call
        is_here = all(each.is_cpu for each in strided(args))
        if not (is_here and str(kwargs.get("device") or "cpu") == "cpu" and new_bytes(call)):
            return func(*args, **kwargs)
        outline, kind = on_meta(call), call.name.removeprefix("new_").removesuffix("_like")
        like = [each for each in internals.tree_leaves(outline) if isinstance(each, Tensor)]
        if not (kind in _FILLS or can_slice(call, like)):
            return func(*args, **kwargs)
        result = internals.tree_map_only(Tensor, partial(self._empty_like, fits=fits), outline)
        if kind not in _FILLS:
            fill(call, list(strided([result])), self._release)
        elif (value := call.named().get("fill_value", _FILLS[kind])) is not None:
            for each in result.as_strided([result.numel()], [1]).split(SLICE_BYTES // 8):
                self._release(each.fill_(value))
        return result

    def _empty_like(self, like: Tensor, *, fits: bool) -> Tensor:
        if fits or like.nbytes < _LEAST_BYTES:
            return torch.empty_like(like, device="cpu")
        stored = self._device.tier.empty_like(like)
        pages.keep_small(span_of(stored))
        self._spilled.add(stored.untyped_storage())
        return stored

    def _release(self, part: Tensor) -> None:
        if part.numel() and part.untyped_storage() in self._spilled:
            self._device.tier.release(part)

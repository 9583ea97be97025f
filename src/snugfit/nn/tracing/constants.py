"""Among fake tensors, real ones for the small integers that do not depend on the batch's values.

A model may look at its positions, or at a mask that hides nothing, and then do without a mask for
each pair of tokens. With fake ones it would always make that, and the trace would be too large.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.tracing.operators import OperatorCall, strided

_MOST_BYTES = 2**20


class ConstantFolding(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._known = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {})
        inputs = strided([*args, *call.kwargs.values()])
        is_known = not (types or call.is_random or "empty" in call.name)
        if not (is_known and all(each.untyped_storage() in self._known for each in inputs)):
            for each in call.written():
                self._known.discard(each.untyped_storage())
            return func(*args, **call.kwargs)
        if not (call.reads_a_number or call.written() or func.is_view):
            fake = func(*args, **call.kwargs)
            if not all(map(_is_small, strided([fake]))) or any(map(_is_symbol, args)):
                return fake
        with internals.unset_fake_temporarily():
            real = func(*args, **call.kwargs)
        self._known.update(each.untyped_storage() for each in strided([real]))
        return real


def _is_small(fake: Tensor) -> bool:
    is_sized = not any(map(_is_symbol, fake.shape))
    return is_sized and not fake.is_floating_point() and fake.nbytes <= _MOST_BYTES


def _is_symbol(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_symbol, value))
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)

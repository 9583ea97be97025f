"""The size of an operator's result, before it runs."""

import functools
from typing import Any

import torch
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.tracing.operators import OperatorCall, strided

_MOST_KNOWN = 2**13
_known: dict[object, int] = {}


class SizingMode(internals.TorchDispatchMode):
    """A mode that looks at sizes. It lets `torch.cond` pass, and what is compiled stays so."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def new_bytes(call: OperatorCall) -> int:
    """With what it takes while it runs. 0 if that cannot be told."""
    key = (
        call.operator,
        _outline(call.args),
        (call.kwargs and _outline([*call.kwargs.items()])) or (),
    )
    if (size := _known.get(key)) is None:
        try:
            results = [x for x in internals.tree_leaves(on_meta(call)) if isinstance(x, Tensor)]
            size = sum(each.nbytes for each in results)
            size += int(call.scratch(list(strided(call.args)), results))
        except Exception:  # it depends on the data, or the operator will raise by itself
            size = 0
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        _known[key] = size
    return size


@functools.cache
def allocates(func: Any) -> bool:
    if not hasattr(func, "overloadpacket"):  # one of a higher order
        return False
    is_in_place = func.is_view or internals.schema(func).is_mutable or "view" in func.__name__
    return func.namespace == "aten" and not is_in_place and func.__name__ != "lift_fresh.default"


def _outline(values: Any) -> object:
    if isinstance(values, Tensor):
        return values.layout if values.is_nested else values.shape, values.dtype
    return tuple(map(_outline, values)) if isinstance(values, list | tuple) else values


def on_meta(call: OperatorCall) -> Any:
    def outline(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = internals.tree_map_only(Tensor, outline, (call.args, call.kwargs))
    if any(each.name == "device" for each in internals.schema(call.operator).arguments):
        kwargs = kwargs | {"device": "meta"}
    return call.operator(*args, **kwargs)

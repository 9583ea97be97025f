"""Undoing what a pass on real tensors changes in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.tracing.operators import OperatorCall, strided


class WriteLog(internals.TorchDispatchMode):
    """It copies a tensor before an operator changes it, unless another operator made it.

    It also checks indices, which a GPU does not do in time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()
        self._copies: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {})
        written = [] if func.namespace == "prim" else call.written()
        self._copies += [
            (each, each.clone())
            for each in written
            if internals.storage_key(each) not in self._made
        ]
        if args and isinstance(args[0], Tensor) and not args[0].is_cpu:
            call.check_indices()
        out = func(*args, **call.kwargs)
        if not (func.is_view or written):
            self._made.update(map(internals.storage_key, strided([out])))
        return out

    @contextmanager
    def undone(self) -> Iterator["WriteLog"]:
        try:
            yield self
        finally:
            while self._copies:
                tensor, copy = self._copies.pop()
                if tensor.shape == copy.shape:  # or it was resized, as an output is
                    tensor.data.copy_(copy)

"""When each storage is made and freed, on real tensors or on fake ones."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from snugfit.nn.internals import TorchDispatchMode, storage_key
from snugfit.nn.tracing.operators import OperatorCall, number, strided


@dataclass(eq=False)
class Storage:
    size: float
    born: int | None  # None: it was there before
    died: int | None = None
    written: int = -1  # the last time


class Lifetimes(TorchDispatchMode):
    """`observe` is called after each operator, with its inputs and outputs."""

    def __init__(
        self, observe: Callable[[OperatorCall, Any, list[Tensor], list[Tensor]], None] | None = None
    ) -> None:
        super().__init__()
        self.now = 0  # the number of the next operator
        self.made: list[Storage] = []
        self._observe = observe
        self._live: dict[int, Storage] = {}
        self._paused = False

    def storage_of(self, tensor: Tensor, born: int | None = None) -> Storage:
        untyped, key = tensor.untyped_storage(), storage_key(tensor)
        if (storage := self._live.get(key)) is None:
            storage = self._live[key] = Storage(number(untyped.nbytes()), born)
            self.made += [storage] * (born is not None)
            weakref.finalize(untyped, _died, weakref.ref(self), key)
        return storage

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused, before = True, self._paused
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {})
        out = func(*args, **call.kwargs)
        if self._paused or func.namespace == "prim":
            return out
        inputs, outputs = list(strided([*args, *call.kwargs.values()])), list(strided([out]))
        for tensor in inputs:
            self.storage_of(tensor)
        for tensor in outputs:
            self.storage_of(tensor, self.now)
        for tensor in call.written():
            self.storage_of(tensor).written = self.now
        if self._observe:
            self._observe(call, out, inputs, outputs)
        self.now += 1
        return out


def _died(watcher: "weakref.ref[Lifetimes]", key: int) -> None:
    if lifetimes := watcher():
        lifetimes._live.pop(key).died = lifetimes.now - 1

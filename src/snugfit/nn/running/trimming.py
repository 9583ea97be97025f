"""Letting malloc reuse freed memory, and giving that back just before it would count."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from snugfit.memory import meter
from snugfit.memory.heap import Heap
from snugfit.nn import internals
from snugfit.nn.running.result_sizes import SizingMode, allocates, new_bytes
from snugfit.nn.tracing.operators import OperatorCall
from snugfit.nn.training.graph import nodes_of

_LEAST_BYTES = 2**20  # that may be allocated between two looks
_HEAP_OVER_PEAK = 2


class Trimming(SizingMode):
    def __init__(self, heap: Heap, most: Callable[[], int]) -> None:
        """`most` gives the resident bytes that are not to be passed."""
        super().__init__()
        self._heap, self._most, self._unseen = heap, most, 0
        self._backward: ExitStack | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._end_backward()  # if one has failed
        with self._heap.reusing(_HEAP_OVER_PEAK * self._most()), self:
            yield

    def apply_in_backward(self, outputs: list[Tensor]) -> None:
        """For a backward pass that another's loop will make. A mode lasts for one of its nodes."""
        for node in nodes_of(*outputs):
            # A leaf's node outlasts the step, and an earlier call's has that call's peak.
            if not hasattr(node, "variable") and Trimming not in node.metadata:
                node.metadata[Trimming] = node.register_prehook(self._before_node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is internals.ITEM and not isinstance(args[0], Tensor):
            return args[0]  # a number that autograd has saved, which PyTorch unwraps for a mode
        if allocates(func) and not types:
            self._unseen += (size := new_bytes(OperatorCall(func, args, kwargs or {})))
            if self._unseen > _LEAST_BYTES:
                self._unseen = 0
                if meter.resident() + size > self._most():
                    meter.return_freed_memory()
        return func(*args, **kwargs or {})

    def _before_node(self, _: object) -> None:
        if not self._backward:
            self._backward = ExitStack()
            self._backward.enter_context(self._heap.reusing(_HEAP_OVER_PEAK * self._most()))
            internals.after_backward(self._end_backward)
        internals.push_for_this_node(self)

    def _end_backward(self) -> None:
        if self._backward:
            self._backward.close()
        self._backward = None

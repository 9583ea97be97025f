"""One step seen operator by operator: what its tensors take, and how its operators spend time."""

import math
import sys
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.nn.internals import (
    TorchDispatchMode,
    active_fake_mode,
    is_functorch_wrapped_tensor,
    is_view,
    node_number,
    tree_leaves,
)
from snugfit.nn.watching.loop import Loop, Phase
from snugfit.nn.watching.places import Place, users_place
from snugfit.nn.watching.series import Series, highest

CATEGORIES = (
    "weights",
    "optimizer state",
    "gradients (of activations too)",
    "activations",
    "workspace",
)
_WEIGHTS, _STATE, _GRADIENTS, _ACTIVATIONS, _WORKSPACE = range(5)
_SMALL = {"cpu": 2**15, "cuda": 2**20}  # elements, for which starting an operator costs the most
_COPIES = ("_to_copy", "copy_")


class Moment(NamedTuple):
    """Bytes in tensors."""

    by_category: dict[str, int]
    by_module: dict[str, int]  # of the activations
    phase: Phase

    @property
    def total(self) -> int:
        return sum(self.by_category.values())


class _Allocation(NamedTuple):
    size: int
    category: int
    module: str
    alive: Any


class Probe(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, loop: Loop, device: torch.device) -> None:
        super().__init__()
        self._loop, self._device, self._start = loop, device, time.perf_counter()
        self._blocks: dict[int, _Allocation] = {}
        self._sizes, self._by_module = [0] * len(CATEGORIES), Counter[str]()
        self._phase, self._most = Phase.OTHER, 0
        self.timeline = Series(highest)  # seconds, and the bytes of each category
        self.small_operators = Counter[str]()  # element-wise ones of the forward pass, by module
        self.small_seconds = self.forward_seconds = self.copy_seconds = 0.0
        self.joins_graphs: Place | None = None  # where an earlier step's graph was added to
        self._sort_lasting()
        self.peak = self.now()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def now(self) -> Moment:
        return Moment(
            dict(zip(CATEGORIES, self._sizes, strict=True)), +self._by_module.copy(), self._phase
        )

    def finish(self) -> None:
        self._sort_lasting()
        self._note_peak()
        self._blocks.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if active_fake_mode() or not hasattr(func, "tags"):
            return func(*args, **kwargs or {})
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        name, on_gpu = func.overloadpacket.__name__, self._device.type == "cuda"
        uploads = on_gpu and name in _COPIES and inputs[-1].device.type == "cpu"
        uploads = (
            uploads
            and torch.device((kwargs or {}).get("device") or inputs[0].device).type == "cuda"
        )
        if uploads:
            torch.cuda.synchronize(self._device)  # or the copy would be charged for earlier work
        ran, start = time.thread_time(), time.perf_counter()
        out = func(*args, **kwargs or {})
        end, ran = time.perf_counter(), time.thread_time() - ran
        outputs = [each for each in tree_leaves(out) if isinstance(each, Tensor)]
        if uploads:
            self.copy_seconds += end - start
        # CPU time leaves out other programs' turns, but on Windows its clock seldom ticks.
        self._note_operator(func, inputs, outputs, min(end - start, ran or math.inf))
        self._note_memory(inputs, outputs, end)
        return out

    def _note_operator(
        self, func: Any, inputs: list[Tensor], outputs: list[Tensor], seconds: float
    ) -> None:
        loop, small = self._loop, _SMALL.get(self._device.type, 0)
        if loop.phase == Phase.FORWARD:
            self.forward_seconds += seconds
            if torch.Tag.pointwise in func.tags and outputs and outputs[0].numel() <= small:
                self.small_operators[loop.module] += 1
                self.small_seconds += seconds
        extends = outputs and outputs[0].is_floating_point() and "detach" not in func.__name__
        if extends and not self.joins_graphs and torch.is_grad_enabled():
            nodes = (each.grad_fn for each in inputs if each.requires_grad and not is_view(each))
            if any(node and node_number(node) < loop.first_node for node in nodes):
                self.joins_graphs = users_place(sys._getframe())

    def _note_memory(self, inputs: list[Tensor], outputs: list[Tensor], now: float) -> None:
        if self._loop.phase != self._phase:
            self._sort_lasting()
            self._phase = self._loop.phase
        made_by = {Phase.BACKWARD: _GRADIENTS, Phase.OPTIMIZER: _WORKSPACE}
        given = {id(storage) for storage in self._storages(inputs)}
        for storage in self._storages(outputs):
            if id(storage) not in given and id(storage) not in self._blocks:
                self._add(storage, made_by.get(self._phase, _ACTIVATIONS))
        self.timeline.add((now - self._start, *self._sizes))

    def _sort_lasting(self) -> None:
        """A tensor shows only afterwards that it is a gradient or the optimizer's."""
        weights = self._loop.weights()
        gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        for category, tensors in enumerate((weights, self._loop.state(), gradients)):
            for storage in self._storages(tensors):
                if old := self._blocks.pop(id(storage), None):
                    self._count(old, -1)
                self._add(storage, category)

    def _storages(self, tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
        plain = (each for each in tensors if type(each) in (Tensor, torch.nn.Parameter))
        here = (each for each in plain if each.device == self._device)
        stored = (each for each in here if not is_functorch_wrapped_tensor(each))
        return [each.untyped_storage() for each in stored if each.layout == torch.strided]

    def _add(self, storage: torch.UntypedStorage, category: int) -> None:
        alive = weakref.ref(storage, partial(self._freed, id(storage)))
        module = self._loop.module if category == _ACTIVATIONS else ""
        self._blocks[id(storage)] = block = _Allocation(storage.nbytes(), category, module, alive)
        self._count(block, 1)

    def _freed(self, key: int, _: object) -> None:
        if block := self._blocks.pop(key, None):
            self._note_peak()
            self._count(block, -1)

    def _note_peak(self) -> None:
        if sum(self._sizes) > self._most:
            self._most, self.peak = sum(self._sizes), self.now()

    def _count(self, block: _Allocation, sign: int) -> None:
        self._sizes[block.category] += sign * block.size
        if block.module:
            self._by_module[block.module] += sign * block.size

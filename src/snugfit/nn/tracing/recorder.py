"""Recording one pass as a `Trace`."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.nn.blocks import wrapped_forward
from snugfit.nn.mix import OUTSIDE
from snugfit.nn.tracing import trace as tables
from snugfit.nn.tracing.lifetimes import Lifetimes, Storage
from snugfit.nn.tracing.operators import Call, number, size_of, strided
from snugfit.nn.tracing.trace import NEVER, Trace
from snugfit.nn.training import Training
from snugfit.nn.trees import tensors_in

COPIED_BUFFER_BYTES = 2**18  # checkpointing restores a buffer up to this size
_KEPT_BYTES = 2**12  # small saved tensors may hold offsets or counts, so they are kept as they are


@dataclass
class _Span:
    start: int
    end: int = NEVER


@dataclass
class _Save:
    storage: Storage
    call: int
    needed: int = NEVER
    released: int = NEVER


class Recorder:
    """A saved tensor is dropped, and zeros stand in for it, so even a real pass is small."""

    def __init__(
        self, training: Training, weights: list[Tensor], check: Callable[[], None]
    ) -> None:
        """`weights` stand in for those of `training`. `check` is called after each operator."""
        self._training, self._weights, self._check = training, weights, check
        self._lifetimes = Lifetimes(self._observe)
        self._modules = dict(training.model.named_modules())
        self._places = {self._lifetimes.storage_of(each): k for k, each in enumerate(weights)}
        self._shapes = {_outline(weight) for weight in weights}
        self._buffers = {
            name: (buffer, self._lifetimes.storage_of(buffer))
            for name, buffer in training.model.named_buffers()
        }
        self._running: list[tuple[str, _Span]] = []
        self._calls: list[tuple[int, _Span, list[Storage]]] = []
        self._call = OUTSIDE
        self._saves: list[_Save] = []
        self._operators: list[tuple[float, float, float, float]] = []
        self._origins: dict[Storage, tuple[str, bool]] = {}
        self._of_batch: set[Storage] = set()  # what was computed from it
        self._gradients: set[Storage] = set()
        self._ready: dict[int, list[int]] = defaultdict(list)
        self._users: list[set[str | None]] = [set() for _ in weights]
        self._uses: list[tuple[int, _Span]] = []
        self._linear_outputs: dict[tuple[float, float], str] = {}
        self._sums: list[tuple[Storage, Storage]] = []  # of a shared weight's gradients
        self._head: str | None = None
        self._is_random = self._ranks_rows = False
        self._sparse_bytes = 0.0
        self._backward_start = NEVER

    def record(self, batch: Any, rows: int) -> Trace:
        self._of_batch.update(map(self._lifetimes.storage_of, strided(tensors_in(batch))))
        with self._watching():
            loss = self._training.loss(batch)
            self._backward_start = self._lifetimes.now
            with _other_gradients_preserved(loss, self._weights):
                loss.backward()
            del loss
        return self._tabulate(rows)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._modules.items():
                enter = partial(self._enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            for place, block in enumerate(self._training.blocks.values()):
                stack.enter_context(wrapped_forward(block, partial(self._run_block, place)))
            for place, weight in enumerate(self._weights):
                if weight.requires_grad:
                    hook = partial(self._take_gradient, place)
                    stack.enter_context(weight.register_post_accumulate_grad_hook(hook))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, lambda f: f()))
            with self._lifetimes:
                yield

    def _enter(self, name: str, *_: object) -> None:
        self._running.append((name, _Span(self._lifetimes.now)))

    def _leave(self, module: nn.Module, _: object, output: object) -> None:
        name, span = self._running.pop()
        span.end = self._lifetimes.now - 1
        if type(module) is nn.Linear and isinstance(output, Tensor):
            self._linear_outputs[module.out_features, module.in_features] = name

    def _run_block(
        self, place: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._call != OUTSIDE or self._backward_start != NEVER:
            return forward(*args, **kwargs)
        inputs = list(map(self._lifetimes.storage_of, tensors_in((args, kwargs))))
        self._call = len(self._calls)
        self._calls.append((place, span := _Span(self._lifetimes.now), inputs))
        try:
            return forward(*args, **kwargs)
        finally:
            self._call, span.end = OUTSIDE, self._lifetimes.now - 1

    def _observe(self, call: Call, out: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name, span = self._running[-1] if self._running else (None, None)
        storages = list(map(self._lifetimes.storage_of, inputs + outputs))
        is_activation = self._backward_start == NEVER and not self._of_batch.isdisjoint(storages)
        self._of_batch.update(storages[len(inputs) :] * is_activation)
        for tensor, storage in zip(inputs + outputs, storages, strict=True):
            if storage.born is not None and storage not in self._origins:
                is_fixed = _outline(tensor) in self._shapes and not is_activation
                self._origins[storage] = name or "", is_fixed
            if storage in self._places and self._backward_start == NEVER:
                self._users[self._places[storage]].add(name)
                self._uses += [(self._places[storage], span)] if span else []
        traffic = [0.0, 0.0]
        if not call.operator.is_view and "view" not in call.name:
            for tensor in inputs + outputs:
                traffic[_outline(tensor) in self._shapes] += size_of(tensor)
        self._operators.append(
            (call.flops(out), traffic[0], traffic[1], call.scratch(inputs, outputs))
        )
        self._is_random |= call.is_random
        self._sparse_bytes += call.sparse_gradient_bytes()
        self._ranks_rows |= is_activation and call.ranks_rows
        is_summing = call.name == "add" and self._backward_start != NEVER
        if is_summing and _outline(out) in self._shapes and not inputs[0]._is_view():
            self._sums.append((storages[0], storages[-1]))
        if call.name == "_log_softmax":
            classes = number(inputs[0].shape[-1])
            wide = [each for (n, d), each in self._linear_outputs.items() if n == classes and n > d]
            self._head = wide[-1] if wide else self._head
        self._check()

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        lifetimes = self._lifetimes
        if tensor.layout != torch.strided:
            return tensor.detach
        self._saves.append(save := _Save(lifetimes.storage_of(tensor), self._call))
        with lifetimes.paused():
            keep = save.storage.born is None or save.storage.size <= _KEPT_BYTES
            restore = tensor.detach().detach if keep else _zeros_like(tensor)

        def unpack() -> Tensor:
            save.needed = lifetimes.now if save.needed == NEVER else save.needed
            with lifetimes.paused():
                return restore()

        weakref.finalize(unpack, lambda: setattr(save, "released", lifetimes.now - 1))
        return unpack

    def _take_gradient(self, place: int, weight: Tensor) -> None:
        self._ready[place].append(self._lifetimes.now - 1)
        if weight.grad is not None and weight.grad.layout == torch.strided:
            self._gradients.add(self._lifetimes.storage_of(weight.grad))
        weight.grad = None

    def _tabulate(self, rows: int) -> Trace:
        end, made = self._lifetimes.now, self._lifetimes.made
        for save in self._saves:
            save.released = end if save.released == NEVER else save.released
        for first, total in self._sums:  # autograd adds in place, except while it is watched
            if total.born is not None and first.died == total.born:
                first.died = total.born - 1
        modules = {name: k for k, name in enumerate(self._modules)}
        storages = [
            (
                each.size,
                each.born,
                end if each.died is None else each.died,
                modules[self._origins[each][0]],
                self._origins[each][1] or each in self._gradients,
                each in self._gradients,
            )
            for each in made
        ]
        saves, calls = self._saves_and_calls(end)
        ready = {place: times[-1] for place, times in self._ready.items()}
        saved_weights = [
            (self._places[save.storage], save.needed, save.released)
            for save in self._saves
            if save.storage in self._places and save.needed != NEVER
        ]
        uses = {(place, span.start, span.end) for place, span in self._uses}
        weights = [
            (size_of(weight), weight.requires_grad, ready.get(place, NEVER))
            for place, weight in enumerate(self._weights)
        ]
        changed = self._changed_buffers()
        return Trace(
            rows=rows,
            storages=np.array(storages, tables.STORAGE),
            saves=np.array(saves, tables.SAVE),
            calls=np.array(calls, tables.CALL),
            operators=np.array(self._operators, tables.OPERATOR),
            backward_start=self._backward_start,
            weights=np.array(weights, tables.WEIGHT),
            weight_uses=np.array([*uses, *saved_weights], tables.WEIGHT_USE),
            users=self._users,
            modules=list(modules),
            unrepeatable=self._unrepeatable(changed),
            is_random=self._is_random,
            ranks_rows=self._ranks_rows,
            sparse_bytes_per_row=self._sparse_bytes / rows,
            changed_buffer=next(iter(changed), None),
            may_update_early=not self._sparse_bytes
            and all(len(times) == 1 for times in self._ready.values())
            and all(needed <= ready.get(place, end) for place, needed, _ in saved_weights),
            head=self._head,
        )

    def _saves_and_calls(self, end: int) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        numbers = {storage: k for k, storage in enumerate(self._lifetimes.made)}
        by_call: dict[int, dict[Storage, list[_Save]]] = defaultdict(lambda: defaultdict(list))
        for save in self._saves:
            by_call[save.call][save.storage].append(save)

        def period(saves: list[_Save], otherwise: int) -> tuple[int, int]:
            released = max((save.released for save in saves), default=otherwise)
            needed = (save.needed for save in saves if save.needed != NEVER)
            return min(needed, default=released + 1), released

        saves, calls = list[tuple[int, ...]](), list[tuple[int, ...]]()
        for place, (block, span, inputs) in enumerate([*self._calls, (OUTSIDE, _Span(0, end), [])]):
            own = by_call[OUTSIDE if block == OUTSIDE else place]
            whole = period([save for each in own.values() for save in each], span.end)
            calls.append((block, span.start, span.end, *whole))
            saves += [(numbers[s], place, *period(own[s], 0), False) for s in own if s in numbers]
            saves += [(numbers[s], place, *whole, True) for s in set(inputs) if s in numbers]
        return saves, calls

    def _changed_buffers(self) -> dict[str, float]:
        now = dict(self._training.model.named_buffers())
        return {
            name: storage.size
            for name, (buffer, storage) in self._buffers.items()
            if storage.written != NEVER or now.get(name) is not buffer
        }

    def _unrepeatable(self, changed: dict[str, float]) -> frozenset[int]:
        names = list(self._training.blocks)
        large = [name for name, size in changed.items() if size > COPIED_BUFFER_BYTES]
        return frozenset(
            block
            for block, span, inputs in self._calls
            if any(each.written >= span.start for each in inputs)
            or any(name.startswith(f"{names[block]}.") for name in large)
        )


def _outline(tensor: Tensor) -> tuple[float, ...]:
    return tuple(sorted(map(number, tensor.shape)))


def _zeros_like(tensor: Tensor) -> Callable[[], Tensor]:
    size, stride, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    extent = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return lambda: torch.zeros(extent, dtype=dtype, device=device).as_strided(size, stride)


@contextmanager
def _other_gradients_preserved(loss: Tensor, stand_ins: list[Tensor]) -> Iterator[None]:
    """The loss function may use tensors of its own that take gradients."""
    seen, waiting = set[Any](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    others = {node.variable for node in seen if hasattr(node, "variable")} - set(stand_ins)
    before = {leaf: leaf.grad for leaf in others}
    del seen, node
    for leaf in others:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient

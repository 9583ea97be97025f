"""Watching one pass, by hooks on its operators, modules, saved tensors and gradients."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.nn import internals
from snugfit.nn.tracing.lifetimes import Lifetimes, Storage
from snugfit.nn.tracing.log import Log, Save, Span
from snugfit.nn.tracing.operators import OperatorCall, number, size_of, strided
from snugfit.nn.tracing.trace import NEVER, OUTSIDE, Trace
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.graph import gradients_set_aside, leaves_of
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in

_KEPT_BYTES = 2**12  # small saved tensors may hold offsets or counts, so they are kept as they are


class Recorder:
    """A saved tensor is dropped, and zeros stand in for it, so even a real pass is small."""

    def __init__(
        self, training: Training, weights: list[Tensor], check: Callable[[], None]
    ) -> None:
        """`weights` stand in for those of `training`. `check` is called after each operator."""
        self._training, self._weights, self._check = training, weights, check
        self._lifetimes = Lifetimes(self._observe)
        self._shapes = {_outline(weight) for weight in weights}
        self._log = Log(training, weights, self._lifetimes)
        self._running: list[tuple[str, Span]] = []
        self._call = OUTSIDE
        self._of_batch: set[Storage] = set()  # what was computed from it
        self._of_comparisons: set[Storage] = set()  # and from comparing that
        layers = (each for each in training.model.named_modules() if type(each[1]) is nn.Linear)
        self._wide = {name for name, each in layers if each.out_features > each.in_features}
        self._logits: dict[Storage, str] = {}  # with the layer that made them

    def record(self, batch: Any, rows: int) -> Trace:
        self._of_batch.update(map(self._lifetimes.storage_of, strided(tensors_in(batch))))
        with self._watching():
            loss = self._training.loss(batch)
            self._log.backward_start = self._lifetimes.now
            self._log.regions.note_graph(loss)
            with gradients_set_aside(leaves_of(loss) - set(self._weights)):
                loss.backward()
            del loss
        return self._log.as_trace(rows, is_real=not internals.active_fake_mode())

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._training.model.named_modules():
                enter = partial(self._enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
                stack.enter_context(self._log.regions.watching(name, module))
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
        self._running.append((name, Span(self._lifetimes.now)))

    def _leave(self, *_: object) -> None:
        self._running.pop()[1].end = self._lifetimes.now - 1

    def _run_block(
        self, place: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._call != OUTSIDE or self._log.backward_start != NEVER:
            return forward(*args, **kwargs)
        inputs = list(map(self._lifetimes.storage_of, tensors_in((args, kwargs))))
        self._call = len(self._log.calls)
        self._log.calls.append((place, span := Span(self._lifetimes.now), inputs))
        try:
            return forward(*args, **kwargs)
        finally:
            self._call, span.end = OUTSIDE, self._lifetimes.now - 1

    def _observe(
        self, call: OperatorCall, out: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        log = self._log
        name, span = self._running[-1] if self._running else (None, None)
        storages = list(map(self._lifetimes.storage_of, inputs + outputs))
        is_activation = log.backward_start == NEVER and not self._of_batch.isdisjoint(storages)
        self._of_batch.update(storages[len(inputs) :] * is_activation)
        for tensor, storage in zip(inputs + outputs, storages, strict=True):
            if storage.born is not None and storage not in log.origins:
                is_fixed = _outline(tensor) in self._shapes and not is_activation
                log.origins[storage] = name or "", is_fixed
                sides = [size for size in map(number, tensor.shape[1:]) if size > 1]
                log.squares.update([storage] * (len(set(sides)) < len(sides)))
            if storage in log.places and log.backward_start == NEVER:
                log.users[log.places[storage]].add(name)
                log.uses += [(log.places[storage], span)] if span else []
        traffic = [0.0, 0.0]
        if not call.operator.is_view and "view" not in call.name:
            for tensor in inputs + outputs:
                traffic[_outline(tensor) in self._shapes] += size_of(tensor)
        flops, scratch = call.flops(out), call.scratch(inputs, outputs)
        if is_product := call.is_product(out):
            log.products += [(self._call, each) for each in storages[len(inputs) :]]
        elif is_product := call.draws_a_mask and log.backward_start == NEVER:  # kept as bytes
            mask = Storage(number(out.numel()), self._lifetimes.now, self._lifetimes.now)
            self._lifetimes.made.append(mask)
            log.origins[mask] = name or "", False
            log.products.append((self._call, mask))
        log.operators.append((flops, traffic[0], traffic[1], scratch, is_product, 0))
        if flops and not call.is_random and outputs and outputs[0].is_floating_point():
            log.eps = max(log.eps, call.eps(outputs[0]))
        log.is_random |= call.is_random
        log.sparse_bytes += call.sparse_gradient_bytes()
        log.ranks_rows |= is_activation and call.ranks_rows
        is_compared = call.compares or not self._of_comparisons.isdisjoint(storages)
        self._of_comparisons.update(storages[len(inputs) :] * (is_activation and is_compared))
        # A check for NaN or for padding compares nothing.
        branches = is_activation and call.reads_a_number
        branches = branches and (is_compared or inputs[0].is_floating_point())
        log.branches |= branches
        log.regions.note(call, couples_rows=branches or (is_activation and call.ranks_rows))
        is_summing = call.name == "add" and log.backward_start != NEVER
        if is_summing and _outline(out) in self._shapes and not internals.is_view(inputs[0]):
            log.sums.append((storages[0], storages[-1]))
        layer = name if name in self._wide and call.name in ("mm", "addmm", "add") else None
        is_copy = call.name in ("_to_copy", "clone") and bool(storages)  # a sparse one has none
        if layer is not None or (is_copy and storages[0] in self._logits):
            self._logits[storages[-1]] = self._logits[storages[0]] if layer is None else layer
        if call.name == "_log_softmax":
            log.head = self._logits.get(storages[0], log.head)
        self._check()

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        lifetimes = self._lifetimes
        if tensor.layout != torch.strided:
            return tensor.detach
        save = Save(lifetimes.storage_of(tensor), self._call, time=lifetimes.now)
        self._log.saves.append(save)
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
        self._log.ready[place].append(self._lifetimes.now - 1)
        if weight.grad is not None and weight.grad.layout == torch.strided:
            self._log.gradients.add(self._lifetimes.storage_of(weight.grad))
        weight.grad = None


def _outline(tensor: Tensor) -> tuple[float, ...]:
    return tuple(sorted(map(number, tensor.shape)))


def _zeros_like(tensor: Tensor) -> Callable[[], Tensor]:
    size, stride, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    extent = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return lambda: torch.zeros(extent, dtype=dtype, device=device).as_strided(size, stride)

"""Tracing a model with other tensors in place of its own, so that it stays as it was."""

import dataclasses
import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.nn import internals
from snugfit.nn.tracing.as_cuda import AsCuda
from snugfit.nn.tracing.constants import ConstantFolding
from snugfit.nn.tracing.recorder import Recorder
from snugfit.nn.tracing.trace import NEVER, Trace
from snugfit.nn.tracing.writes import WriteLog
from snugfit.nn.training.batches import count_rows, full_masks
from snugfit.nn.training.origins import is_quantised
from snugfit.nn.training.snapshot import preserved
from snugfit.nn.training.training import Training, has_hooks
from snugfit.nn.training.trees import map_tensors

_HOST = torch.device("cpu")


def trace_fake(training: Training, batch: Any, device_type: str) -> Trace:
    masks = iter(full_masks(batch))

    def with_values(fake: Tensor) -> Tensor:
        return torch.ones(fake.shape, dtype=fake.dtype, device=fake.device) if next(masks) else fake

    with (
        faked(training, batch) as (weights, batch),
        ConstantFolding(),
        _as_on(device_type, training.device),
    ):
        return _record(training, map_tensors(with_values, batch), weights, lambda: None)


def trace_real(
    training: Training, batch: Any, device_type: str, check: Callable[[], None]
) -> Trace:
    """On the host, unless the whole model is on its device. It may not fit there."""
    places = {each.device for each in training.model.parameters()}
    device = training.device if places == {training.device} else _HOST

    def alias(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device)

    with preserved(training.device, training.roots), WriteLog().undone() as log:
        batch = map_tensors(lambda x: alias(x).clone().requires_grad_(x.requires_grad), batch)
        weights = _substitute(training, alias, lambda each: alias(each).clone())
        with log, _as_on(device_type, device):
            return _record(training, batch, weights, check)


@contextmanager
def faked(training: Training, batch: Any) -> Iterator[tuple[dict[Tensor, Any], Any]]:
    """In this block nothing is computed or allocated. Yields the fake weights and batch."""
    place, cast = _HOST if training.device.type == "meta" else training.device, training.group.dtype

    def fake(tensor: Tensor, device: torch.device = place, *, casts: bool = False) -> Tensor:
        dtype = cast if cast and casts and tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)

    def fake_input(tensor: Tensor) -> Tensor:
        is_moved = tensor.is_meta or training.is_moved
        return fake(tensor, place if is_moved else tensor.device, casts=True)

    mode = internals.fake_mode()
    with _quiet(), preserved(training.device, training.roots), mode:
        batch = map_tensors(lambda each: fake_input(each).requires_grad_(each.requires_grad), batch)
        yield _substitute(training, lambda each: fake(each, casts=True), fake), batch


def other_generators() -> bytes:
    """The state of Python's and NumPy's."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _substitute(
    training: Training,
    for_weight: Callable[[Tensor], Tensor],
    for_buffer: Callable[[Tensor], Tensor],
) -> dict[Tensor, Any]:
    """Returns each weight's substitute. The caller puts the model's own back."""
    model = training.model
    weights = {
        each: each if is_quantised(each) else nn.Parameter(for_weight(each), each.requires_grad)
        for each in training.weights()
    }
    new: dict[Any, Any] = {each: for_buffer(each) for each in model.buffers()} | weights
    training.group.disconnect(model)
    for module in model.modules():
        for own in (internals.own_parameters(module), internals.own_buffers(module)):
            own.update({name: new[t] for name, t in own.items() if t is not None})
    return weights


def _as_on(device_type: str, device: torch.device) -> AbstractContextManager[object]:
    return AsCuda() if device_type == "cuda" != device.type else nullcontext()


def _record(
    training: Training, batch: Any, substitutes: dict[Tensor, Tensor], check: Callable[[], None]
) -> Trace:
    own_weights, weights = list(substitutes), list(substitutes.values())
    count, before = len(list(training.model.parameters())), other_generators()
    trace = Recorder(training, weights, check).record(batch, count_rows(batch))
    # A few real rows may miss a layer that others use, and other weights have no substitute.
    is_outside = np.arange(len(weights)) >= count
    missed = (trace.weights["ready"] == NEVER) & (is_outside | trace.is_real)
    trace.weights["ready"][missed & trace.weights["trainable"]] = trace.end - 1
    for place in np.flatnonzero(is_outside):
        trace.users[place].add(None)
    # cuDNN copies an RNN's weights into a buffer that the module keeps.
    recurrent = (m for m in training.model.modules() if isinstance(m, nn.RNNBase))
    flattened = {w for m in recurrent for w in m.parameters() if training.device.type != "cpu"}
    trace.weights["movable"] &= [
        type(own) is nn.Parameter and not has_hooks(own) and new not in flattened
        for own, new in zip(own_weights, weights, strict=True)
    ]
    return dataclasses.replace(
        trace,
        is_random=trace.is_random or other_generators() != before,
        eps=trace.eps or torch.finfo(torch.float32).eps,
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs an operator that it cannot fake at length, and such a failure is expected."""
    names = "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"
    before = {each: each.disabled for each in map(logging.getLogger, names)}
    try:
        for each in before:
            each.disabled = True
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, disabled in before.items():
            each.disabled = disabled

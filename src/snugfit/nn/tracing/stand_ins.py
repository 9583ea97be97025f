"""Tracing a model with stand-ins for its tensors, so that it stays as it was."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from snugfit.nn.batches import count_rows
from snugfit.nn.preserving import attributes_preserved, generators_preserved
from snugfit.nn.tracing.recorder import Recorder
from snugfit.nn.tracing.trace import NEVER, Trace
from snugfit.nn.training import Training
from snugfit.nn.trees import map_tensors


def trace_fake(training: Training, batch: Any, *, as_cuda: bool) -> Trace:
    """`as_cuda` is for a GPU that the model is not on."""
    with faked(training, batch) as (weights, batch), _AsCuda() if as_cuda else nullcontext():
        return _record(training, batch, weights, lambda: None)


@contextmanager
def faked(training: Training, batch: Any) -> Iterator[tuple[list[Tensor], Any]]:
    """In this block nothing is computed or allocated. Yields the weights and the batch for it."""

    def fake(tensor: Tensor, device: torch.device | None = None) -> Tensor:
        device = torch.device("cpu") if tensor.is_meta else device or tensor.device
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with _quiet(), generators_preserved(training.device), mode:
        batch = map_tensors(lambda each: fake(each).requires_grad_(each.requires_grad), batch)
        with _standing_in(training, partial(fake, device=training.device), fake) as weights:
            yield weights, batch


def trace_real(training: Training, batch: Any, check: Callable[[], None]) -> Trace:
    with generators_preserved(training.device):
        batch = map_tensors(
            lambda each: each.detach().clone().requires_grad_(each.requires_grad), batch
        )
        device = training.device
        with _standing_in(training, lambda each: each.detach().to(device), Tensor.clone) as weights:
            return _record(training, batch, weights, check)


@contextmanager
def _standing_in(
    training: Training,
    for_weight: Callable[[Tensor], Tensor],
    for_buffer: Callable[[Tensor], Tensor],
) -> Iterator[list[Tensor]]:
    model = training.model
    weights = {
        each: nn.Parameter(for_weight(each), each.requires_grad) for each in training.weights()
    }
    stand_ins: dict[Any, Any] = {each: for_buffer(each) for each in model.buffers()} | weights
    with attributes_preserved(model):
        training.team.disconnect(model)
        for module in model.modules():
            for own in (module._parameters, module._buffers):
                own.update({name: stand_ins[t] for name, t in own.items() if t is not None})
        yield list(weights.values())


def _record(
    training: Training, batch: Any, weights: list[Tensor], check: Callable[[], None]
) -> Trace:
    model = training.model
    with attributes_preserved(model):
        trace = Recorder(training, weights, check).record(batch, count_rows(batch))
    # A few real rows may miss a layer that others use, and other weights have no stand-in.
    is_outside = np.arange(len(weights)) >= len(list(model.parameters()))
    missed = (trace.weights["ready"] == NEVER) & (is_outside | (not active_fake_mode()))
    trace.weights["ready"][missed & trace.weights["trainable"]] = trace.end - 1
    for place in np.flatnonzero(is_outside):
        trace.users[place].add(None)
    if training.device.type == "cuda":  # it tells `model.device`, so it has to stay there
        trace.users[0].add(None)
    return trace


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs an operator that it cannot fake at length, and such a failure is expected."""
    logger = logging.getLogger("torch")
    children = [
        logger.getChild(each)
        for each in ("_subclasses.fake_tensor", "fx.experimental.symbolic_shapes")
    ]
    before = [each.disabled for each in children]
    try:
        for each in children:
            each.disabled = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for each, disabled in zip(children, before, strict=True):
            each.disabled = disabled


class _AsCuda(TorchFunctionMode):
    """A GPU's attention saves no dropout mask, and its dropout saves one byte for each value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            args, kwargs = (args[:4] + (0.0,) * bool(args[4:]) + args[5:]), dict(kwargs)
            kwargs.pop("dropout_p", None)
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)

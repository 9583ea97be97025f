"""DistributedDataParallel. The passes go round it, but for the last backward pass of a step."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from snugfit.errors import InputError
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.parallel.group import select_device
from snugfit.nn.parallel.rows import OwnRows
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.processes import Passes
from snugfit.nn.training.training import LossFunction, Training
from snugfit.nn.training.trees import map_tensors


class _ReplicaExchange(OwnRows):
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        super().__init__(wrapper.process_group)
        self._wrapper, self._has_exchanged = wrapper, False
        self.words = f"Each of {self.size} processes has this plan. They exchange gradients once."

    def price(self, timeline: StepTimeline) -> None:
        """The wrapper's buckets are allocated, but on a CPU take no memory until they are used."""
        if not (self._has_exchanged or timeline.hardware.is_accelerator):
            weights = timeline.trace.weights
            timeline.hold_always(Category.GRADIENTS, weights["size"][weights["trainable"]].sum())

    def make(self, passes: Passes) -> Tensor:
        with torch.no_grad():  # it shares the buffers now, and then not between the two passes
            self.exchanging(torch.empty(0))
        loss, self._has_exchanged = super().make(passes), True
        return loss

    def exchanging(self, loss: Tensor) -> Tensor:
        """The wrapper takes the loss for its module's output, and so awaits its backward pass."""
        with wrapped_forward(self._wrapper.module, lambda _, output: output):
            return self._wrapper(loss)


def as_replica(training: Training) -> Training:
    wrapper: Any = training.model
    if wrapper.static_graph:
        raise InputError("A plan may change the graph of a step. Drop static_graph=True.")
    loss_fn = partial(_without_exchange, training.loss_fn, wrapper)
    if training.is_moved:
        raise InputError("DistributedDataParallel keeps the model where it is. Drop device.")
    if training.device.type != "cpu":
        select_device(training.device)
    inner = dataclasses.replace(
        training, model=wrapper.module, loss_fn=loss_fn, owners=training.roots
    )
    return inner.with_group(group) if (group := _ReplicaExchange(wrapper)).size > 1 else inner


def _without_exchange(loss_fn: LossFunction, wrapper: Any, module: Any, batch: Any) -> Tensor:
    def forward(_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.device_ids:
            args, kwargs = map_tensors(lambda each: each.to(wrapper.device), (args, kwargs))
        return module(*args, **kwargs)

    with wrapped_forward(wrapper, forward):
        return loss_fn(wrapper, batch)

"""DistributedDataParallel. The passes go round it, but for the last backward pass of a step."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from snugfit.errors import InputError
from snugfit.nn.blocks import wrapped_forward
from snugfit.nn.ledger import Kind, Ledger
from snugfit.nn.parallel.rows import OwnRows
from snugfit.nn.team import Passes
from snugfit.nn.training import LossFunction, Training
from snugfit.nn.trees import map_tensors


class _Replica(OwnRows):
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        super().__init__(wrapper.process_group)
        self._wrapper, self._has_exchanged = wrapper, False
        self.words = f"Each of {self.size} processes has this plan. They exchange gradients once."

    def account(self, ledger: Ledger) -> None:
        """The wrapper's buckets are allocated, but on a CPU take no memory until they are used."""
        if not (self._has_exchanged or ledger.machine.is_cuda):
            weights = ledger.trace.weights
            ledger.hold_always(Kind.GRADIENTS, weights["size"][weights["trainable"]].sum())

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
    team = _Replica(wrapper)
    if team.size == 1:
        return dataclasses.replace(training, model=wrapper.module, loss_fn=loss_fn)
    return dataclasses.replace(training, model=wrapper.module, loss_fn=loss_fn, team=team)


def _without_exchange(loss_fn: LossFunction, wrapper: Any, module: Any, batch: Any) -> Tensor:
    def forward(_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.device_ids:
            args, kwargs = map_tensors(lambda each: each.to(wrapper.device), (args, kwargs))
        return module(*args, **kwargs)

    with wrapped_forward(wrapper, forward):
        return loss_fn(wrapper, batch)

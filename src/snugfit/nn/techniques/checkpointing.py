"""Checkpointing: a block saves only its inputs, and runs again in the backward pass.

It saves the block's activations, and costs its forward pass. The second run sees the generators,
attributes and arguments as the first did, and changes none of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.memory.arrays import Array
from snugfit.nn.ledger import Kind, Ledger
from snugfit.nn.preserving import (
    Generators,
    attributes_preserved,
    autocast_as_now,
    generators_preserved,
)
from snugfit.nn.techniques.saving import Pack, Unpack, saving_by
from snugfit.nn.tracing.log import COPIED_BUFFER_BYTES
from snugfit.nn.trees import map_tensors


def account(ledger: Ledger) -> None:
    if not ledger.mix.checkpointed:
        return
    trace, saves, calls = ledger.trace, ledger.trace.saves, ledger.trace.calls
    again = ledger.calls_of(ledger.mix.checkpointed) & (calls["needed"] <= calls["released"])
    theirs = again[saves["call"]]
    ledger.kept_saves[theirs] = saves["is_input"][theirs]
    remade = saves[theirs & trace.is_inner]
    sizes = trace.storages["size"][remade["storage"]]
    ledger.hold(Kind.ACTIVATIONS, calls["needed"][remade["call"]], remade["released"], sizes)
    moments = calls["needed"][again]
    ledger.hold(Kind.WORKSPACE, moments, moments, trace.passing_bytes[again])
    ledger.spend_each_pass(forward_seconds(ledger)[again].sum())


def forward_seconds(ledger: Ledger) -> Array:
    """Of each call."""
    so_far, calls = np.append(0, ledger.operator_seconds().cumsum()), ledger.trace.calls
    return so_far.take(calls["end"] + 1, mode="clip") - so_far[calls["start"]]


@dataclass(frozen=True)
class Checkpoint:
    block: nn.Module
    device: torch.device
    pack_input: Pack
    pack_remade: Pack

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        replay = _Replay(self, forward, (args, kwargs))
        with saving_by(replay.promise):
            return forward(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _Input:
    unpack: Unpack
    requires_grad: bool


class _AllRemade(Exception):
    """The rest of the block saves nothing."""


class _Replay:
    def __init__(self, checkpoint: Checkpoint, forward: Callable[..., Any], arguments: Any) -> None:
        self._checkpoint, self._forward = checkpoint, forward
        inputs: dict[Tensor, _Input] = {}  # attention asks whether its query is its key

        def saved(tensor: Tensor) -> _Input:
            if tensor not in inputs:
                inputs[tensor] = _Input(checkpoint.pack_input(tensor), tensor.requires_grad)
            return inputs[tensor]

        self._arguments = map_tensors(saved, arguments)
        self._generators = Generators(checkpoint.device)
        self._autocast = autocast_as_now(checkpoint.device.type)
        self._attributes = {module: _snapshot(module) for module in checkpoint.block.modules()}
        self._shapes: list[torch.Size] = []
        self._remade: list[Unpack | None] | None = None

    def promise(self, tensor: Tensor) -> Unpack:
        self._shapes.append(tensor.shape)
        return _Promise(self, len(self._shapes) - 1)

    def take(self, number: int) -> Unpack:
        if self._remade is None:
            self._remade = self._run_again()
        unpack, self._remade[number] = self._remade[number], None
        assert unpack is not None
        return unpack

    def _run_again(self) -> list[Unpack | None]:
        remade: list[Unpack | None] = []

        def collect(tensor: Tensor) -> Unpack:
            if tensor.shape != self._shapes[len(remade)]:
                raise self._mismatch()
            remade.append(self._checkpoint.pack_remade(tensor))
            if len(remade) == len(self._shapes):
                raise _AllRemade
            return _never

        loaded: dict[_Input, Tensor] = {}

        def load(each: _Input) -> Tensor:
            if each not in loaded:
                loaded[each] = each.unpack().detach().requires_grad_(each.requires_grad)
            return loaded[each]

        (args, kwargs), self._arguments = map_tensors(load, self._arguments, _Input), None
        with self._as_it_was(), saving_by(collect), suppress(_AllRemade):
            self._forward(*args, **kwargs)
            raise self._mismatch()
        return remade

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        block, device = self._checkpoint.block, self._checkpoint.device
        with generators_preserved(device), attributes_preserved(block):
            self._generators.restore()
            for module, attributes in self._attributes.items():
                vars(module).update(attributes)
            with torch.enable_grad(), self._autocast():
                yield

    def _mismatch(self) -> RuntimeError:
        return RuntimeError(
            f"{type(self._checkpoint.block).__name__} computed something else when it was run "
            "again on the same inputs. Keep what it remembers in buffers, or raise the limit."
        )


class _Promise:
    """It holds its tensor from the first use on, so that autograd frees that as usual."""

    def __init__(self, replay: _Replay, number: int) -> None:
        self._replay, self._number = replay, number
        self._unpack: Unpack | None = None

    def __call__(self) -> Tensor:
        self._unpack = self._unpack or self._replay.take(self._number)
        return self._unpack()


def _snapshot(module: nn.Module) -> dict[str, Any]:
    """Its attributes, with copies of the generators and small buffers that a pass may change."""

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        return list(value) if type(value) is list else value

    buffers = {
        name: each.clone() if each is not None and each.nbytes <= COPIED_BUFFER_BYTES else each
        for name, each in module._buffers.items()
    }
    return {name: copied(value) for name, value in vars(module).items()} | {"_buffers": buffers}


def _never() -> Tensor:
    raise RuntimeError("A checkpointed block cannot run a backward pass of its own.")

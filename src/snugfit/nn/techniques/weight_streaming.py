"""Streamed weights: each lives in the slower tier, and is resident only while a module uses it.

It saves the weights, and costs reading them twice in each pass. One that came from a mapped file
and is frozen is not copied. The hooks stay between steps, so evaluation streams too.
"""

import weakref
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode

from snugfit.memory.arrays import Array
from snugfit.nn.ledger import Kind, Ledger
from snugfit.nn.mix import Streamed
from snugfit.nn.techniques.saving import Unpack
from snugfit.nn.tiers.tier import LEAST_BYTES, Tier, move_back, move_home, span_of
from snugfit.nn.tracing.trace import Trace


def streamed_weights(trace: Trace, streamed: Streamed) -> Array:
    """Those that the loss function uses outside any module have to stay."""
    if not streamed:
        return np.zeros(trace.weights.size, bool)
    chosen = (trace.weights["size"] >= LEAST_BYTES) & [None not in each for each in trace.users]
    return chosen if streamed == Streamed.ALL else chosen & ~trace.weights["trainable"]


def account(ledger: Ledger) -> None:
    trace, sizes = ledger.trace, ledger.trace.weights["size"]
    chosen = streamed_weights(trace, ledger.mix.streamed)
    ledger.hold_always(Kind.WEIGHTS, sizes[~chosen])
    if not chosen.any():
        return
    uses = trace.weight_uses[chosen[trace.weight_uses["weight"]]]
    ledger.hold(Kind.WEIGHTS, uses["start"], uses["end"], sizes[uses["weight"]])
    for _, start, end, needed, _ in trace.calls[ledger.calls_of(ledger.mix.checkpointed)].tolist():
        inside = uses["weight"][(start <= uses["start"]) & (uses["end"] <= end)]
        ledger.hold(
            Kind.WEIGHTS,
            min(needed, trace.end),
            needed - (needed > trace.end),
            sizes[inside].max(initial=0),
        )
    ledger.spilled += sizes[chosen].sum()
    ledger.spend_each_pass(sizes[uses["weight"]].sum() / ledger.machine.transfer)
    ledger.seconds += 2 * sizes[chosen & trace.weights["trainable"]].sum() / ledger.machine.transfer


class Streaming:
    def __init__(self, model: nn.Module, tier: Tier, device: torch.device) -> None:
        self._model, self._tier, self._device = model, tier, device
        self.homes: dict[Tensor, Tensor] = {}
        self._depths = Counter[Tensor]()  # of the weights in use
        self._hooks = ExitStack()

    def stream(self, users: dict[Tensor, set[str | None]], *, may_copy: bool = True) -> None:
        """Stream these weights and no others, each for the modules that use it."""
        self._hooks.close()
        for weight in self.homes.keys() - users.keys():
            self._restore(weight)
        for weight in users:
            is_only_read = not (weight.requires_grad and may_copy)
            if self._tier.is_home(weight) or (is_only_read and self._tier.adopt(weight)):
                self.homes[weight] = weight.data
            elif may_copy:
                weight.data = self.homes[weight] = move_home(weight, self._tier)
        modules = dict(self._model.named_modules())
        needs = {module: set(module.parameters(recurse=False)) for module in modules.values()}
        for weight, names in users.items():
            for name in names:
                needs[modules[name or ""]].add(weight)
        for module, wanted in needs.items():
            if weights := [weight for weight in wanted if weight in self.homes]:
                enter, leave = _Hook(self._enter, weights), _Hook(self._leave, weights)
                self._hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                self._hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        self.release_all()

    def release_all(self) -> None:
        for weight, home in self.homes.items():
            if self._depths.pop(weight, 0):  # an interrupt skips the hooks
                weight.data = home
            self._tier.release(home)

    def claim(self, tensor: Tensor) -> Unpack | None:
        for weight in self._depths:
            start, end = span_of(weight)
            if start <= tensor.data_ptr() < end and tensor.dtype == weight.dtype:
                offset = (tensor.data_ptr() - start) // tensor.element_size()
                unpack = partial(
                    self._view, self.homes[weight], tensor.shape, tensor.stride(), offset
                )
                weakref.finalize(unpack, self._tier.release, self.homes[weight]).atexit = False
                return unpack
        return None

    def close(self, room: float) -> None:
        """Weights come back while there is `room`. Any others stay valid where they are."""
        self._hooks.close()
        self.release_all()
        for weight in list(self.homes):
            if self._tier.is_home(weight) and weight.nbytes <= room:
                room -= weight.nbytes
                self._restore(weight)
        self.homes.clear()

    def _restore(self, weight: Tensor) -> None:
        if (
            self._tier.is_home(home := self.homes.pop(weight))
            and weight.data_ptr() == home.data_ptr()
        ):
            weight.data = move_back(home, self._tier, self._device)

    def _view(self, home: Tensor, size: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        weight = self._tier.bring(home)
        return weight.as_strided(size, stride, int(weight.storage_offset()) + offset)

    def _enter(self, weights: list[Tensor], *_: object) -> None:
        for weight in () if active_fake_mode() else weights:
            if not self._depths[weight]:
                self.homes[weight] = weight.data  # the user may have given it other data
                weight.data = self._tier.bring(weight.data)
            self._depths[weight] += 1

    def _leave(self, weights: list[Tensor], *_: object) -> None:
        for weight in () if active_fake_mode() else weights:
            self._depths[weight] -= 1
            if self._depths[weight] <= 0:
                del self._depths[weight]
                weight.data = self.homes[weight]
                self._tier.release(weight.data)


class _Hook(partial[None]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model does not stream."""
        return partial, (_do_nothing,)


def _do_nothing(*_: object) -> None:
    pass

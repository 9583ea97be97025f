"""Where the weights and the optimizer's state lie between steps: on the device, or offloaded."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.nn import internals
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.tier import LEAST_BYTES, retrieve, store
from snugfit.nn.training.batches import moved
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in


class Placement:
    def __init__(self, training: Training, device: Device) -> None:
        self._training, self._device, self._tier = training, device, device.tier
        self._weights: set[Tensor] = set()  # that are offloaded
        self._state = set(training.weights())  # whose state is, or would be if it were loaded now
        self._loading: dict[Tensor, dict[str, Tensor]] = {}
        self._is_moved = training.is_moved and not training.group.is_sharded
        self._hooks, optimizer, self._depth = ExitStack(), training.optimizer, 0
        self._hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self._before_load))
        self._hooks.enter_context(optimizer.register_load_state_dict_post_hook(self._after_load))
        for module in training.model.modules() if self._is_moved else ():
            self._hooks.enter_context(wrapped_forward(module, self._with_inputs_moved))

    def arrange(self, weights: set[Tensor], state: set[Tensor]) -> None:
        """Offload these weights and the `state` of these, and have all else on the device."""
        if self._training.group.is_sharded:
            return
        place, tier, self._state = self._device.place, self._tier, state
        if weights - self._weights:
            gc.collect()  # a trace's aliases of the weights would keep their memory
        for weight in weights - self._weights:
            if not (tier.holds(weight) or (not weight.requires_grad and tier.adopt(weight))):
                _assign(weight, store(weight, tier))
            tier.release(weight)
            self._weights.add(weight)
        for weight, own, name in self._entries():
            if self._belongs_in_the_tier(weight, own[name]) and not tier.holds(own[name]):
                own[name] = store(own[name], tier)
        for weight in self._training.weights():
            if weight not in weights and (self._is_moved or weight in self._weights):
                self._bring(weight, place)
        self._move_buffers(place)
        for weight, own, name in self._entries():
            if not self._belongs_in_the_tier(weight, own[name]):
                own[name] = self._brought(own[name], weight.device)

    def close(self, room: float, *, keeps_state: bool) -> None:
        """Back to where the model was, as far as the device has `room`.

        What is left in the tier is a valid tensor. Unless all the weights return to an
        accelerator, the whole model goes to the host.
        """
        self._hooks.close()
        training, is_accelerator = self._training, self._device.hardware.is_accelerator
        if training.group.is_sharded:
            return
        self._device.synchronize()
        place = training.origin
        if is_accelerator and (self._is_moved or sum(w.nbytes for w in self._weights) > room):
            place, room = training.origin if self._is_moved else torch.device("cpu"), math.inf
        for weight in training.weights():
            if (place != training.device or weight in self._weights) and weight.nbytes <= room:
                room -= weight.nbytes
                self._bring(weight, place)
        self._move_buffers(place)
        room = -1 if keeps_state else room
        for weight, own, name in self._entries():
            if self._tier.holds(each := own[name]) and (room := room - each.nbytes) < 0:
                own[name] = self._brought(each, each.device) if is_accelerator else each
            else:
                own[name] = self._brought(each, weight.device)

    def _bring(self, weight: Tensor, place: torch.device) -> None:
        if (data := self._brought(weight, place)) is not weight:
            _assign(weight, data)
        self._weights.discard(weight)

    def _brought(self, tensor: Tensor, place: torch.device) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.to(place)
        is_there = tensor.device == place and not self._tier.owns(tensor)
        return tensor if is_there else retrieve(tensor, self._tier, place)

    def _move_buffers(self, place: torch.device) -> None:
        if not self._device.hardware.is_accelerator:
            return
        new = {buffer: buffer.to(place) for buffer in self._training.model.buffers()}
        for module in self._training.model.modules():
            own = internals.own_buffers(module)
            own.update({name: new[each] for name, each in own.items() if each is not None})
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def _entries(self) -> Iterator[tuple[Tensor, dict[str, Any], str]]:
        """Of the optimizer's state, those that PyTorch keeps beside their weight."""
        for weight, group in self._training.param_groups().items():
            own = self._training.optimizer.state.get(weight, {})
            counts_there = group.get("fused") or group.get("capturable")
            for name in list(own):
                if isinstance(own[name], Tensor) and (name != "step" or counts_there):
                    yield weight, own, name

    def _belongs_in_the_tier(self, weight: Tensor, state: object) -> bool:
        return weight in self._state and is_like(state, weight) and weight.nbytes >= LEAST_BYTES

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """PyTorch would copy all the state to the device, so what is offloaded goes round that."""
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        weights, state = dict(zip(numbers, self._training.param_groups(), strict=False)), {}
        self._loading = {}
        for number, own in saved["state"].items():
            state[number] = dict(own)
            for name, each in own.items() if number in weights else ():
                if self._belongs_in_the_tier(weights[number], each):
                    self._loading.setdefault(weights[number], {})[name] = each
                    state[number][name] = torch.empty(0)
                elif isinstance(each, Tensor) and each.nbytes < LEAST_BYTES:
                    state[number][name] = each.clone()  # or it would keep a mapped file
        return saved | {"state": state}

    def _after_load(self, optimizer: Optimizer) -> None:
        while self._loading:
            weight, own = self._loading.popitem()
            for name, each in own.items():
                dtype = weight.dtype if weight.is_floating_point() else None  # as PyTorch casts it
                optimizer.state[weight][name] = store(each, self._tier, dtype)

    def _with_inputs_moved(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """To code that takes the model to be where it started, it answers there."""
        origin, is_outermost = self._training.origin, not self._depth
        is_from_afar = is_outermost and {x.device for x in tensors_in((args, kwargs))} == {origin}
        if is_from_afar and {x.device for x in self._training.model.parameters()} != {origin}:
            args, kwargs = moved((args, kwargs), self._device.place)
        self._depth += 1
        try:
            output = forward(*args, **kwargs)
        finally:
            self._depth -= 1
        return moved(output, origin) if is_from_afar else output


def is_like(state: object, weight: Tensor) -> bool:
    """Whether it has a value for each of the weight's."""
    is_dense = isinstance(state, Tensor) and state.layout == torch.strided
    return is_dense and weight.ndim > 0 and state.shape == weight.shape  # type: ignore[attr-defined]


def _assign(weight: Tensor, data: Tensor) -> None:
    gradient, weight.grad = weight.grad, None
    internals.set_data(weight, data)
    weight.grad = None if gradient is None else gradient.to(data.device)

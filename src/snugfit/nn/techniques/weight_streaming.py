"""Streamed weights: each lies in the slower tier, and is fetched only while a module uses it.

It saves the weights, and costs reading them twice in each pass. On an accelerator, their gradients
and optimizer state lie beside them on the host, which makes their update. A frozen weight from a
mapped file is not copied. Streaming goes on between steps, so that evaluation works.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.memory.arrays import Array
from snugfit.nn import internals
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.tier import LEAST_BYTES, TierFullError, span_of
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.saved_tensors import Unpack
from snugfit.nn.techniques.sliced_update import SlicedUpdate
from snugfit.nn.techniques.strategy import Strategy, Technique
from snugfit.nn.tracing.trace import Trace
from snugfit.nn.training.blocks import wrapped_forward

_HOST_UPDATE = 3  # takes as long as so many transfers of a weight, with its gradient and state
_COMPUTED = {"T", "mT", "H", "mH", "data", "real", "imag"}  # attributes that have its values
_FACTS = {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "__len__"}
_FACTS |= {"__hash__", "__set__", "is_complex", "is_contiguous", "register_hook"}


@dataclass(frozen=True)
class WeightStreaming(Technique):
    name, errors, only_moves_data, is_lasting = "Streamed weights", (TierFullError,), True, True
    trainable: bool = False  # too, and not only the frozen ones

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        training, group = workload.training, workload.training.group
        if training.compile or group.is_sharded or group.is_pipeline:
            return []
        if not workload.hardware.can_store:
            return []
        if workload.hardware.is_accelerator:  # DDP's buckets, and captured steps, stay there
            groups = training.optimizer.param_groups
            may_train = group.size == 1 and not any(each.get("capturable") for each in groups)
        else:
            may_train = not SlicedUpdate.obstacle(workload)
        frozen, every = (cls(each).chosen(workload.trace).sum() for each in (False, True))
        return [cls()] * bool(frozen) + [cls(True)] * bool(may_train and every > frozen)

    def suits(self, strategy: Strategy, workload: Workload) -> bool:
        needs_slices = self.trainable and not workload.hardware.is_accelerator
        return SlicedUpdate in strategy.kinds or not needs_slices

    def joined(self, other: Self) -> Self:
        return replace(self, trainable=self.trainable or other.trainable)

    def chosen(self, trace: Trace) -> Array:
        """Those that the loss function uses outside any module have to stay."""
        weights, is_inside = trace.weights, [None not in each for each in trace.users]
        chosen = (weights["size"] >= LEAST_BYTES) & weights["movable"] & is_inside
        return chosen & (self.trainable | ~weights["trainable"])

    def price(self, timeline: StepTimeline) -> None:
        trace, sizes, use = timeline.trace, timeline.workload.sizes, timeline.workload.optimizer
        timeline.kept_weights &= ~(chosen := self.chosen(trace))
        uses, trained = trace.weight_uses[chosen[trace.weight_uses["weight"]]], timeline.is_updated
        timeline.hold(Category.WEIGHTS, uses["start"], uses["end"], sizes[uses["weight"]])
        for _, start, end, needed, _ in trace.calls[timeline.recomputed].tolist():
            inside = uses[(start <= uses["start"]) & (uses["end"] <= end)]
            most = (inside["start"][:, None] == inside["start"]) @ sizes[inside["weight"]]
            timeline.hold(Category.WEIGHTS, needed, needed, most.max(initial=0))
        timeline.offload(sizes[chosen], 0)
        timeline.spend_each_pass(sizes[uses["weight"]].sum() / timeline.hardware.transfer)
        if not timeline.hardware.is_accelerator:
            timeline.seconds += 2 * sizes[chosen & trained].sum() / timeline.hardware.transfer
            return
        graded = chosen & timeline.has_gradient
        timeline.offload(sizes[graded], timeline.passes + _HOST_UPDATE)
        timeline.offload(sizes[graded & timeline.accumulates], 0)
        on_host = [*use.state[chosen & trained], *use.temporaries(sizes[chosen & trained])]
        timeline.offloaded_bytes += sum(on_host)
        for each in (timeline.kept_gradients, timeline.kept_state, timeline.updated_here):
            each &= ~chosen

    def apply(self, execution: Execution) -> None:
        training, weights = execution.training, execution.training.weights()
        places = np.flatnonzero(self.chosen(execution.trace))
        users = {weights[place]: execution.trace.users[place] for place in places}
        execution.offloaded_weights.update(users)
        streaming = _Streaming(training.model, users, execution.device)
        execution.lasting.enter_context(streaming.installed())
        execution.around_step.append(streaming.scope)
        execution.claims.insert(0, streaming.claim)

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        weights = "weights" if self.trainable else "frozen weights"
        updated = ", and updated there" * (self.trainable and workload.hardware.is_accelerator)
        yield f"{weights} {workload.hardware.tier}, brought in as they are used{updated}"


class _Streaming:
    """For a module's call, a fetched copy takes the weight's place among its owners' parameters."""

    def __init__(self, model: nn.Module, users: dict[Tensor, Any], device: Device) -> None:
        self._model, self._users, self.device = model, users, device
        self._places: dict[Tensor, list[tuple[dict[str, Any], str]]] = {each: [] for each in users}
        for own in map(internals.own_parameters, model.modules()):
            for name, weight in own.items():
                self._places.get(weight, []).append((own, name))
        self._fetched: dict[Tensor, Tensor] = {}
        self._scopes: list[list[Tensor]] = []  # of the running calls, with what each has fetched

    @contextmanager
    def installed(self) -> Iterator[None]:
        needs: dict[str, list[Tensor]] = {}
        for weight, names in self._users.items():
            for name in names:
                needs.setdefault(name, []).append(weight)
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                own = [each for each in module.parameters(recurse=False) if each in self._users]
                if name in needs or any(each in self._users for each in module.parameters()):
                    wrapper = partial(self._run, [*own, *needs.get(name, ())])
                    stack.enter_context(wrapped_forward(module, wrapper))
            yield

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is fetched in the block is given up after it."""
        is_outermost = not self._scopes
        self._scopes.append([])
        for weight in self._users if is_outermost and self.device.hardware.is_accelerator else ():
            weight.__class__, _Offloaded.owners[id(weight)] = _Offloaded, self
        try:
            yield
        finally:
            for weight in self._scopes.pop():
                self._replace(weight, self._fetched.pop(weight), weight)
                self.device.tier.release(weight)
            for weight in self._users if is_outermost else ():
                weight.__class__ = nn.Parameter
                _Offloaded.owners.pop(id(weight), None)
                self.device.tier.release(weight)

    def fetched(self, weight: Tensor) -> Tensor:
        if weight not in self._fetched:
            copy = weight
            if self.device.hardware.is_accelerator:
                # It may be asked for without gradients first, and then with them.
                with internals.as_plain_tensors(), torch.enable_grad():
                    copy = _Fetch.apply(weight, self.device)
            self._fetched[weight] = copy
            self._scopes[-1].append(weight)
            self._replace(weight, weight, copy)
        return self._fetched[weight]

    def claim(self, tensor: Tensor) -> Unpack | None:
        for weight, copy in self._fetched.items():
            start, end = span_of(copy)
            if start <= tensor.data_ptr() < end and tensor.dtype == weight.dtype:
                offset = (tensor.data_ptr() - start) // tensor.element_size()
                unpack = partial(self._view, weight, tensor.shape, tensor.stride(), offset)
                weakref.finalize(unpack, self.device.tier.release, weight).atexit = False
                return unpack
        return None

    def _run(
        self, weights: list[Tensor], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_substituted():
            return forward(*args, **kwargs)
        with self.scope():
            for weight in weights:
                self.fetched(weight)
            return forward(*args, **kwargs)

    def _is_substituted(self) -> bool:
        """As in a trace, which has its own tensors in place of all the weights."""
        return not self._scopes and not any(
            own.get(name) is weight for weight, each in self._places.items() for own, name in each
        )

    def _replace(self, weight: Tensor, old: Tensor, new: Tensor) -> None:
        for own, name in self._places[weight]:
            if own.get(name) is old:
                own[name] = new

    def _view(self, weight: Tensor, size: Any, stride: tuple[int, ...], offset: int) -> Tensor:
        with internals.as_plain_tensors():
            copy = self.device.tier.fetch(weight.detach())
        return copy.as_strided(size, stride, int(copy.storage_offset()) + offset)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, device: Device) -> Tensor:
        context.device = device
        return device.tier.fetch(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient.layout != torch.strided:
            return gradient.cpu(), None
        return context.device.tier.empty_like(gradient).copy_(gradient), None


class _Offloaded(nn.Parameter):
    """A streamed weight during a pass. It reports the accelerator, and is fetched for any use."""

    owners: ClassVar[dict[int, _Streaming]] = {}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_attribute else func.__name__
        if name in ("device", "is_cuda", "is_cpu", "get_device"):
            return func(torch.empty(0, device=cls.owners[id(args[0])].device.place))
        if name in _FACTS or (is_attribute and name not in _COMPUTED):
            with internals.as_plain_tensors():
                return func(*args, **kwargs or {})
        args, kwargs = internals.tree_map_only(
            cls, lambda each: cls.owners[id(each)].fetched(each), (args, kwargs or {})
        )
        return func(*args, **kwargs)

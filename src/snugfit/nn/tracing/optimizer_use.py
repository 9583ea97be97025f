"""What an optimizer keeps and what its step takes, learned from a twin of it on tiny weights."""

import copy
import math
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.memory.arrays import Array
from snugfit.nn.tracing.lifetimes import Lifetimes
from snugfit.nn.tracing.trace import held
from snugfit.nn.training.snapshot import preserved
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in

# All different, so a state's axes show where they came from. Under 4096 values none is quantised.
_SIDES = (67, 71, 2, 3, 5, 7, 11, 13)
_AS_ADAM = 2.0  # states for each weight, and temporaries, of an optimizer that has no twin


class OptimizerUse(NamedTuple):
    """Temporaries are in units of the weights' sizes."""

    updated: Array  # which weights it has
    state: Array  # bytes for each weight
    of_one: float  # while it updates one weight
    of_the_last: float  # that are left over from the weight before
    of_all: float  # where it updates all at once

    def temporaries(self, sizes: Array) -> Array:
        """The blocks that one step takes to update weights of these sizes."""
        *_, second, largest = np.sort(np.append(sizes, [0, 0]))
        return np.append(self.of_all * sizes, [self.of_one * largest, self.of_the_last * second])


def twin_of(optimizer: Optimizer) -> Optimizer:
    """With its settings, but no weights, state, hooks or scheduler."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("step", "state", "param_groups"):
            vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else copy.copy(value)
    vars(twin).update(state=defaultdict(dict), param_groups=[])
    return twin


def optimizer_use(training: Training, *, on_cuda: bool) -> OptimizerUse:
    groups, weights = training.param_groups(), training.weights()
    updated = np.array([weight.requires_grad and weight in groups for weight in weights])
    sizes = updated * np.array([float(weight.nbytes) for weight in weights])
    assumed = OptimizerUse(updated, _AS_ADAM * sizes, _AS_ADAM, 0.0, 0.0)
    if any(isinstance(each, Optimizer) for each in vars(training.optimizer).values()):
        return assumed  # a twin of a wrapper would step the optimizer inside it
    twins: dict[tuple[object, ...], _Twin] = {}
    state = np.zeros(len(weights))
    try:
        with preserved(training.device):
            for place in np.flatnonzero(updated):
                weight, group = weights[place], groups[weights[place]]
                if (key := (id(group), weight.ndim, weight.dtype)) not in twins:
                    twins[key] = _Twin(training.optimizer, group, weight, on_cuda)
                state[place] = twins[key].state_bytes(weight)
            largest = weights[int(sizes.argmax())]
            of_largest = _Twin(training.optimizer, groups[largest], largest, on_cuda)
            one, two, three = map(of_largest.temporaries, (1, 2, 3))
    except Exception:  # it wants something of its weights, such as sparse gradients
        return assumed
    of_all = max(three - two, 0)
    return OptimizerUse(updated, state, max(one - of_all, 0), max(two - one - of_all, 0), of_all)


class _Twin:
    def __init__(
        self, optimizer: Optimizer, group: dict[str, Any], like: Tensor, on_cuda: bool
    ) -> None:
        self._optimizer, self._like = optimizer, like
        self._group = {
            name: copy.deepcopy(each) for name, each in group.items() if name != "params"
        }
        if on_cuda and group.get("foreach", False) is None and not group.get("fused"):
            self._group["foreach"] = True
        self._state = tensors_in(list(self._stepped(1).state.values()))

    def state_bytes(self, weight: Tensor) -> float:
        sides = dict(zip(_SIDES, weight.shape, strict=False)) | {1: 1}
        share = weight.numel() / math.prod(_SIDES[: weight.ndim])
        return sum(
            math.prod(map(sides.__getitem__, each.shape)) * each.element_size()
            if sides.keys() >= set(each.shape)
            else each.nbytes * share
            for each in self._state
        )

    def temporaries(self, count: int) -> float:
        twin, hidden = self._stepped(count), [0.0]
        with Lifetimes(lambda call, _, *both: hidden.append(call.scratch(*both))) as lifetimes:
            twin.step()
        spans = [
            (s.born, lifetimes.now if s.died is None else s.died, s.size) for s in lifetimes.made
        ]
        born, died, sizes = np.array(spans, np.int64).reshape(-1, 3).T
        peak = held(born, died, sizes, lifetimes.now + 1).max() + max(hidden)
        return round(peak / twin.param_groups[0]["params"][0].nbytes, 1)

    def _stepped(self, count: int) -> Optimizer:
        like, twin = self._like, twin_of(self._optimizer)
        device = torch.device("cpu") if like.is_meta else like.device
        weights = [
            torch.ones(_SIDES[: like.ndim], dtype=like.dtype, device=device) for _ in range(count)
        ]
        for weight in weights:
            weight.requires_grad_().grad = torch.ones_like(weight)
        twin.param_groups.append(self._group | {"params": weights})
        twin.step()
        return twin

"""The update, weight by weight and slice by slice, by a twin of the user's optimizer.

It saves the update's temporaries, and lets gradients, state and weights lie in the slower tier.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.devices.tier import SLICE_BYTES, slices_of
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.gradients import Gradient
from snugfit.nn.running.placement import is_like
from snugfit.nn.techniques.strategy import Technique
from snugfit.nn.tracing.optimizer_use import twin_of

_ELEMENTWISE = "SGD Adam AdamW Adadelta Adagrad Adamax NAdam RAdam RMSprop"
_WEIGHT_BY_WEIGHT = (
    "torch.optim.Adafactor",
    "torch.optim._adafactor.Adafactor",
    "transformers.optimization.Adafactor",
)
_OPERATORS_PER_SLICE = 30


class SlicedUpdate(Technique):
    name, acts_on_passes = "A sliced update", False

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        kind = type(optimizer := workload.training.optimizer)
        if workload.training.group.is_sharded:
            return "the weights are sharded"
        is_known = f"{kind.__module__}.{kind.__name__}" in _WEIGHT_BY_WEIGHT
        if not (is_known or _is_elementwise(optimizer)):
            return f"{kind.__name__} is not known to treat each weight by itself"
        if workload.training.step_pre_hooks():
            return "a hook runs before the optimizer's step, and may need all the gradients"
        return None

    def price(self, timeline: StepTimeline) -> None:
        (training, _, hardware, use, sizes), here = timeline.workload, timeline.updated_here
        sizes, state, timeline.updated_whole = sizes[here], use.state[here], False
        pieces = np.minimum(sizes, SLICE_BYTES) if _is_elementwise(training.optimizer) else sizes
        fetched = (~timeline.kept_weights[here]).astype(int) + ~timeline.kept_gradients[here]
        copies = use.of_one + use.of_all + fetched + 2 * state / sizes.clip(1)
        end = timeline.trace.end
        timeline.hold(Category.WORKSPACE, end, end, (copies * pieces).max(initial=0))
        slices = (sizes / pieces.clip(1)).sum()
        timeline.seconds += _OPERATORS_PER_SLICE * hardware.operator_seconds * slices

    def apply(self, execution: Execution) -> None:
        execution.update_weight = _Updater(execution).update

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield "the update in slices"


def _is_elementwise(optimizer: Optimizer) -> bool:
    return type(optimizer) in [getattr(torch.optim, name) for name in _ELEMENTWISE.split()]


class _Updater:
    """It computes where the weight lies, so the host updates one that an accelerator streams."""

    def __init__(self, execution: Execution) -> None:
        self._optimizer, self._tier = execution.training.optimizer, execution.device.tier
        self._offloaded, self._twin = execution.offloaded_state, twin_of(self._optimizer)

    @torch.no_grad()
    def update(self, weight: Tensor, group: dict[str, Any], gradient: Gradient) -> None:
        before = self._optimizer.state.get(weight, {})
        after, values = dict(before), gradient.values
        is_sliced = _is_elementwise(self._optimizer) and not values.is_sparse

        def fetched(stored: Tensor) -> Tensor:
            return stored if stored.device == weight.device else self._tier.fetch(stored)

        for part in slices_of(weight) if is_sliced else [...]:
            piece, slope = weight.detach()[part], values if part is ... else values[part]
            piece.grad = fetched(slope)
            if gradient.factor != 1:
                piece.grad = piece.grad * gradient.factor
            state = {
                name: fetched(each[part]) if is_like(each, weight) else _copied(each)
                for name, each in before.items()
            }
            for name, each in self._stepped(group, piece, state).items():
                if not is_like(each, piece):
                    after[name] = each
                    continue
                if after.get(name) is None:
                    after[name] = self._new_state(weight, each.dtype)
                if each.data_ptr() != (place := after[name][part]).data_ptr():
                    place.copy_(each, non_blocking=True)
                self._tier.release(place)
            for each in (piece, slope)[: 2 - values.is_sparse]:
                self._tier.release(each)
        if after:
            self._optimizer.state[weight] = after

    def _new_state(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        like = torch.empty_like(weight, dtype=dtype, device="meta")
        if weight in self._offloaded:
            return self._tier.empty_like(like)
        return torch.empty_like(like, device=weight.device)

    def _stepped(
        self, group: dict[str, Any], piece: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        self._twin.param_groups[:] = [group | {"params": [piece]}]
        self._twin.state[piece] = state
        for name in ("grad_scale", "found_inf"):  # which `GradScaler` gives a fused optimizer
            vars(self._twin)[name] = vars(self._optimizer).get(name)
        try:
            self._twin.step()
            return self._twin.state[piece]
        finally:
            self._twin.param_groups.clear()
            self._twin.state.clear()


def _copied(state: object) -> object:
    """Each slice counts the step anew."""
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)

"""The update, weight by weight and slice by slice, by a twin of the user's optimizer.

That saves the update's temporaries. Inside the backward pass it saves the gradients too, and with
the state in the slower tier it saves that, for a read and a write of it in each step.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.nn.ledger import Kind, Ledger
from snugfit.nn.mix import Streamed, Update
from snugfit.nn.tiers.tier import LEAST_BYTES, SLICE_BYTES, Tier, move_back, move_home, slices_of
from snugfit.nn.tracing.optimizer_use import twin_of
from snugfit.nn.tracing.trace import NEVER
from snugfit.nn.training import Training

_ELEMENTWISE = "SGD Adam AdamW Adadelta Adagrad Adamax NAdam RAdam RMSprop"
_WEIGHT_BY_WEIGHT = (
    "torch.optim.Adafactor",
    "torch.optim._adafactor.Adafactor",
    "transformers.optimization.Adafactor",
)
_OPERATORS_PER_SLICE = 30
_SPARSE_TEMPORARIES = 3


def is_elementwise(optimizer: Optimizer) -> bool:
    return type(optimizer) in [getattr(torch.optim, name) for name in _ELEMENTWISE.split()]


def obstacle(training: Training) -> str | None:
    """Why its update must be made whole."""
    optimizer, hosting = training.optimizer, training.hosting
    kind, hooks = type(optimizer), optimizer._optimizer_step_pre_hooks.values()
    if (
        not is_elementwise(optimizer)
        and f"{kind.__module__}.{kind.__name__}" not in _WEIGHT_BY_WEIGHT
    ):
        return f"{kind.__name__} is not known to treat each weight by itself"
    if hosting and hosting.loss_scale:
        return "the trainer's loss scaling may skip the step"
    if any(not hosting or hook is not hosting.update_hook for hook in hooks):
        return "a hook runs before the optimizer's step, and may need all the gradients"
    return None


def account(ledger: Ledger) -> None:
    trace, mix, use, machine = ledger.trace, ledger.mix, ledger.setting.optimizer, ledger.machine
    sizes, ready = trace.weights["size"], trace.weights["ready"]
    updated, graded = use.updated & (ready != NEVER), ready != NEVER
    state, early = use.state * updated, mix.update == Update.IN_BACKWARD
    away = (state >= LEAST_BYTES) & (state >= sizes) & mix.state_offloaded
    ledger.hold_always(Kind.OPTIMIZER_STATE, state[~away])
    lasting = graded & ~(updated & early)
    since = 0 if ledger.passes > 1 else ready[lasting] + 1
    ledger.hold_always(Kind.GRADIENTS, sizes[graded].sum() * ledger.setting.keeps_gradients)
    ledger.hold(Kind.GRADIENTS, since, trace.end, sizes[lasting])
    sparse = trace.sparse_bytes_per_row * ledger.setting.rows
    ledger.hold_always(Kind.GRADIENTS, 2 * sparse)  # adding to one copies it
    ledger.hold(Kind.WORKSPACE, trace.end, trace.end, _SPARSE_TEMPORARIES * sparse)
    ledger.spilled += state[away].sum()
    ledger.seconds += 2 * state[away].sum() / machine.transfer
    ledger.seconds += 4 * (sizes[updated].sum() + state.sum()) / machine.bandwidth
    if mix.update == Update.WHOLE:
        *_, second, largest = np.sort(np.append(sizes[updated], [0, 0]))
        for size in (use.of_one * largest, use.of_the_last * second, use.of_all * sizes[updated]):
            ledger.hold(Kind.WORKSPACE, trace.end, trace.end, size)
        return
    sizes, state, moments = sizes[updated], state[updated], ready[updated]
    pieces = np.minimum(sizes, SLICE_BYTES) if ledger.setting.is_elementwise else sizes
    copies = use.of_one + use.of_all + (mix.streamed == Streamed.ALL) + 2 * state / sizes.clip(1)
    most = np.zeros(trace.end + 1)
    np.maximum.at(most, np.where(early, moments, trace.end), copies * pieces)
    busy = np.flatnonzero(most)
    ledger.hold(Kind.WORKSPACE, busy, busy, most[busy])
    ledger.seconds += (
        _OPERATORS_PER_SLICE * machine.operator_seconds * (sizes / pieces.clip(1)).sum()
    )


class SlicedUpdate:
    def __init__(self, training: Training, tier: Tier, *, offloads: bool) -> None:
        self._optimizer, self._device = training.optimizer, training.device
        self._groups = training.groups()
        self._tier, self._offloads = tier, offloads
        self._twin = twin_of(training.optimizer)
        self.has_begun = False

    @contextmanager
    def inside_backward(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for weight in self._groups:
                if weight.requires_grad:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(self.update))
            yield

    def finish(self) -> None:
        """It leaves no gradient, so the optimizer's own step then changes nothing."""
        for weight in self._groups:
            self.update(weight)

    @torch.no_grad()
    def update(self, weight: Tensor) -> None:
        if (gradient := weight.grad) is None:
            return
        self.has_begun = True
        before = self._optimizer.state.get(weight, {})
        after = dict(before)
        sliced = is_elementwise(self._optimizer) and not gradient.is_sparse
        for part in slices_of(weight) if sliced else [...]:
            place = weight.detach()[part]
            piece = self._brought(place)
            piece.grad = gradient if part is ... else gradient[part]
            state = {
                name: self._brought(each[part]) if _is_like(each, weight) else _copied(each)
                for name, each in before.items()
            }
            for name, each in self._stepped(self._groups[weight], piece, state).items():
                if not _is_like(each, piece):
                    after[name] = each
                    continue
                if after.get(name) is None:
                    away = self._offloads and weight.nbytes >= LEAST_BYTES
                    like = torch.empty_like(weight, dtype=each.dtype, device="meta")
                    after[name] = (
                        self._tier.new_home(like)
                        if away
                        else torch.empty_like(like, device=self._device)
                    )
                self._put_back(each, after[name][part])
            self._put_back(piece, place)
        if after:
            self._optimizer.state[weight] = after
        weight.grad = None

    def _stepped(
        self, group: dict[str, Any], piece: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        self._twin.param_groups[:] = [group | {"params": [piece]}]
        self._twin.state[piece] = state
        self._twin.step()
        self._twin.param_groups.clear()
        return self._twin.state.pop(piece)

    def _brought(self, place: Tensor) -> Tensor:
        return self._tier.bring(place) if self._tier.is_home(place) else place

    def _put_back(self, tensor: Tensor, place: Tensor) -> None:
        if tensor.data_ptr() != place.data_ptr():
            place.copy_(tensor)
        self._tier.release(place)


def send_state_away(optimizer: Optimizer, tier: Tier) -> None:
    """It may have come from earlier steps, or from `load_state_dict`."""
    for weight, state in optimizer.state.items():
        for name, each in state.items():
            if _is_like(each, weight) and each.nbytes >= LEAST_BYTES:
                state[name] = each if tier.is_home(each) else move_home(each, tier)
                tier.release(state[name])


def bring_state_back(training: Training, tier: Tier, room: float) -> None:
    """For as long as there is `room`."""
    for weight, state in training.optimizer.state.items():
        for name, each in state.items():
            if _is_like(each, weight) and tier.is_home(each) and each.nbytes <= room:
                state[name], room = move_back(each, tier, training.device), room - each.nbytes


def _is_like(state: object, weight: Tensor) -> bool:
    is_dense = isinstance(state, Tensor) and state.layout == torch.strided
    return is_dense and weight.ndim > 0 and state.shape == weight.shape  # type: ignore[attr-defined]


def _copied(state: object) -> object:
    """Each slice counts the step anew."""
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)

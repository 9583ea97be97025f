"""What the user trains, checked."""

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.nn import internals
from snugfit.nn.training.blocks import find_blocks
from snugfit.nn.training.origins import is_frameworks
from snugfit.nn.training.processes import ProcessGroup

LossFunction = Callable[[Any, Any], Tensor]
PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass
class Hosting:
    """Another's loop, which calls the model, takes the loss and makes the backward pass."""

    accumulates: bool  # whether a backward pass may begin with the gradients of another
    keeps_outputs: bool  # of the model, through the backward pass
    # Each module's calls before one backward pass, once they have not fitted side by side.
    repeats: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Training:
    model: nn.Module
    optimizer: Optimizer
    loss_fn: LossFunction
    precision: str | None = None
    max_grad_norm: float | None = None
    compile: bool = False
    same_masks: bool = False
    hosting: Hosting | None = None
    group: ProcessGroup = field(default_factory=ProcessGroup)
    target: torch.device | None = None  # where it computes, if not where the model is
    owners: tuple[object, ...] = ()  # of the user's state that a wrapper of `loss_fn` hides
    origin: torch.device = field(init=False)  # where the model was

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) or not isinstance(self.optimizer, Optimizer):
            raise InputError(
                "Give a torch.nn.Module and then its optimizer, not "
                f"{type(self.model).__name__} and {type(self.optimizer).__name__}."
            )
        if not callable(self.loss_fn) or type(self.loss_fn).__module__ == nn.MSELoss.__module__:
            raise InputError(
                "loss_fn must be a function, which is called as loss_fn(model, batch), such as "
                "lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f'precision is {self.precision!r}. Use "bfloat16", "float16" or None.')
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise InputError(f"max_grad_norm is {self.max_grad_norm}. Make it positive, or None.")
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(
                f"{type(self.optimizer).__name__} needs a closure, and a plan makes one pass a "
                "step. Use an optimizer that does not."
            )
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise InputError("The model has lazy layers without a size. Run one batch through it.")
        if not set(self.model.parameters()) & set(self.param_groups()):
            raise InputError(
                "The optimizer has none of the model's weights. Make it from model.parameters()."
            )
        trained = {weight.dtype for weight in self.param_groups() if weight.requires_grad}
        if self.precision == "float16" and torch.float16 in trained:
            raise InputError("Loss scaling needs the trained weights in float32. Cast those.")
        devices = {weight.device for weight in self.model.parameters()}
        if len(devices) > 1:
            places = " and ".join(sorted(map(str, devices)))
            raise InputError(f"The model is on {places}. Move it to the CPU or to one GPU.")
        object.__setattr__(self, "origin", devices.pop())

    @property
    def device(self) -> torch.device:
        return self.target or self.origin

    @property
    def is_moved(self) -> bool:
        """Whether it computes elsewhere than where the model was."""
        return self.device != self.origin

    @property
    def accumulates(self) -> bool:
        return bool(self.hosting and self.hosting.accumulates)

    def repeats_of(self, batch: Any) -> int:
        """How many calls of this batch's module come before one backward pass."""
        return max(1, self.hosting.repeats[batch.name]) if self.hosting else 1

    @property
    def roots(self) -> tuple[object, ...]:
        """From which the user's state can be reached."""
        return *self.model.modules(), self.loss_fn, *self.owners

    @functools.cached_property
    def blocks(self) -> dict[str, nn.Module]:
        return find_blocks(self.model)

    def with_group(self, group: ProcessGroup) -> "Training":
        """Unlike `replace`, this does not look at where the weights are now."""
        object.__setattr__(other := copy.copy(self), "group", group)
        return other

    def param_groups(self) -> dict[Tensor, dict[str, Any]]:
        return {
            weight: group for group in self.optimizer.param_groups for weight in group["params"]
        }

    def weights(self) -> list[Tensor]:
        """The model's, and then any others of the optimizer."""
        return list(dict.fromkeys([*self.model.parameters(), *self.param_groups()]))

    def named_tensors(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def step_pre_hooks(self) -> list[object]:
        """The user's, on the optimizer."""
        return [x for x in internals.step_pre_hooks(self.optimizer) if not is_frameworks(x)]

    def has_gradient_hooks(self) -> bool:
        modules, weights = self.model.modules(), self.weights()
        return any(map(internals.has_backward_hooks, modules)) or any(map(has_hooks, weights))

    def names(self) -> list[list[str]]:
        """Of each of the model's weights. One that is tied has several."""
        found: dict[Tensor, list[str]] = {}
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            found.setdefault(weight, []).append(name)
        return list(found.values())

    def loss(self, batch: Any) -> Tensor:
        kind = self.device.type.replace("meta", "cpu")
        if self.precision:
            # The cache would keep a half-precision copy of every weight through the forward pass.
            with torch.autocast(kind, PRECISIONS[self.precision], cache_enabled=False):
                loss = self.loss_fn(self.model, batch)
        else:
            loss = self.loss_fn(self.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise InputError(
                f"loss_fn must return a tensor of one number, and returned {found}. "
                "Return the mean loss. A Hugging Face model has one only if it is given labels."
            )
        if not loss.requires_grad:
            raise InputError(
                "The loss depends on no weight that requires a gradient. Unfreeze some, and do not "
                "detach the loss or call this under torch.no_grad()."
            )
        return loss


def has_hooks(weight: Tensor) -> bool:
    return bool(internals.gradient_hooks(weight) or internals.post_accumulate_hooks(weight))

"""A plan that is the guest of another's loop.

The loop asks for a loss. The plan runs the forward and the backward pass there and then, and
returns a loss whose own backward pass only hands the gradients over. So the loop scales,
accumulates, clips, steps and logs as it always does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.memory.limits import LimitSetting
from snugfit.nn.plans import Plan, room_and_tier
from snugfit.nn.training import Training
from snugfit.runtime.files import PathLike


class Limits(NamedTuple):
    memory_limit: LimitSetting
    device_memory_limit: LimitSetting
    spill_dir: PathLike | None
    same_masks: bool


def check_one_process(processes: int) -> None:
    if processes > 1:
        raise InputError(
            f"The trainer uses {processes} devices, and a limit inside it works on one. Use one."
        )


class HostedPlan(Plan):
    def __init__(self, training: Training, limits: Limits, batch: Any) -> None:
        assert training.hosting is not None
        self._hosting, self._hook = training.hosting, None
        super().__init__(training, *room_and_tier(training, *limits[:3]), batch)
        self._hosting.update_hook = hook = self._before_step
        self._hook = training.optimizer.register_step_pre_hook(hook)

    def loss(self, batch: Any) -> Tensor:
        """The weights' gradients stay as they are until its backward pass."""
        weights, earlier_peak = self._training.weights(), self._room.peak()
        self._repertoire.decision_for(batch)  # while the earlier gradients can still be counted
        earlier = [weight.grad for weight in weights]
        try:
            with self._enforced(), self._tier.in_step():
                value = self._backward(batch)
            found = {weight: weight.grad for weight in weights if weight.grad is not None}
        finally:
            for weight, gradient in zip(weights, earlier, strict=True):
                weight.grad = gradient
        self._warn_if_over_the_limit(earlier_peak)
        scale = self._hosting.loss_scale() if self._hosting.loss_scale else 1.0
        return _HandOver.apply(value.requires_grad_(), found, scale)

    @property
    def is_splitting(self) -> bool:
        """Whether the loss function is now being run on a micro-batch, and not for a trace."""
        return self._stepper.is_splitting

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        super().close()

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` start with the optimizer. A closure makes the gradients, so it goes first."""
        closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            self._update()
            return None

        def and_update() -> Any:
            loss = closure()
            self._update()
            return loss

        return args[:1], kwargs | {"closure": and_update}

    def _update(self) -> None:
        with self._enforced(), self._tier.in_step():
            self._stepper.update_slices()
        self._planner.stepped()


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, value: Tensor, gradients: dict[Tensor, Tensor], scale: float
    ) -> Tensor:
        context.gradients, context.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[None, None, None]:
        share = float(factor) / context.scale
        while context.gradients:
            weight, gradient = context.gradients.popitem()
            if share != 1:
                gradient.mul_(share)
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return None, None, None

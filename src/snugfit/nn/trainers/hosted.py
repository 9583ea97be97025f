"""A plan that is the guest of another's loop.

The loop asks for a loss. The plan runs the forward and the backward pass there and then, and
returns a loss whose own backward pass only hands the gradients over. So the loop scales,
accumulates, clips, steps and logs as it always does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.nn.limits import Limits
from snugfit.nn.plans import Plan
from snugfit.nn.training.training import Training


def check_one_process(processes: int) -> None:
    if processes > 1:
        raise InputError(
            f"The trainer uses {processes} devices, and a limit inside it works on one. Use one."
        )


class HostedPlan(Plan):
    def __init__(self, training: Training, limits: Limits, batch: Any) -> None:
        assert training.hosting is not None
        self._hosting = training.hosting
        limits.warn_if_only_on_the_host(training := limits.aimed(training))
        super().__init__(training, limits.device_for(training), batch)
        self._hook = training.optimizer.register_step_pre_hook(self._before_step)

    def loss(self, batch: Any) -> Tensor:
        """The weights' gradients stay as they are until its backward pass."""
        batch, weights = self._on_the_device(batch), self._training.weights()
        self._stepper.prepare(batch)  # while the earlier gradients can still be counted
        earlier = [weight.grad for weight in weights]
        try:
            value = self._stepper.run(batch, lambda: self._stepper.backward(batch))
            found = {weight: weight.grad for weight in weights if weight.grad is not None}
        finally:
            for weight, gradient in zip(weights, earlier, strict=True):
                weight.grad = None if gradient is None else gradient.to(weight.device)
        value = value.to(self._training.origin).requires_grad_()
        return _HandOver.apply(value, found, self._hosting.loss_factor())

    @property
    def is_splitting(self) -> bool:
        """Whether the step that is under way has micro-batches."""
        return self._runner.is_splitting

    def close(self) -> None:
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
        with self._stepper.explaining_errors(), self._device.enforced():
            self._runner.reserve()
            self._runner.update_slices()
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
            if not math.isclose(share, 1, rel_tol=1e-6):
                gradient.mul_(share)
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return None, None, None

"""Loss scaling for float16, whose small gradients would be 0. A step that overflows is skipped."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.nn.training import Training


class _Stepping:
    """All that a `GradScaler` uses of an optimizer."""

    def __init__(self, training: Training, step: Callable[[], object]) -> None:
        self.param_groups, self.step = training.optimizer.param_groups, step


class LossScaling:
    def __init__(self, training: Training) -> None:
        self._training = training
        enabled = training.precision == "float16" and not training.hosting
        self._scaler = torch.amp.GradScaler(training.device.type, enabled=enabled)

    def backward(self, loss: Tensor) -> None:
        hosting = self._training.hosting
        if hosting and hosting.loss_scale:
            loss = loss * hosting.loss_scale()
        self._scaler.scale(loss).backward()

    def unscale_and(self, step: Callable[[], object]) -> None:
        try:
            self._scaler.step(_Stepping(self._training, step))  # type: ignore[arg-type]
        finally:
            self._scaler.update()

"""A limit inside Hugging Face's `Trainer`."""

from functools import wraps
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.nn.limits import Limits
from snugfit.nn.trainers.hosted import HostedPlan, check_one_process
from snugfit.nn.training.training import Hosting, Training
from snugfit.runtime.messages import say

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


class TrainerGuest:
    """It stands in for `compute_loss` for as long as `train` runs."""

    def __init__(self, trainer: Any, limits: Limits, same_masks: bool) -> None:
        check_one_process(max(trainer.args.world_size, trainer.args.n_gpu))
        if trainer.is_deepspeed_enabled or trainer.args.torch_compile:
            raise InputError(
                "A limit does not work with DeepSpeed or torch_compile. Turn that off."
            )
        self._trainer, self._limits, self._same_masks = trainer, limits, same_masks
        self._own_loss, self._options = trainer.compute_loss, dict[str, Any]()
        self._plan: HostedPlan | None = None
        self._optimizer: Any = None
        own_train = type(trainer).train.__get__(trainer)  # so a second limit replaces the first

        @wraps(own_train)
        def train(*args: Any, **kwargs: Any) -> Any:
            trainer.compute_loss = self._compute_loss
            try:
                return own_train(*args, **kwargs)
            finally:
                trainer.compute_loss = self._own_loss
                self._close()

        trainer.train = train

    def _compute_loss(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if args or options.get("return_outputs") or not torch.is_grad_enabled():
            return self._own_loss(model, inputs, *args, **options)
        self._options, batch = options, dict(inputs)
        if not self._plan or self._optimizer is not self._trainer.optimizer:  # it may start anew
            self._close()
            self._optimizer = self._trainer.optimizer
            self._plan = HostedPlan(self._training(model), self._limits, batch)
            say(self._plan)
        return self._plan.loss(batch)

    def _training(self, model: Any) -> Training:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        flags = "gradient_checkpointing", "activation_checkpointing"  # its old name and its new one
        if any(vars(module).get(flag) is True for module in model.modules() for flag in flags):
            raise InputError(
                "The plan chooses what to checkpoint. Turn gradient_checkpointing off."
            )
        scaler, accumulates = (
            trainer.accelerator.scaler,
            trainer.args.gradient_accumulation_steps > 1,
        )
        return Training(
            model,
            getattr(optimizer, "optimizer", optimizer),  # inside Accelerate's wrapper
            lambda model, batch: self._own_loss(model, batch, **self._options),
            _PRECISIONS.get(trainer.accelerator.mixed_precision),
            same_masks=self._same_masks,
            hosting=Hosting(accumulates, self._loss_factor, bool(scaler)),
            owners=(trainer,),
        )

    def _loss_factor(self) -> float:
        """The trainer takes a mean over accumulated batches, unless the loss has done so."""
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        is_counted = self._options.get("num_items_in_batch") is not None
        is_mean = (trainer.model_accepts_loss_kwargs and is_counted) or trainer.compute_loss_func
        steps = getattr(trainer, "current_gradient_accumulation_steps", None)
        steps = steps or trainer.args.gradient_accumulation_steps
        return (scaler.get_scale() if scaler else 1.0) / (1 if is_mean else steps)

    def _close(self) -> None:
        if self._plan:
            self._plan.close()
        self._plan = None

"""One call that gives a training run a memory limit."""

from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.memory.limits import LimitSetting
from snugfit.nn.limits import Limits
from snugfit.nn.trainers.hosted import HostedPlan, guarded
from snugfit.nn.trainers.hugging_face import TrainerGuest
from snugfit.nn.trainers.lightning import add_limit
from snugfit.nn.training.training import Hosting
from snugfit.runtime.files import PathLike

Trained = TypeVar("Trained")


def limit(
    target: Trained,
    memory_limit: LimitSetting = "auto",
    *,
    optimizer: Optimizer | None = None,
    device: str | torch.device | None = None,
    device_memory_limit: LimitSetting = "auto",
    same_masks: bool = False,
    spill_dir: PathLike | None = None,
) -> Trained:
    """Hold a whole training run under a limit, and return `target`.

    That is a Hugging Face `Trainer` (TRL's and Sentence Transformers' too), a `LightningModule`,
    or any other model together with its `optimizer`, for a loop of your own. The other arguments
    are those of `plan`. The plan is made, and printed, at the first batch.
    """
    limits = Limits.checked(memory_limit, device_memory_limit, spill_dir, device)
    for kind in type(target).__mro__ if optimizer is None else ():
        if (kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer"):
            TrainerGuest(target, limits, same_masks)
            return target
        if kind.__name__ == "LightningModule" and kind.__module__.endswith(".core.module"):
            add_limit(target, kind.__module__.removesuffix(".core.module"), limits, same_masks)
            return target
    if not isinstance(target, nn.Module) or optimizer is None:
        raise InputError(
            f"Give a transformers.Trainer or a LightningModule, not a {type(target).__module__}."
            f"{type(target).__name__}. For a loop of your own, give the model and optimizer=, or "
            "call snugfit.nn.plan."
        )
    hosting = Hosting(accumulates=False, keeps_outputs=True)
    HostedPlan(guarded(target, limits), optimizer, limits, hosting, same_masks=same_masks)
    return target

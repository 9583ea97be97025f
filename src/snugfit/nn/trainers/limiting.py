"""One call that gives a framework's training a memory limit."""

from typing import TypeVar

import torch

from snugfit.errors import InputError
from snugfit.memory.limits import LimitSetting
from snugfit.nn.limits import Limits
from snugfit.nn.trainers.hugging_face import TrainerGuest
from snugfit.nn.trainers.lightning import add_limit
from snugfit.runtime.files import PathLike

Trained = TypeVar("Trained")


def limit(
    target: Trained,
    memory_limit: LimitSetting = "auto",
    *,
    device: str | torch.device | None = None,
    device_memory_limit: LimitSetting = "auto",
    same_masks: bool = False,
    spill_dir: PathLike | None = None,
) -> Trained:
    """Plan the steps of a Hugging Face `Trainer` or a `LightningModule`, and return it.

    The arguments are those of `plan`. The plan is made, and printed, at the first batch.
    """
    limits = Limits.checked(memory_limit, device_memory_limit, spill_dir, device)
    for kind in type(target).__mro__:
        if (kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer"):
            TrainerGuest(target, limits, same_masks)
            return target
        if kind.__name__ == "LightningModule" and kind.__module__.endswith(".core.module"):
            add_limit(target, kind.__module__.removesuffix(".core.module"), limits, same_masks)
            return target
    raise InputError(
        f"Give a transformers.Trainer or a LightningModule, not a {type(target).__module__}."
        f"{type(target).__name__}. For a loop of your own, call snugfit.nn.plan."
    )

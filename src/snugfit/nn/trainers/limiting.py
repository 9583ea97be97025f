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
    """Keep a whole training run under a memory limit, without changing its loop.

    At the first batch, a plan for the model's calls is made and printed on stderr. If none fits,
    that call of the model raises `MemoryLimitError`. The limit stays on the model until another
    replaces it.

    Parameters
    ----------
    target : transformers.Trainer, LightningModule or torch.nn.Module
        A trainer of Transformers, TRL or Sentence Transformers, a Lightning module, or the model of
        a loop of your own.
    memory_limit : str or int, default "auto"
        The most memory that the process and its children may hold: a size such as "2GB", a number
        of bytes, or "+500MB" for that much more than it holds now. "auto" adds 70% of what is free
        to what it holds now. It never bounds a GPU.
    optimizer : torch.optim.Optimizer, optional
        Give it for a loop of your own, and only then.
    device : str or torch.device, optional
        Where to compute, such as "cuda", for a model that is on the CPU and may not fit on that
        device. By default the model trains where it is.
    device_memory_limit : str or int, default "auto"
        The most that PyTorch may reserve on the GPU, in the forms of `memory_limit`. "auto" adds
        90% of what is free there.
    same_masks : bool, default False
        Do not split a batch where that would draw other dropout masks than the plain step does.
    spill_dir : str or path, optional
        The folder for tensors that are moved to disk. It must not be on a RAM disk. The default is
        snugfit's cache folder.

    Returns
    -------
    object
        The `target` itself.

    Raises
    ------
    InputError
        If `target` is a plain model and `optimizer` is missing, or if it uses what a limit does not
        support: DeepSpeed, FSDP, `DataParallel`, `torch.compile`, or `SyncBatchNorm` among
        processes. A trainer may raise this only when it starts.

    See Also
    --------
    plan : Reach a lower limit, by handing the whole step over.

    Examples
    --------
    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> snugfit.nn.limit(model, "+500MB", optimizer=optimizer) is model
    True
    >>> for batch in torch.randn(3, 32, 100):
    ...     model(batch).square().mean().backward()
    ...     optimizer.step()
    ...     optimizer.zero_grad()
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

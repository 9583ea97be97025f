"""The peak of a plain step, without running it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.nn.costs.model import Prediction, predict
from snugfit.nn.costs.timeline import Category, StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.search.explanation import name_of, table
from snugfit.nn.tracing.trace import NEVER
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.training.batches import batch_bytes, refuse_a_loader
from snugfit.nn.training.training import LossFunction, Training

_SHOWN_MODULES = 8


@dataclass(frozen=True)
class Estimate:
    """The bytes in tensors at the moment when a training step holds the most.

    `estimate` returns one. Print it for a table. The step is a plain one, without a plan, and the
    optimizer has its state already. Python, its libraries and freed memory come on top.

    Attributes
    ----------
    weights : int
        The model's parameters and buffers.
    gradients : int
        The weights' gradients that exist at that moment.
    optimizer_state : int
        What the optimizer keeps between steps.
    activations : int
        The batch, and what the forward pass has made and still holds.
    workspace : int
        The temporary tensors of the backward pass and the update.
    by_module : dict of str to int
        The bytes of each block or other module, the largest first. The name "" stands for what is
        outside any module. The workspace, the batch and the buffers are left out.
    peak : int
        The sum of the first five attributes.

    Examples
    --------
    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> def loss_fn(model, batch):
    ...     return model(batch).square().mean()
    >>> batch = torch.randn(32, 100)
    >>> estimate = snugfit.nn.estimate(model, optimizer, loss_fn, batch)
    >>> estimate.peak > estimate.weights + estimate.optimizer_state
    True
    """

    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    workspace: int
    by_module: dict[str, int]

    @property
    def peak(self) -> int:
        return (
            self.weights + self.gradients + self.optimizer_state + self.activations + self.workspace
        )

    def __str__(self) -> str:
        kinds = {name_of(kind): getattr(self, kind.name.lower()) for kind in Category}
        shown = list(self.by_module.items())
        modules = {name or "outside any module": size for name, size in shown[:_SHOWN_MODULES]}
        if rest := shown[_SHOWN_MODULES:]:
            modules[f"{len(rest)} others"] = sum(size for _, size in rest)
        lines = table(kinds | {"in all": self.peak})
        return "\n".join(
            ["Tensors at the peak of a plain step:", *lines, "By module:", *table(modules)]
        )


def estimate(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: LossFunction,
    batch: Any,
    *,
    device: str | None = None,
    precision: str | None = None,
) -> Estimate:
    """Predict the memory of a plain training step, without running it.

    Parameters
    ----------
    model : torch.nn.Module
        The model. It may be on the "meta" device, where it has no weights and takes no memory.
    optimizer : torch.optim.Optimizer
        The optimizer of the model's weights.
    loss_fn : callable
        Called as `loss_fn(model, batch)`. It returns the loss as a tensor of one number.
    batch : object
        One batch: tensors in any tuples, lists, dicts or dataclasses, with the rows along their
        first axis.
    device : {"cpu", "cuda"}, optional
        The kind of device to predict for, which need not be present. The default is the model's,
        or the CPU for a model on "meta".
    precision : {"bfloat16", "float16"}, optional
        Predict for a step under autocast to this type.

    Returns
    -------
    Estimate
        The bytes in tensors at the step's peak, by kind and by module.

    Raises
    ------
    InputError
        If an argument cannot be used, as when `batch` is a whole `DataLoader`.

    See Also
    --------
    plan : Make a step fit a limit.

    Examples
    --------
    The layer has 1,010 weights of 4 bytes each.

    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> def loss_fn(model, batch):
    ...     return model(batch).square().mean()
    >>> batch = torch.randn(32, 100)
    >>> snugfit.nn.estimate(model, optimizer, loss_fn, batch).weights
    4040
    """
    refuse_a_loader(batch)
    training = Training(model, optimizer, loss_fn, precision)
    return estimate_of(Workload.of(Tracer(training, batch, _device_type(training, device))), batch)


def _device_type(training: Training, asked: str | None) -> str:
    own, kind = (
        str(each).partition(":")[0].replace("meta", "cpu")
        for each in (training.device, asked or training.device)
    )
    if kind not in (own, "cuda"):
        raise InputError(
            f'The device is "{asked}". Use "cuda", or "cpu" for a model that is not on a GPU.'
        )
    return kind


def estimate_of(workload: Workload, batch: Any) -> Estimate:
    plain, training = predict(workload, workload.trace), workload.training
    sizes = plain.at_the_peak()
    sizes[Category.WEIGHTS] += sum(buffer.nbytes for buffer in training.model.buffers())
    sizes[Category.ACTIVATIONS] += batch_bytes(batch)
    return Estimate(
        **{kind.name.lower(): size for kind, size in sizes.items()},
        by_module=_by_module(plain, workload),
    )


def _by_module(plain: Prediction, workload: Workload) -> dict[str, int]:
    training, moment, sizes = workload.training, plain.moment, Counter[str]()
    trace, storages = plain.trace, plain.trace.storages
    died = StepTimeline(workload, trace).last_uses()
    graded = trace.weights["ready"] != NEVER
    of_weights = trace.weights["size"] * (1 + (graded & (trace.weights["ready"] <= moment)))
    of_weights += workload.optimizer.state * graded
    for (name, _), size in zip(training.model.named_parameters(), of_weights, strict=False):
        sizes[name.rpartition(".")[0]] += int(size)
    alive = (storages["born"] <= min(moment, trace.backward_start - 1)) & (moment <= died)
    activations = np.bincount(storages["module"], storages["size"] * alive, len(trace.modules))
    sizes.update(dict(zip(trace.modules, activations.astype(int).tolist(), strict=True)))
    by_block = Counter[str]()
    for name, size in sizes.items():
        by_block[
            next((each for each in training.blocks if f"{name}.".startswith(f"{each}.")), name)
        ] += size
    return dict((+by_block).most_common())

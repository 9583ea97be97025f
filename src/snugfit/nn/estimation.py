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
    """The bytes in tensors at the peak of a plain step, once the optimizer has its state.

    The interpreter, its libraries and the allocator's waste come on top.
    """

    weights: int  # with buffers
    gradients: int
    optimizer_state: int
    activations: int  # with the batch
    workspace: int
    by_module: dict[str, int]  # all but the workspace, by block or other module, the largest first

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
    """The model may be on the meta device, and `device` may be "cuda" where there is none."""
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

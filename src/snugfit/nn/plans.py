"""A plan: the fastest step that fits a limit, for whatever batches come."""

import math
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.memory.limits import Limit, LimitSetting
from snugfit.nn.devices.device import Device
from snugfit.nn.guard import STEP, Guard
from snugfit.nn.limits import Limits
from snugfit.nn.planner import Planner
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings
from snugfit.nn.search.explanation import explain
from snugfit.nn.stepping import PlannedStep
from snugfit.nn.training.batches import moved, refuse_a_loader
from snugfit.nn.training.training import LossFunction, Training
from snugfit.runtime.files import PathLike


def plan(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: LossFunction,
    batch: Any,
    memory_limit: LimitSetting = "auto",
    max_grad_norm: float | None = None,
    *,
    device: str | torch.device | None = None,
    device_memory_limit: LimitSetting = "auto",
    same_masks: bool = False,
    precision: str | None = None,
    compile: bool = False,
    spill_dir: PathLike | None = None,
    parallel: str | None = None,
) -> "Plan":
    """Plan the steps of `optimizer` on `loss_fn(model, batch)`, or raise `MemoryLimitError`.

    `device` is where to compute, for a model that is still on the CPU and may not fit there.
    `same_masks` forbids splitting a batch where that would draw other dropout masks.
    `precision`, "bfloat16" or "float16", and `compile` are never chosen unasked.
    `parallel`, "fsdp" or "pipeline", divides the model among the processes of `torch.distributed`.
    A model that is under DistributedDataParallel or FSDP2 already needs no argument.
    """
    refuse_a_loader(batch)
    limits = Limits.checked(memory_limit, device_memory_limit, spill_dir, device)
    training = Training(model, optimizer, loss_fn, precision, max_grad_norm, compile, same_masks)
    training, findings = limits.aimed(training), None
    if parallel is not None or (dist.is_available() and dist.is_initialized()):
        from snugfit.nn.parallel.joining import in_a_group

        limits = limits._replace(memory=Limit.parse(memory_limit).ceiling)  # of the whole model
        on_its_way = limits._replace(device_memory="auto")
        first = (on_its_way if training.origin.type == "cpu" else limits).device_for
        training, findings = in_a_group(training, batch, parallel, first)
    limits.warn_if_only_on_the_host(training)
    return Plan(training, limits.device_for(training), batch, findings)


class Plan:
    """Made by `plan`. Print it to see what it chose for the latest batch, and why."""

    def __init__(
        self, training: Training, device: Device, batch: Any, findings: Findings | None = None
    ) -> None:
        self._training, self._device, self._held = training, device, device.held()
        self._runner = Runner(training, device)
        self._planner = Planner(self._runner)
        self._stepper = PlannedStep(self._runner, self._planner, findings or Findings())
        self._is_closed, self._guard = False, Guard(training.model, device, self._runner.stashes)
        try:
            with self._guard.phase("planning", guards_calls=False):
                self._stepper.prepare(self._on_the_device(batch))
        except BaseException:
            self._close(math.inf if device.held() > device.limit else self._room())
            raise
        if not (training.compile or training.group.is_sharded or training.group.is_pipeline):
            self._guard.install()

    @property
    def predicted_peak(self) -> int:
        """Bytes: of the whole process on a CPU, and of PyTorch's allocations on a GPU."""
        return self._stepper.decision.peak

    def step(self, batch: Any) -> Tensor:
        """One whole optimizer step, from clean gradients. Returns the batch's loss, detached."""
        if self._is_closed:
            raise InputError("The plan is closed. Make a new one with snugfit.nn.plan.")
        batch = self._on_the_device(batch)

        def step() -> Tensor:
            loss = self._stepper.backward(batch)
            self._runner.update()
            return loss

        try:
            with self._guard.phase(STEP, guards_calls=False):
                loss = self._stepper.run(batch, step)
        finally:
            self._runner.clear_gradients()
        self._planner.stepped()
        return loss

    def close(self) -> None:
        """The model and the optimizer are plain again, but what was divided stays so."""
        if not self._is_closed:
            self._close(self._room())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return explain(self._stepper.decision, self._device.limit)

    __repr__ = __str__

    def _on_the_device(self, batch: Any) -> Any:
        return moved(batch, self._device.place) if self._training.is_moved else batch

    def _room(self) -> float:
        """The model had its weights on the device, whatever the limit."""
        device = self._device
        ceiling = max(device.ceiling(), self._held) - device.hardware.margin
        return ceiling - device.held()

    def _close(self, room: float) -> None:
        self._is_closed = True
        self._guard.remove()
        self._runner.close(room)

"""A plan: the fastest step that fits a limit, for whatever batches come."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.memory.limits import Limit, LimitSetting, check_device_limit, format_size
from snugfit.memory.spill import cache_folder
from snugfit.nn.decisions import Decisions
from snugfit.nn.devices.accelerator import Accelerator, placed
from snugfit.nn.devices.cpu import Cpu
from snugfit.nn.devices.device import Device
from snugfit.nn.planner import Planner
from snugfit.nn.recovery import Recovery, out_of_memory
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.explanation import explain
from snugfit.nn.techniques.registry import in_order
from snugfit.nn.training.batches import moved, refuse_a_loader
from snugfit.nn.training.snapshot import Snapshot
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
    training = limits.aimed(training)
    if parallel is not None or (dist.is_available() and dist.is_initialized()):
        from snugfit.nn.parallel.joining import in_a_group

        limits = limits._replace(memory=Limit.parse(memory_limit).ceiling)  # of the whole model
        on_its_way = limits._replace(device_memory="auto")
        first = (on_its_way if training.origin.type == "cpu" else limits).device_for
        training = in_a_group(training, batch, parallel, first)
    limits.warn_if_only_on_the_host(training)
    return Plan(training, limits.device_for(training), batch)


class Limits(NamedTuple):
    memory: LimitSetting
    device_memory: LimitSetting
    spill_dir: PathLike | None
    device: torch.device | None
    is_host_only: bool  # whether just the host's was given

    @classmethod
    def checked(
        cls,
        memory: LimitSetting,
        device_memory: LimitSetting,
        spill_dir: PathLike | None,
        device: str | torch.device | None,
    ) -> "Limits":
        check_device_limit(device_memory)
        is_host_only = not Limit.parse(memory).is_auto and device_memory == "auto"
        place = None if device is None else placed(device)
        return cls(memory, device_memory, spill_dir, place, is_host_only)

    def aimed(self, training: Training) -> Training:
        if training.origin.type == "meta" or (self.device and self.device.type == "meta"):
            raise InputError("The model has no weights. Load them, or call snugfit.nn.estimate.")
        if self.device not in (None, training.origin) and training.origin.type != "cpu":
            raise InputError(
                f"The model is on {training.origin}, and device is {self.device}. "
                "Leave the model on the CPU, or drop device."
            )
        return dataclasses.replace(training, target=self.device) if self.device else training

    def device_for(self, training: Training) -> Device:
        ceiling = Limit.parse(self.memory).ceiling
        if training.device.type != "cpu":
            return Accelerator(training.device, self.device_memory, ceiling)
        if self.device_memory != "auto":
            raise InputError(
                "The model is on the CPU, so give memory_limit, not device_memory_limit. "
                'Or give device="cuda" too, to train it on a GPU.'
            )
        return Cpu(ceiling, Path(self.spill_dir) if self.spill_dir else cache_folder())

    def warn_if_only_on_the_host(self, training: Training) -> None:
        if self.is_host_only and training.device.type != "cpu":
            warnings.warn(
                f"The model trains on {training.device}, and memory_limit bounds only the host's "
                "memory. Give device_memory_limit to bound the device's.",
                stacklevel=3,
            )


class Plan:
    """Made by `plan`. Print it to see what it chose for the latest batch, and why."""

    def __init__(self, training: Training, device: Device, batch: Any) -> None:
        self._training, self._device, self._held = training, device, device.held()
        self._runner = Runner(training, device)
        self._planner = Planner(self._runner)
        self._decisions = Decisions(self._planner, training, device)
        self._is_closed = False
        try:
            self._attempt(self._on_the_device(batch))
        except BaseException:
            self._close(math.inf if device.held() > device.limit else self._room())
            raise

    @property
    def predicted_peak(self) -> int:
        """Bytes: of the whole process on a CPU, and of PyTorch's allocations on a GPU."""
        return self._decision.peak

    def step(self, batch: Any) -> Tensor:
        """One whole optimizer step, from clean gradients. Returns the batch's loss, detached."""
        if self._is_closed:
            raise InputError("The plan is closed. Make a new one with snugfit.nn.plan.")
        batch = self._on_the_device(batch)

        def step() -> Tensor:
            loss = self._runner.backward(batch)
            self._runner.update()
            return loss

        try:
            loss = self._attempt(batch, step)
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
        return explain(self._decision, self._device.limit)

    __repr__ = __str__

    def _attempt(self, batch: Any, work: Callable[[], Any] | None = None) -> Any:
        """If `work` fails before any weight has changed, it starts again under another plan.

        Without `work`, it only makes ready for the batch.
        """
        runner, device, decisions = self._runner, self._device, self._decisions
        recovery, peak = Recovery(self._planner, runner, batch), device.peak()
        known, last_error = None, ""
        try:
            while True:
                self._decision = decision = decisions.for_batch(batch)
                known, before, runner.has_changed_weights = known or decisions.findings, None, False
                try:
                    with device.enforced(), self._training.group.running():
                        self._settle()
                        before = work and self._snapshot()
                        result = work and work()
                    break
                except Exception as error:
                    if runner.has_changed_weights or not recovery.is_worth_trying(error, decision):
                        raise
                    runner.clear_gradients()
                    after = self._snapshot()
                    if before:  # an error that comes again word for word may rest on that state
                        before.restore(only_tensors=repr(error) == last_error)
                    if not (
                        findings := recovery.findings_after(error, decision, decisions.findings)
                    ):
                        after.restore()
                        raise
                    last_error = repr(error)
                decisions.learn(findings)
        except BaseException as error:
            if known and known is not decisions.findings:  # the next step may not meet the fault
                decisions.learn(known)
            told = error
            if isinstance(error, torch.OutOfMemoryError):
                told = out_of_memory(device.limit, device.limit_name)
            if runner.has_changed_weights:
                told.add_note("Some weights have had this step's update, and others have not.")
            if told is error:
                raise
            raise told from error
        if device.peak() > max(peak, device.limit) and work:
            warnings.warn(
                f"This step took {format_size(device.peak())}, over the limit of "
                f"{format_size(device.limit)}. Something that the plan does not know of "
                "holds memory, or a size depends on the data. Plan with a lower memory limit.",
                stacklevel=3,
            )
        return result

    def _settle(self) -> None:
        strategy, prediction, _, workload, _, findings, _ = self._decision
        self._runner.settle(
            workload, prediction.trace, in_order(strategy), findings.evidence(strategy)
        )

    def _snapshot(self) -> Snapshot:
        """A plain step on a CPU never starts again."""
        if self._decision.is_plain and not self._device.hardware.is_accelerator:
            return Snapshot(self._device.place, ())
        tensors, changed = self._training.named_tensors(), self._decision.workload.trace.changed
        return Snapshot(self._device.place, self._training.roots, map(tensors.__getitem__, changed))

    def _on_the_device(self, batch: Any) -> Any:
        is_moved = self._training.origin != self._training.device
        return moved(batch, self._device.place) if is_moved else batch

    def _room(self) -> float:
        """The model had its weights on the device, whatever the limit."""
        device = self._device
        ceiling = max(device.ceiling(), self._held) - device.hardware.margin
        return ceiling - device.held()

    def _close(self, room: float) -> None:
        self._is_closed = True
        self._runner.close(room)

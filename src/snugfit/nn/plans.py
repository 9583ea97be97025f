"""A plan: the fastest step that fits a limit, for whatever batches come."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.memory.limits import MB, Limit, LimitSetting, format_size
from snugfit.memory.spill import cache_folder
from snugfit.nn.batches import refuse_a_loader
from snugfit.nn.explanation import explain
from snugfit.nn.planner import Planner
from snugfit.nn.preserving import Generators
from snugfit.nn.repertoire import Repertoire
from snugfit.nn.room import Gpu, Process, Room
from snugfit.nn.stepper import Stepper
from snugfit.nn.techniques.micro_batches import UnevenError
from snugfit.nn.tiers.disk import Disk
from snugfit.nn.tiers.host import Host
from snugfit.nn.tiers.tier import Tier
from snugfit.nn.training import LossFunction, Training
from snugfit.runtime.files import PathLike

_MOST_RETRIES = 4
_CLOSING_MARGIN = 32 * MB


def plan(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: LossFunction,
    batch: Any,
    memory_limit: LimitSetting = "auto",
    max_grad_norm: float | None = None,
    *,
    device_memory_limit: LimitSetting = "auto",
    same_masks: bool = False,
    precision: str | None = None,
    compile: bool = False,
    spill_dir: PathLike | None = None,
    parallel: str | None = None,
) -> "Plan":
    """Plan the steps of `optimizer` on `loss_fn(model, batch)`, or raise `MemoryLimitError`.

    `same_masks` forbids splitting a batch where that would draw other dropout masks.
    `precision`, "bfloat16" or "float16", and `compile` are never chosen unasked.
    `parallel`, "fsdp" or "pipeline", divides the model among the processes of `torch.distributed`.
    A model that is under DistributedDataParallel or FSDP2 already needs no argument.
    """
    refuse_a_loader(batch)
    training = Training(model, optimizer, loss_fn, precision, max_grad_norm, compile, same_masks)
    if parallel is not None or (dist.is_available() and dist.is_initialized()):
        from snugfit.nn.parallel.joining import in_a_team

        memory_limit = Limit.parse(memory_limit).ceiling  # "+1GB" is above the undivided model
        on_gpu = training.device.type == "cuda"
        first = device_memory_limit if on_gpu else "auto"  # it may be on its way to one
        before = partial(room_and_tier, training, memory_limit, first, spill_dir)
        training = in_a_team(training, batch, parallel, before)
    return Plan(
        training, *room_and_tier(training, memory_limit, device_memory_limit, spill_dir), batch
    )


def room_and_tier(
    training: Training,
    memory_limit: LimitSetting,
    device_memory_limit: LimitSetting,
    spill_dir: PathLike | None,
) -> tuple[Room, Tier]:
    limit, device = Limit.parse(memory_limit), training.device
    if device.type == "meta":
        raise InputError("The model has no weights. Load them, or call snugfit.nn.estimate.")
    if device.type == "cuda":
        return Gpu.within(device_memory_limit, device, limit), Host(device)
    if device_memory_limit != "auto":
        raise InputError("The model is on the CPU, so give memory_limit, not device_memory_limit.")
    folder = Path(spill_dir) if spill_dir else cache_folder()
    return Process(limit.ceiling, folder), Disk(folder)


class Plan:
    """Made by `plan`. Print it to see what it chose for the latest batch, and why."""

    def __init__(self, training: Training, room: Room, tier: Tier, batch: Any) -> None:
        self._training, self._room = training, room
        self._stepper = Stepper(training, tier)
        self._planner = Planner(training, room, self._stepper.prove)
        self._repertoire = Repertoire(self._planner)
        self._is_closed = False
        self._tier = tier
        try:
            self._decision = self._repertoire.decision_for(batch)
            self._stepper.settle(self._decision)
        except BaseException:
            self.close()
            raise

    @property
    def predicted_peak(self) -> int:
        """Bytes: of the whole process on a CPU, and of PyTorch's allocations on a GPU."""
        return self._decision.peak

    def step(self, batch: Any) -> Tensor:
        """One whole optimizer step, from clean gradients. Returns the batch's loss, detached."""
        if self._is_closed:
            raise InputError("The plan is closed. Make a new one with snugfit.nn.plan.")
        earlier_peak = self._room.peak()
        try:
            with self._enforced(), self._tier.in_step(), self._training.team.running():
                loss = self._backward(batch)
                self._stepper.update()
        except BaseException as error:
            if self._stepper.has_changed_weights:
                error.add_note("Some weights have had this step's update, and others have not.")
            raise
        finally:
            self._stepper.reset()
        self._planner.stepped()
        self._warn_if_over_the_limit(earlier_peak)
        return loss

    def close(self) -> None:
        """The model and the optimizer are plain again, but what was divided stays so."""
        self._is_closed = True
        room = self._room
        # What is left in host memory would be of no use to a GPU.
        on_cpu = room.device_type == "cpu"
        self._stepper.close(
            lambda: room.ceiling - room.held() - _CLOSING_MARGIN if on_cpu else math.inf
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return explain(self._decision, self._training, self._room.ceiling)

    __repr__ = __str__

    def _backward(self, batch: Any) -> Tensor:
        """If a plan fails before any weight has changed, it starts again under another."""
        planner, generators = self._planner, Generators(self._training.device)
        for retries in range(_MOST_RETRIES + 1):
            self._decision = decision = self._repertoire.decision_for(batch)
            changing = self._training.model.buffers() if decision.trace.changed_buffer else ()
            buffers = {buffer: buffer.clone() for buffer in changing}
            try:
                return self._stepper.backward(batch, decision)
            except UnevenError:
                planner.split = "the terms of the loss have changed, or are out of proportion"
            except torch.OutOfMemoryError:
                is_alone = self._training.team.size == 1  # or the others would wait for this one
                if self._stepper.has_changed_weights or retries == _MOST_RETRIES or not is_alone:
                    raise
                planner.ran_out_of_memory(decision)
            with self._training.team.running():
                self._stepper.reset()
            self._repertoire.forget()
            generators.restore()
            for buffer, before in buffers.items():
                buffer.copy_(before)
        raise AssertionError  # the last try returns or raises

    def _warn_if_over_the_limit(self, earlier_peak: int) -> None:
        if self._room.peak() > max(earlier_peak, self._room.ceiling):
            warnings.warn(
                f"This step took {format_size(self._room.peak())}, over the limit of "
                f"{format_size(self._room.ceiling)}. Something that the plan does not know of "
                "holds memory, or a size depends on the data. Plan with a lower memory limit.",
                stacklevel=3,
            )

    @contextmanager
    def _enforced(self) -> Iterator[None]:
        """On a GPU the allocator then empties its cache, or fails, before it passes the limit."""
        device = self._training.device
        if device.type != "cuda":
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(device)
        share = self._room.ceiling / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(share, before), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, device)

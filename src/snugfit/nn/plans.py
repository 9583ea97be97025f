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
    """Find the fastest way to take a training step within a memory limit.

    The planned step makes the same update as the plain one, which PyTorch would run by itself. It
    may split the batch, compute activations twice, and keep tensors on disk, or in the host's
    memory when it trains on a GPU. Planning changes no weight.

    Parameters
    ----------
    model : torch.nn.Module
        The model to train. It may be under `DistributedDataParallel` or FSDP2.
    optimizer : torch.optim.Optimizer
        The optimizer of the model's weights.
    loss_fn : callable
        Called as `loss_fn(model, batch)`. It returns the loss as a tensor of one number.
    batch : object
        One batch: tensors in any tuples, lists, dicts or dataclasses, with the rows along their
        first axis. Give your largest.
    memory_limit : str or int, default "auto"
        The most memory that the process and its children may hold: a size such as "2GB", a number
        of bytes, or "+500MB" for that much more than it holds now. "auto" adds 70% of what is free
        to what it holds now. It never bounds a GPU.
    max_grad_norm : float, optional
        Clip the gradients to this global norm before each update.
    device : str or torch.device, optional
        Where to compute, such as "cuda", for a model that is on the CPU and may not fit on that
        device. By default the model trains where it is.
    device_memory_limit : str or int, default "auto"
        The most that PyTorch may reserve on the GPU, in the forms of `memory_limit`. "auto" adds
        90% of what is free there.
    same_masks : bool, default False
        Do not split a batch where that would draw other dropout masks than the plain step does.
    precision : {"bfloat16", "float16"}, optional
        Compute under autocast to this type. "float16" comes with loss scaling.
    compile : bool, default False
        Run `torch.compile` on each block of the model. That sets 400MB aside, and keeps the weights
        from being offloaded.
    spill_dir : str or path, optional
        The folder for tensors that are moved to disk. It must not be on a RAM disk. The default is
        snugfit's cache folder.
    parallel : {"fsdp", "pipeline"}, optional
        Divide the model among the processes of `torch.distributed`. That changes the model and the
        optimizer for good, even if the plan is then refused.

    Returns
    -------
    Plan
        Call its `step` for each batch. Close it afterwards, or use it in a `with` block.

    Raises
    ------
    MemoryLimitError
        If no plan fits. Its `needed` is a limit that would do, in bytes.
    InputError
        If an argument cannot be used, as when the model is on the "meta" device.

    See Also
    --------
    limit : Keep a trainer, or an unchanged loop, under a limit.
    estimate : Predict what the plain step needs.

    Examples
    --------
    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> def loss_fn(model, batch):
    ...     return model(batch).square().mean()
    >>> batch = torch.randn(32, 100)
    >>> with snugfit.nn.plan(model, optimizer, loss_fn, batch, "+500MB") as plan:
    ...     losses = [plan.step(batch).item() for _ in range(5)]
    >>> losses[-1] < losses[0]
    True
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
    """A training step that stays within a memory limit.

    `snugfit.nn.plan` makes one. Print it to see what it chose for the latest batch, and why. A
    `with` block closes it at the end.

    Attributes
    ----------
    predicted_peak : int
        The most bytes that a step on the latest batch is expected to take.

    Examples
    --------
    >>> import torch, snugfit.nn
    >>> model = torch.nn.Linear(100, 10)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> def loss_fn(model, batch):
    ...     return model(batch).square().mean()
    >>> batch = torch.randn(32, 100)
    >>> with snugfit.nn.plan(model, optimizer, loss_fn, batch, "+500MB") as plan:
    ...     print(plan)
    A step on 32 rows, under a limit of ...
    The plain step fits, so nothing is changed.
    Predicted peak: ...
    """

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
        """The most bytes that a step on the latest batch is expected to take.

        On a CPU that is the whole process's memory, and is only rough if the plain step fits. On a
        GPU it is what `torch.cuda.max_memory_allocated` measures.
        """
        return self._stepper.decision.peak

    def step(self, batch: Any) -> Tensor:
        """Compute the gradients of one batch, and update the weights.

        This replaces `zero_grad`, `backward`, clipping and `optimizer.step`. It leaves no
        gradients. A batch that is very unlike those before is planned for first.

        Parameters
        ----------
        batch : object
            What `loss_fn` takes. It is moved for you if the plan was given a `device`.

        Returns
        -------
        torch.Tensor
            The loss of the whole batch, detached. Among processes, that of all their rows.

        Raises
        ------
        MemoryLimitError
            If no plan fits this batch.
        InputError
            If the plan is closed, or the batch has no rows.

        Examples
        --------
        >>> import torch, snugfit.nn
        >>> model = torch.nn.Linear(100, 10)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> def loss_fn(model, batch):
        ...     return model(batch).square().mean()
        >>> batch = torch.randn(32, 100)
        >>> expected = loss_fn(model, batch)
        >>> with snugfit.nn.plan(model, optimizer, loss_fn, batch) as plan:
        ...     torch.allclose(plan.step(batch), expected)
        True
        """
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
        """Remove the plan's hooks, and bring back the tensors that it has offloaded.

        On a CPU, a tensor that would not fit under the limit stays in a temporary file, and works
        as usual. On a GPU, optimizer state that would not fit stays on the host, where it can only
        be saved. A model that was divided among processes stays so. Closing twice does no harm.

        Examples
        --------
        >>> import torch, snugfit.nn
        >>> model = torch.nn.Linear(100, 10)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> def loss_fn(model, batch):
        ...     return model(batch).square().mean()
        >>> batch = torch.randn(32, 100)
        >>> plan = snugfit.nn.plan(model, optimizer, loss_fn, batch)
        >>> plan.close()
        >>> plan.step(batch)
        Traceback (most recent call last):
        snugfit.errors.InputError: The plan is closed. Make a new one with snugfit.nn.plan.
        """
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

"""A limit on a model inside another's loop.

The loop calls the model, takes its loss, and makes the backward pass and the update, each once. A
call of the model is planned as it comes, and returns its usual outputs with their graph.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.errors import InputError, MemoryLimitError
from snugfit.memory.limits import format_size
from snugfit.nn.devices.device import Device
from snugfit.nn.guard import BETWEEN, LOSS, STEP, Guard
from snugfit.nn.limits import Limits
from snugfit.nn.planner import Planner
from snugfit.nn.running.runner import Runner
from snugfit.nn.running.saved_tensors import are_hooks_set
from snugfit.nn.running.stashes import Stashes
from snugfit.nn.search.constraints import Findings
from snugfit.nn.search.decision import Decision
from snugfit.nn.search.explanation import explain
from snugfit.nn.stepping import PlannedStep
from snugfit.nn.techniques.chunked_loss import ChunkedLoss
from snugfit.nn.techniques.registry import TECHNIQUES
from snugfit.nn.techniques.strategy import Strategy
from snugfit.nn.trainers.earlier_calls import EarlierCalls
from snugfit.nn.training.batches import count_rows, moved
from snugfit.nn.training.module_calls import ModuleCall, NoGradientError, surrogate_loss
from snugfit.nn.training.snapshot import Snapshot
from snugfit.nn.training.training import Hosting, Training
from snugfit.nn.training.trees import tensors_in
from snugfit.runtime.messages import say

_UPDATE = "the optimizer's step"
_NOTABLE_RISE = 1.03


def guarded(model: nn.Module, limits: Limits, others: Iterable[nn.Module] = ()) -> Guard:
    """`others` run beside the model, as a reference model does, and share its limit."""
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    _refuse_what_is_not_supported(model)
    own, place = set(model.modules()), next(model.parameters()).device
    beside = {
        f"frozen_{k}": each for k, each in enumerate(others) if own.isdisjoint(each.modules())
    }
    beside = {k: x for k, x in beside.items() if {w.device for w in x.parameters()} == {place}}
    device = limits.device_at(limits.device or place)
    guard = Guard(
        nn.ModuleDict({"model": model} | beside) if beside else model, device, Stashes(device)
    )
    guard.install()
    return guard


class HostedPlan:
    """From its making until `close`, it plans the guard's calls and the optimizer's steps."""

    def __init__(
        self, guard: Guard, optimizer: Any, limits: Limits, hosting: Hosting, *, same_masks: bool
    ) -> None:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # a framework's wrapper
            optimizer = optimizer.optimizer
        loss_fn = partial(surrogate_loss, keeps_outputs=hosting.keeps_outputs)
        training = Training(guard.model, optimizer, loss_fn, same_masks=same_masks, hosting=hosting)
        limits.warn_if_only_on_the_host(training := limits.aimed(training))
        self._guard, self._hosting, self._training = guard, hosting, training
        self._device: Device = guard.device
        self._runner = Runner(training, guard.device, guard.stashes)
        self._runner.logits.computing = guard.spilling
        self._planner, self._held = Planner(self._runner), guard.device.held()
        self._stepper = PlannedStep(self._runner, self._planner, Findings())
        self._told: dict[str, tuple[Strategy, int, int]] = {}  # by module, with peak and repeats
        self._highest = 0  # of the peaks that were printed
        self._gradientless: list[object] = []
        self._calls = self._peak = 0  # since the last update
        self._earlier = EarlierCalls(guard.stashes)
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._hooks, self._enforced = ExitStack(), ExitStack()
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        guard.train, guard.on_removal = self._call, self.close
        guard.within_a_step = self._runner.between_passes

    def close(self) -> None:
        """The optimizer's state stays in the slower tier, which leaves room to use the model."""
        if not self._guard.train:
            return
        self._guard.train, self._guard.on_removal, device = None, None, self._device
        self._guard.within_a_step = nullcontext
        self._hooks.close()
        self._enforced.close()
        room = max(device.ceiling(), self._held) - device.hardware.margin - device.held()
        self._runner.close(room if self._told else math.inf, keeps_state=device.can_spill())

    def _call(self, name: str, run: Callable[..., Any], arguments: Any) -> Any:
        place, origin = self._device.place, self._training.origin
        is_from_afar = place != origin and {x.device for x in tensors_in(arguments)} == {origin}
        args, kwargs = arguments = moved(arguments, place) if is_from_afar else arguments
        call = ModuleCall.of(name, arguments, origin.type)
        trained = [each.requires_grad for each in self._training.weights()]
        if (call.form, trained) in self._gradientless:
            with self._guard.spilling():
                return run(*args, **kwargs)
        if not (tensors_in(arguments) and count_rows(call)) or are_hooks_set():
            return run(*args, **kwargs)
        self._learn_from_the_loop()
        self._earlier.begin_call(name)
        self._enforced.close()
        try:
            with self._guard.phase(STEP, then=LOSS), torch.autocast(origin.type, enabled=False):
                output = self._planned(call, partial(self._forward, call, run, arguments))
        except NoGradientError:
            self._gradientless.append((call.form, trained))
            return run(*args, **kwargs)
        if not self._device.can_spill():  # or the allocator's cache would grow past the limit
            self._enforced.enter_context(self._device.enforced())
        self._calls += 1
        self._earlier.end_call()
        return moved(output, origin) if is_from_afar else output

    def _planned(self, call: ModuleCall, forward: Callable[[], Any]) -> Any:
        try:
            return self._stepper.run(call, forward)
        except MemoryLimitError:
            if self._told or self._hosting.accumulates:
                raise
        self._hosting.accumulates = True  # so that the advice holds whatever the loop does next
        return self._stepper.run(call, forward)

    def _forward(self, call: ModuleCall, run: Callable[..., Any], arguments: Any) -> Any:
        decision = self._earlier.make_room(call.name, self._stepper.decision)
        execution = self._runner.execution
        self._tell(call.name, decision)
        self._peak = execution.peak = max(decision.peak, self._peak * bool(self._calls))
        kind, is_cast = self._device.place.type, call.autocast is not None
        before = Snapshot(self._device.place, [arguments])
        try:
            with (
                torch.autocast(kind, call.autocast, is_cast, cache_enabled=False),
                execution.step(),
                execution.forward(call),
            ):
                output = run(*arguments[0], **arguments[1])
        except Exception:
            before.restore()  # the call may start again, and must not fill a cache twice
            raise
        for each in execution.before_backward:
            each(tensors_in(output))
        return output

    def _tell(self, name: str, decision: Decision) -> None:
        """A plan is printed again only if it has changed, for more memory or for more calls."""
        own = self._stepper.decision
        strategy, peak, repeats = self._told.get(name, (None, 0, 1))
        is_for_more = own.budget.repeats > repeats
        if own.strategy != strategy and (own.peak > _NOTABLE_RISE * peak or is_for_more):
            self._told[name] = own.strategy, own.peak, own.budget.repeats
            self._highest *= not is_for_more
            say(explain(decision, self._device.limit, name))
        elif decision.peak > _NOTABLE_RISE * self._highest:
            say(f"Predicted peak: {format_size(decision.peak)} with what is held now")
        else:
            return
        self._highest = max(self._highest, decision.peak)

    def _learn_from_the_loop(self) -> None:
        if self._calls or any(each.grad is not None for each in self._training.weights()):
            self._hosting.accumulates = True
        if self._told and (failure := self._runner.execution.failure):
            self._runner.execution.failure = None
            for kind in (each for each in TECHNIQUES if isinstance(failure, each.errors)):
                self._stepper.drop(kind, str(failure))
        if self._runner.logits.were_needed:
            self._runner.logits.were_needed = False
            self._stepper.drop(ChunkedLoss, "the loop uses the logits themselves")

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` start with the optimizer. A closure makes the gradients, so it goes first."""
        closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            self._update()
            return None

        def and_update() -> Any:
            loss = closure()
            self._update()
            return loss

        return args[:1], kwargs | {"closure": and_update}

    def _update(self) -> None:
        self._guard.enter(_UPDATE)
        if not self._told:
            return
        self._gradients = {each: each.grad for each in self._training.param_groups()}
        with self._stepper.explaining_errors(), self._device.enforced():
            self._runner.reserve()
            self._runner.update_slices()
        self._planner.stepped()

    def _after_step(self, *_: object) -> None:
        """A sliced update has taken the gradients, and the loop expects them to be there."""
        while self._gradients:
            weight, gradient = self._gradients.popitem()
            weight.grad = gradient
        self._calls = 0
        self._hosting.repeats = self._earlier.end_step()  # sooner, each call would be planned
        self._enforced.close()
        self._guard.enter(BETWEEN)


def _refuse_what_is_not_supported(model: nn.Module) -> None:
    kinds = {kind.__name__ for each in model.modules() for kind in type(each).__mro__}
    is_shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    refused = {
        "FSDP": kinds & {"FSDPModule", "FullyShardedDataParallel"},
        "DataParallel": "DataParallel" in kinds,
        "torch.compile": "OptimizedModule" in kinds,
        "SyncBatchNorm": is_shared and "SyncBatchNorm" in kinds,
    }
    for name in filter(refused.__getitem__, refused):
        raise InputError(
            f"snugfit.nn.limit does not work with {name}. Do without it, or see snugfit.nn.plan."
        )
    if next(model.parameters(), None) is None:
        raise InputError("The model has no weights to train.")

"""A limit on what no plan covers. It takes a model's calls, and names a phase that passes it."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit.errors import MemoryLimitError
from snugfit.memory.limits import MB, format_size
from snugfit.nn import internals
from snugfit.nn.alarm import clear_alarm, set_alarm
from snugfit.nn.devices.device import Device
from snugfit.nn.devices.tier import TierFullError
from snugfit.nn.running.spilling import Spilling
from snugfit.nn.running.stashes import Stashes
from snugfit.nn.training.trees import tensors_in

STEP, LOSS, BETWEEN = "a training step", "the loss or the backward pass", "your code between steps"
_ADVICE = {
    STEP: "Something that the plan does not know of holds memory, a size depends on the data, or "
    "this step does more than the one that was planned. Plan with the step that takes the most, "
    "or with a lower limit.",
    LOSS: "The plan allows for a loss of about the size of the model's outputs. Give a limit that "
    "is lower by the difference, or move the loss into the model's forward.",
}

_Train = Callable[[str, Callable[..., Any], Any], Any]  # takes a name, a call and its arguments


class Guard:
    """A call with gradients goes to `train`, if that is set. Any other spills what does not fit."""

    def __init__(self, model: nn.Module, device: Device, stashes: Stashes) -> None:
        self.model, self.device, self.stashes = model, device, stashes
        self.train: _Train | None = None
        self.on_removal: Callable[[], None] | None = None
        # Around a call without gradients that the loss makes, as of a reference model.
        self.within_a_step: Callable[[], AbstractContextManager[object]] = nullcontext
        self._spilling, self._installed = Spilling(device, stashes.evict), ExitStack()
        self._phase, self._peak, self._told = BETWEEN, device.peak(), set[str]()
        self._inside = threading.local()  # a call, or work that calls the model as it is

    def install(self) -> None:
        """On each module that has weights, since a loop may call any. An earlier guard goes."""
        for name, module in self.model.named_modules():
            if next(module.parameters(), None) is None:
                continue
            while isinstance(own := internals.call_of(module), _Intercepted):
                own.guard.remove()
            internals.set_call(module, _Intercepted(self, name, module, own))
            self._installed.callback(internals.set_call, module, own)
        self._move_to(self._phase)

    def remove(self) -> None:
        self._installed.close()
        clear_alarm(self)
        if self.on_removal:
            self.on_removal()

    def enter(self, phase: str) -> None:
        """Warn if the phase that ends here has passed the limit. Each is named once."""
        ended, before, limit = self._phase, self._peak, self.device.limit
        self._move_to(phase)
        if self._peak > max(before + MB, limit) and ended not in self._told:
            self._told.add(ended)
            warnings.warn(
                f"In {ended}, memory rose to {format_size(self._peak)}, over the limit of "
                f"{format_size(limit)}. "
                + _ADVICE.get(ended, "Let it take less at a time, or raise the limit."),
                stacklevel=2,
            )

    @contextmanager
    def phase(self, name: str, *, then: str = "", guards_calls: bool = True) -> Iterator[None]:
        """The one that it interrupts goes on after it, unless `then` names another."""
        outer = then or self._phase
        self.enter(name)
        try:
            with nullcontext() if guards_calls else self._inside_as("call"):
                yield
        except BaseException:
            self._move_to(outer)
            raise
        self.enter(outer)

    def spilling(self) -> AbstractContextManager[object]:
        is_on = vars(self._inside).get("spilling") or not self.device.can_spill()
        return nullcontext() if is_on or internals.active_fake_mode() else self._spilled()

    def call(self, name: str, module: nn.Module, run: Callable[..., Any], arguments: Any) -> Any:
        args, kwargs = arguments
        if vars(self._inside).get("call") or internals.running_node():
            return run(*args, **kwargs)
        tensors = (each for some in (module.parameters(), tensors_in(arguments)) for each in some)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            with self._inside_as("call"):
                return self.train(name, run, arguments) if self.train else run(*args, **kwargs)
        phase = "a call of the model without gradients" if self._phase == BETWEEN else self._phase
        is_in_a_step = phase == LOSS and threading.current_thread() is threading.main_thread()
        with (
            self.phase(phase, guards_calls=False),
            self.within_a_step() if is_in_a_step else nullcontext(),
            self.spilling(),
        ):
            return run(*args, **kwargs)

    def _move_to(self, phase: str) -> None:
        self._phase, self._peak = phase, self.device.peak()
        if not self.device.hardware.is_accelerator:
            set_alarm(self, self.device.limit, phase)

    @contextmanager
    def _spilled(self) -> Iterator[None]:
        try:
            with self._inside_as("spilling"), self._spilling:
                yield
        except TierFullError as error:
            raise MemoryLimitError(
                f"In {self._phase}, a result does not fit under the limit, and {error}.",
                2 * self.device.limit,
            ) from error

    @contextmanager
    def _inside_as(self, kind: str) -> Iterator[None]:
        flags = vars(self._inside)
        before, flags[kind] = flags.get(kind), True
        try:
            yield
        finally:
            flags[kind] = before


class _Intercepted:
    def __init__(self, guard: Guard, name: str, module: nn.Module, own: Callable[..., Any]) -> None:
        self.guard, self._own, self._call = guard, own, partial(guard.call, name, module, own)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._own(*args, **kwargs)
        return self._call((args, kwargs))

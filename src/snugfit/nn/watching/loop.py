"""Following a loop through its phases, by hooks that cost next to nothing."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import wraps
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from snugfit.nn.internals import active_fake_mode, node_number
from snugfit.nn.training.blocks import find_blocks
from snugfit.nn.training.trees import tensors_in
from snugfit.nn.watching.places import frames_from

NO_MODULE = "outside any module"


class Phase(IntEnum):
    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    EVALUATION = 4


class Listener(Protocol):
    def began(self) -> None:
        """The first forward pass is about to start."""

    def entered(self, name: str) -> None:
        """A phase or a block."""

    def left(self) -> None: ...

    def stepped(self, seconds: list[float]) -> None:
        """With the time of each phase since the step before."""


class Loop:
    """Without a model or an optimizer, it takes those that it sees."""

    def __init__(
        self, model: nn.Module | None, optimizer: Optimizer | None, listener: Listener
    ) -> None:
        self._listener, self._only = listener, optimizer
        self._thread = os.getpid(), threading.get_ident()
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._blocks, self.models = weakref.WeakSet[nn.Module](), weakref.WeakSet[nn.Module]()
        self.optimizers = weakref.WeakSet[Optimizer]([optimizer] if optimizer else [])
        self._calls: list[tuple[nn.Module, bool]] = []  # and whether each began a phase
        self._stepping: list[tuple[CodeType, bool]] = []  # each step's wrapper, and if it counts
        self._round: list[int] = []  # optimizers, from the one that ended the last step
        self._phases, self._seconds = [Phase.OTHER], [0.0] * len(Phase)
        self._since, self._has_run, self.has_begun = time.perf_counter(), False, False
        self.own_code: set[CodeType] = set()  # of the frames that the loop itself runs in
        self.first_node = 0  # of the latest step's graph, by autograd's numbers
        self.failed_in: str | None = None
        if model is not None:
            self._learn(model, "")

    @property
    def phase(self) -> Phase:
        return self._phases[-1]

    @property
    def module(self) -> str:
        """The block that is running, or else the innermost module with a name."""
        blocks = (module for module, _ in self._calls if module in self._blocks)
        for module in (*blocks, *(module for module, _ in self._calls[::-1])):
            if name := self._names.get(module):
                return name
        return NO_MODULE

    def weights(self) -> list[Tensor]:
        groups = (group for each in list(self.optimizers) for group in each.param_groups)
        found = [weight for group in groups for weight in group["params"]]
        return list(
            dict.fromkeys(found + [w for each in list(self.models) for w in each.parameters()])
        )

    def state(self) -> list[Tensor]:
        return tensors_in([list(each.state.values()) for each in list(self.optimizers)])

    def follow(self, stack: ExitStack) -> None:
        stack.enter_context(register_module_forward_pre_hook(self._enter_module))
        stack.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(self._enter_step))
        stack.enter_context(register_optimizer_step_post_hook(self._leave_step))
        for name in ("backward", "grad"):
            stack.callback(setattr, torch.autograd, name, own := getattr(torch.autograd, name))
            setattr(torch.autograd, name, self._as_a_phase(own))

    def skip(self, seconds: float) -> None:
        """This time was the watcher's, and not the loop's."""
        self._since += seconds

    def _is_ours(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return (os.getpid(), threading.get_ident()) == self._thread and not active_fake_mode()

    def _learn(self, model: nn.Module, prefix: str) -> None:
        if _has_weights(model):
            self.models.add(model)
        self._blocks.update(find_blocks(model).values())
        for name, module in model.named_modules(prefix=prefix):
            self._names[module] = name or type(module).__name__

    def _begin(self, phase: Phase) -> None:
        self._charge()
        self._phases.append(phase)
        self._listener.entered(phase.name.lower())

    def _end(self) -> None:
        self._listener.left()
        self._charge()
        self._phases.pop()

    def _charge(self) -> None:
        now = time.perf_counter()
        self._seconds[self.phase] += now - self._since
        self._since = now

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        if not self._is_ours():
            return
        # A dataset's transforms are modules too, and a checkpointed block runs again in backward.
        is_root = self.phase in (Phase.OTHER, Phase.OPTIMIZER) and _has_weights(module)
        if is_root:
            self._start_forward(module)
        self._calls.append((module, is_root))
        if module in self._blocks:
            self._listener.entered(self._names[module])

    def _start_forward(self, module: nn.Module) -> None:
        self._drop_failed_steps(sys._getframe())
        if module not in self._names:
            self._learn(module, type(module).__name__)
        trains = torch.is_grad_enabled()
        if trains and not self.has_begun:
            self.has_begun, self.own_code = True, {f.f_code for f in frames_from(sys._getframe())}
            self._seconds, self._since = [0.0] * len(Phase), time.perf_counter()
            self._listener.began()
        if trains and not self._has_run:
            self._has_run, self.first_node = True, node_number()
        self._begin(Phase.FORWARD if trains else Phase.EVALUATION)

    def _leave_module(self, module: nn.Module, *_: Any) -> None:
        if not (self._is_ours() and self._calls and self._calls[-1][0] is module):
            return
        if module in self._blocks:
            self._listener.left()
        self.failed_in = (self.failed_in or self.module) if sys.exception() else None
        if self._calls.pop()[1]:
            self._end()

    def _as_a_phase(self, backward: Callable[..., Any]) -> Any:
        @wraps(backward)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self._is_ours():
                return backward(*args, **kwargs)
            self._has_run, depth = True, len(self._calls)
            self._begin(Phase.BACKWARD)
            try:
                return backward(*args, **kwargs)
            except BaseException:
                self.failed_in = "the backward pass"
                raise
            finally:
                while len(self._calls) > depth:  # a recomputation that stops early runs no hooks
                    if self._calls.pop()[0] in self._blocks:
                        self._listener.left()
                self._end()

        return timed

    def _enter_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_ours():
            return
        # A plan steps twins of the optimizer on slices of the weights.
        first = next((w for group in optimizer.param_groups for w in group["params"]), None)
        is_real = optimizer is self._only if self._only else getattr(first, "requires_grad", False)
        self._drop_failed_steps(sys._getframe(2))
        is_nested = any(counts for _, counts in self._stepping)
        self._stepping.append((sys._getframe(1).f_code, is_real and not is_nested))
        self._begin(Phase.OPTIMIZER)

    def _drop_failed_steps(self, frame: FrameType) -> None:
        """No hook runs when a step raises. Its wrapper is then no longer among the frames."""
        while self._stepping and self.phase == Phase.OPTIMIZER:
            wrapper = self._stepping[-1][0]
            if sum(each.f_code is wrapper for each in frames_from(frame)) >= len(self._stepping):
                return
            self._stepping.pop()
            self._end()

    def _leave_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not (self._is_ours() and self._stepping):
            return
        self._end()
        if not (self._stepping.pop()[1] and self.has_begun and self.phase == Phase.OTHER):
            return
        self.optimizers.add(optimizer)
        if self._has_run and self._leads(optimizer):
            seconds, self._seconds, self._has_run = self._seconds, [0.0] * len(Phase), False
            self._listener.stepped(seconds)

    def _leads(self, optimizer: Optimizer) -> bool:
        """Of several, the first ends the steps, until another comes round twice without it."""
        if self._round[:1] in ([], [id(optimizer)]) or id(optimizer) in self._round:
            self._round = [id(optimizer)]
            return True
        self._round.append(id(optimizer))
        return False


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None

"""Filling an account as a loop runs, and choosing the steps to look at closely."""

import time
from contextlib import ExitStack

import torch
from torch import nn
from torch.optim import Optimizer

from snugfit.memory.limits import format_size
from snugfit.memory.system import at_fork
from snugfit.nn.internals import current_dispatch_mode
from snugfit.nn.watching.account import WARM_UP, Account
from snugfit.nn.watching.findings import holders
from snugfit.nn.watching.gauge import Gauge, MemoryReading
from snugfit.nn.watching.keepers import Hunts
from snugfit.nn.watching.loop import Loop
from snugfit.nn.watching.outlets import Ranges, Scalars
from snugfit.nn.watching.probe import Moment, Probe
from snugfit.nn.watching.sampler import SamplingThread
from snugfit.runtime.messages import say

_MOST_SHARE = 0.005  # of the time, for exact readings
_FIRST_LATER_PROBE, _MOST_PASSES_PROBED = 256, 16
_LEAST_STEPS_READ = 20
_MOSTLY = 0.9  # of what is held. If less is alive, that is worth saying
_ALLOCATION_FAILS = ("can't allocate memory", "out of memory", "bad_alloc")


class Observer:
    def __init__(self, model: nn.Module | None, optimizer: Optimizer | None, gauge: Gauge) -> None:
        self._account, self._gauge = Account(), gauge
        self._loop = Loop(model, optimizer, self)
        self._device = torch.device("cpu")
        self._probe: Probe | None = None
        self._hunts = Hunts(self._account)
        self._next_probe, self._next_floor = 2, 0.0
        self._probed_step = self._failed_step = -1
        self.ranges: Ranges | None = None
        self.scalars: Scalars | None = None

    def start(self, stack: ExitStack) -> None:
        self._outer_mode = current_dispatch_mode()
        self._loop.follow(stack)
        self._sampler = SamplingThread(self._loop, self._gauge, self._passed_the_limit)
        stack.callback(self._sampler.stop)
        stack.callback(self._end_probe)
        stack.callback(self._hunts.end)
        _running.add(self)
        stack.callback(_running.discard, self)

    def account(self) -> Account:
        account, sampler, gauge = self._account, self._sampler, self._gauge
        sampler.read(now=True)
        account.memory, account.on_gpu = list(sampler.memory.rows), bool(gauge.gpu)
        account.most_live, account.most_held = sampler.most_live, sampler.most_held
        account.peak = sampler.peak
        account.ceiling, account.limit_is_stated = gauge.ceiling, gauge.is_stated
        loading = sampler.loading.copy()
        account.loading_share = loading.total() / max(1, sampler.looks)
        account.loading_place = max(loading, key=loading.__getitem__, default=None)
        return account

    def failed(self, error: BaseException) -> None:
        """Its traceback keeps the step's tensors alive, so they can still be counted."""
        is_runtime = isinstance(error, RuntimeError)
        if isinstance(error, MemoryError) or (
            is_runtime and any(map(str(error).__contains__, _ALLOCATION_FAILS))
        ):
            place = f", in {self._loop.failed_in}" * bool(self._loop.failed_in)
            how = f"An allocation failed in step {self._account.steps + 1}{place}."
            self._account.failure = how, self._holders(self._gauge.read().live)
            self._failed_step = self._account.steps
            self._account.probe = self._account.probe or self._probe

    def began(self) -> None:
        start, weights = time.perf_counter(), self._loop.weights()
        self._gauge.calibrate()  # again, now that the loop's imports are done
        self._device = weights[0].device
        if self._device.type == "cuda":
            self._gauge.turn_to(self._device)
            self._sampler.forget()
            self._account.failure = None  # that was the host's
        self._begin_probe()
        tensors = Probe(self._loop, self._device).now().total
        self._account.base = max(0, self._gauge.read().live - tensors)
        self._loop.skip(time.perf_counter() - start)

    def entered(self, name: str) -> None:
        if self._probe and name in ("forward", "evaluation"):
            self._passes_probed += 1
            if self._passes_probed > _MOST_PASSES_PROBED:  # no step may ever end it
                self._end_probe()
        if self.ranges:
            self.ranges.push(name)

    def left(self) -> None:
        self._sampler.read()
        if self.ranges:
            self.ranges.pop()

    def stepped(self, seconds: list[float]) -> None:
        account, start = self._account, time.perf_counter()
        self._sampler.is_counting = False
        account.steps += 1
        account.times.add((1, *seconds))
        if self.scalars:
            self.scalars.add(account.steps, seconds)
        self._end_probe(is_whole=True)
        if account.steps >= WARM_UP:
            self._note_floor(start)
        if account.steps == 1:
            account.sizes = _layer_sizes(list(self._loop.models))
        begins_hunt = self._hunts.stepped()
        is_due = account.steps + 1 == self._next_probe
        if is_due:
            self._next_probe = max(_FIRST_LATER_PROBE, 4 * self._next_probe)
        if not self._probe and (begins_hunt or is_due):
            self._begin_probe()
        self._loop.skip(time.perf_counter() - start)
        self._sampler.is_counting = account.steps >= WARM_UP

    def _note_floor(self, now: float) -> None:
        steps = self._account.steps
        if now >= self._next_floor or steps % (1 + steps // _LEAST_STEPS_READ) == 0:
            start = time.thread_time()
            self._account.floors.add((self._account.steps, self._gauge.allocated()))
            self._next_floor = now + (time.thread_time() - start) / _MOST_SHARE

    def _begin_probe(self) -> None:
        """Not inside a mode that the loop has entered, whose end would end the probe instead."""
        if current_dispatch_mode() is self._outer_mode:
            self._probe, self._passes_probed = Probe(self._loop, self._device), 0
            self._probed_step = self._account.steps
            self._probe.__enter__()

    def _end_probe(self, *, is_whole: bool = False) -> None:
        account, probe = self._account, self._probe
        if not probe or current_dispatch_mode() is not probe:  # modes end in order
            return
        probe.__exit__(None, None, None)
        probe.finish()
        self._probe = None
        account.joins_graphs = account.joins_graphs or probe.joins_graphs
        if is_whole or not account.probe:
            account.probe = probe
        failure = account.failure if self._failed_step == self._probed_step else None
        if failure and probe.peak.total > failure[1].total:  # it went on rising
            account.failure = failure[0], probe.peak

    def _holders(self, live: int) -> Moment:
        """Outside a probe, activations can only be told from what else is alive."""
        moment = (self._probe or Probe(self._loop, self._device)).now()
        rest = live - self._account.base - moment.total
        moment.by_category["others" if self._probe else "activations and others"] = max(0, rest)
        return moment

    def _passed_the_limit(self, reading: MemoryReading) -> None:
        """It says so at once, since the system may be about to end the process."""
        (live, held), step = reading, self._account.steps
        limit = "the limit" if self._gauge.is_stated else "most of what was free"
        how = f"Step {step + 1} took {format_size(held)}, above {limit}."
        if live < _MOSTLY * held:
            how += f" Only {format_size(live)} of that was alive."
        try:
            moment = self._holders(live)
        except RuntimeError:  # the loop has changed a dict meanwhile
            moment = Moment({}, {}, self._loop.phase)
        self._account.failure, self._failed_step = (how, moment), step
        say(f"snugfit: {how} {holders(moment)}")


def _leave_the_child_alone() -> None:
    """A loader's worker would otherwise keep a probe for its whole life."""
    for observer in _running:
        observer._end_probe()
        observer._hunts.end()


_running: set[Observer] = set()
at_fork(after_in_child=_leave_the_child_alone)


def _layer_sizes(models: list[nn.Module]) -> list[tuple[str, tuple[int, ...], int]]:
    """Of the weights that are multiplied with: each one's name, its two sides and its size."""
    return [
        (f"{name}.{own}".lstrip("."), tuple(weight.shape[:2]), weight.numel())
        for model in models
        for name, module in model.named_modules()
        for own, weight in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(weight)
        and weight.ndim >= 2
        and "weight" in own
        and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]

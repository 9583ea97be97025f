"""A working set's variables on the device, and the launches that step them."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from snugfit.linear.backends.gpu import step_kernels
from snugfit.linear.backends.gpu.arena import ALIGNMENT, Arena
from snugfit.linear.backends.gpu.bus import Bus
from snugfit.linear.backends.gpu.device import LAUNCH, Device
from snugfit.linear.backends.gpu.formulas import FORMULAS
from snugfit.linear.backends.gpu.step_kernels import Items, Pages, Shared, State
from snugfit.memory.arrays import Array

ITEM_BYTES = 4 * len(Items._fields)
MOST_ITEMS = 2**30  # they are counted in 32 bits
_MOST_STEPS, _PATIENCE = 4096, 128
_BURST_ENTRIES = 2**29  # bursts stay short, as the host may have to wait for a few
_LEAST_ITEMS_IN_A_TILE = 8
_GIVEN = 3  # numbers that a formula may take


class Equipment(NamedTuple):
    device: Device
    arena: Arena
    bus: Bus


class Start(NamedTuple):
    """A number for each item, and those that they share."""

    scores: Array
    targets: Array
    costs: Array
    variables: Array
    terms: Any  # a loss or a penalty
    stride: float = 0.0
    zone: tuple[float, float] = (0.0, 0.0)


def fixed_bytes(width: int) -> int:
    """All that `Steps` and its pages take but for the items, with each array's padding."""
    return 4 * len(Shared._fields) * width + 20 * ALIGNMENT


class Steps:
    def __init__(
        self, equipment: Equipment, pages: Pages, most: int, width: int, *, rates: bool, held: bool
    ) -> None:
        """For up to `most` items, whose entries have `width` places."""
        self._device, arena, self._bus = equipment
        self._pages, self._width = pages, width
        self._items = Items(*(arena.take(most) for _ in Items._fields))
        wanted = (True,) * 4 + (rates, held)
        self.shared = Shared(*(arena.take(width) if each else None for each in wanted))
        self._numbers = arena.take(len(State._fields) + _GIVEN)
        self._state = State(*self._numbers[:-_GIVEN].split(1))
        self._landed = arena.take(1, dtype=torch.int32)
        self._burst: Callable[[], None] | None = None
        self._queue: deque[Any] = deque()
        self._crowding = 1.0
        entries, self._page = (pages.data if pages.indices is None else pages.indices).shape
        entries *= self._page
        self._burst_steps = min(self._device.tuning.burst, -(-_BURST_ENTRIES // entries))

    def start(self, start: Start) -> None:
        """None of the items takes part until it has been `let_in`."""
        self._formula, self._count = FORMULAS[type(start.terms)], start.scores.size
        for name in ("scores", "targets", "costs", "variables"):
            self._bus.write(getattr(self._items, name), getattr(start, name))
        (low, high), shared = start.zone, self.shared
        state = State(*[0] * len(State._fields))
        state = state._replace(stride=start.stride, low=low, high=high, crowding=self._crowding)
        self._bus.write(self._numbers, np.array([*state, *start.terms]))
        changes = shared.pulls, shared.velocities, shared.proposals, shared.weights
        with self._device.on(self._device.kernels):
            for vector in (self._items.velocities[: self._count], *changes, self._landed):
                vector.zero_()

    def let_in(self, count: int) -> None:
        """The first `count` items have their pages in place."""
        with self._device.on(self._device.kernels):
            self._landed.fill_(count)

    def keep_busy(self) -> None:
        """Queue more steps if the device is about to run out. This never waits for it."""
        while self._queue and self._queue[0].query():
            self._queue.popleft()
        for _ in range(self._device.tuning.queued - len(self._queue)):
            self._launch_burst()
            self._queue.append(event := self._device.event())
            event.record(self._device.kernels)

    def run(self, target: Callable[[float], float]) -> tuple[int, float]:
        """Step until the gap is the `target` of the first gap, or stops falling.

        Returns the number of steps, and the share of the first gap that is left.
        """
        steps, best, found_at = 0, math.inf, 0
        while True:
            self._launch_burst()
            steps += self._burst_steps
            state = State(*self._bus.read(self._numbers[:-_GIVEN]).tolist())
            if state.gap < 0.9 * best:
                best, found_at = state.gap, steps
            patience = min(_MOST_STEPS, 2 * found_at + _PATIENCE)
            if not (math.inf > state.gap > target(state.first_gap) and steps < patience):
                self._crowding = min(state.crowding, self._count) if state.crowding > 0 else 1.0
                return steps, state.gap / state.first_gap if state.first_gap else 0.0

    def variables(self, started_at: Array) -> Array:
        """Those that have not moved keep the digits that float32 lacks."""
        found = self._bus.read(self._items.variables[: self._count])
        return np.where(found == started_at.astype(np.float32), started_at, found)

    def _launch_burst(self) -> None:
        with self._device.on(self._device.kernels):
            (self._burst or self._launch_steps)()
        self._burst = self._burst or self._device.recorded(self._launch_steps)

    def _launch_steps(self) -> None:
        items, pages, shared, state = self._items, self._pages, self.shared, self._state
        tuning, width, most = self._device.tuning, self._width, len(items.scores)
        page = self._page
        lanes = min(triton.next_power_of_2(page), tuning.tile // _LEAST_ITEMS_IN_A_TILE)
        lanes = lanes if pages.indices is None else page
        at_once = min(tuning.tile // lanes, triton.next_power_of_2(most))
        block = min(tuning.tile, triton.next_power_of_2(max(most, width)))
        shape = self._formula, at_once, lanes, page

        def grid(count: int, each: int) -> tuple[int]:
            return (min(tuning.programs, triton.cdiv(count, each)),)

        given, landed = self._numbers[-_GIVEN:], self._landed
        for _ in range(self._burst_steps):
            step_kernels.propose[grid(most, at_once)](
                items, pages, shared, state, given, landed, width, *shape, **LAUNCH
            )
            step_kernels.measure[grid(width, block)](shared, state, width, block, **LAUNCH)
            step_kernels.decide[1,](state, num_warps=1, **LAUNCH)
            step_kernels.advance[grid(max(most, width), block)](
                items, shared, state, landed, width, block, **LAUNCH
            )

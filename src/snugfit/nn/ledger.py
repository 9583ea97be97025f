"""The account of one step under one mix: what is held when, and how long it all takes."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from snugfit.memory.arrays import Array
from snugfit.nn.machine import Machine
from snugfit.nn.mix import Mix
from snugfit.nn.team import Team
from snugfit.nn.tracing.optimizer_use import OptimizerUse
from snugfit.nn.tracing.trace import Trace, held


class Kind(IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER_STATE = 2
    ACTIVATIONS = 3
    WORKSPACE = 4


class Setting(NamedTuple):
    """What all the mixes for one batch have in common."""

    machine: Machine
    optimizer: OptimizerUse
    is_elementwise: bool  # whether the optimizer can update a slice of a weight
    rows: int
    keeps_gradients: bool = False  # of earlier batches, beside the step's own
    team: Team = Team()


class Holdings(NamedTuple):
    kinds: Array
    starts: Array
    ends: Array
    sizes: Array


class Ledger:
    """Each technique makes its own entries."""

    def __init__(self, setting: Setting, trace: Trace, mix: Mix) -> None:
        self.setting, self.machine, self.trace, self.mix = setting, setting.machine, trace, mix
        self.passes = -(-setting.rows // mix.rows)
        self.died = trace.storages["died"].copy()
        self.kept_saves = ~trace.saves["is_input"]  # a technique strikes out those it takes over
        self.seconds = 0.0
        self.spilled = 0.0  # bytes in the slower tier
        self._entries: list[tuple[Array, ...]] = []

    def hold(self, kind: Any, start: Any, end: Any, size: Any) -> None:
        """Each argument is one value or an array."""
        self._entries.append(np.broadcast_arrays(*map(np.atleast_1d, (kind, start, end, size))))

    def hold_always(self, kind: Kind, size: Any) -> None:
        self.hold(kind, 0, self.trace.end, size)

    def spend_each_pass(self, seconds: float) -> None:
        self.seconds += self.passes * seconds

    def calls_of(self, blocks: frozenset[int]) -> Array:
        return np.array([block in blocks for block in self.trace.calls["block"].tolist()])

    def operator_seconds(self) -> Array:
        operators, machine = self.trace.operators, self.machine
        traffic = operators["traffic"] + operators["fixed_traffic"]
        return (
            operators["flops"] / machine.flops
            + traffic / machine.bandwidth
            + machine.operator_seconds
        )

    def holdings(self) -> Holdings:
        kinds, starts, ends, sizes = map(np.concatenate, zip(*self._entries, strict=True))
        return Holdings(kinds, starts, np.maximum(ends, starts - 1), self.machine.rounded(sizes))

    def timeline(self, holdings: Holdings, chosen: Array | float = 1.0) -> Array:
        return held(holdings.starts, holdings.ends, holdings.sizes * chosen, self.trace.end + 1)

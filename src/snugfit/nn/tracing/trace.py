"""What one pass allocates, saves and computes. Time counts operators, and an end is inclusive.

The pass was run with nothing saved and each gradient dropped at once. What a strategy
keeps on top of that is worked out from these tables.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugfit.memory.arrays import Array

NEVER = -1
OUTSIDE = -1  # in place of a block's number: all that is in no block
# `fixed`: it has a weight's shape and is no activation, so it likely does not grow with the rows.
STORAGE = np.dtype(
    [
        ("size", "f8"),
        ("born", "i8"),
        ("died", "i8"),
        ("module", "i8"),
        ("fixed", "?"),
        ("is_gradient", "?"),
        ("count", "f8"),  # of times that it is allocated, which is once for each tile
        ("is_square", "?"),  # so it may grow as the square of a row's length
    ]
)
# One for each storage and call of a block. The last call stands for all that is outside them.
# An input is saved only if its block is checkpointed, and a product only if that is selective.
SAVE = np.dtype(
    [
        ("storage", "i8"),
        ("call", "i8"),
        ("needed", "i8"),
        ("released", "i8"),
        ("is_input", "?"),
        ("is_product", "?"),
    ]
)
CALL = np.dtype(
    [("block", "i8"), ("start", "i8"), ("end", "i8"), ("needed", "i8"), ("released", "i8")]
)
OPERATOR = np.dtype(
    [
        ("flops", "f8"),
        ("traffic", "f8"),
        ("fixed_traffic", "f8"),
        ("scratch", "f8"),
        ("is_product", "?"),
        ("copied", "f8"),  # of a shared weight's gradient, if a dispatch mode watches the sum
    ]
)
# `ready`: when its gradient is, or NEVER. `movable`: it is a plain one, which no pass changes.
WEIGHT = np.dtype([("size", "f8"), ("trainable", "?"), ("ready", "i8"), ("movable", "?")])
WEIGHT_USE = np.dtype([("weight", "i8"), ("start", "i8"), ("end", "i8")])


class Region(NamedTuple):
    """A call of a module, which by its shapes and operators may be run a tile at a time."""

    module: str
    forward: tuple[int, int]  # its first operator and its last
    backward: tuple[int, int] | None
    inputs: tuple[int, ...]  # storages
    rows: float  # for each of the batch's. 0 if it cannot be tiled along them
    tokens: float  # likewise


@dataclass(frozen=True, eq=False)
class Trace:
    rows: int
    storages: Array
    saves: Array
    calls: Array
    operators: Array
    backward_start: int
    weights: Array  # in the order of `Training.weights`
    weight_uses: Array
    users: list[set[str | None]]  # of each weight: modules, or None for the loss function
    modules: list[str]
    regions: list[Region]
    unrepeatable: frozenset[int]  # blocks that would compute something else the second time
    is_random: bool
    ranks_rows: bool
    branches: bool  # whether Python reads a number that was computed from the batch
    sparse_bytes_per_row: float  # of gradients
    changed: tuple[str, ...]  # the buffers and weights that the pass changes
    head: str | None  # a linear layer whose output goes to a softmax
    eps: float  # of the coarsest type in which it takes a product
    is_real: bool  # whether real rows were run, since fake tensors failed
    is_scaled: bool = False  # from another number of rows

    @property
    def end(self) -> int:
        """The moment of the update."""
        return self.operators.size

    def scaled(self, rows: int) -> "Trace":
        storages, operators, share = self.storages.copy(), self.operators.copy(), rows / self.rows
        storages["size"] *= np.where(storages["fixed"], 1, share)
        for name in ("flops", "traffic", "scratch"):
            operators[name] *= share
        return dataclasses.replace(
            self, rows=rows, storages=storages, operators=operators, is_scaled=True
        )

    def stretched(self, factor: float) -> "Trace":
        """For rows that are so many times as long. It errs on the large side."""
        storages, operators = self.storages.copy(), self.operators.copy()
        storages["size"] *= np.where(storages["fixed"], 1, factor ** (1 + storages["is_square"]))
        for name in ("flops", "traffic", "scratch"):
            operators[name] *= factor
        regions = [each._replace(tokens=each.tokens * factor) for each in self.regions]
        return dataclasses.replace(self, storages=storages, operators=operators, regions=regions)

    def made_in(self, calls: Array) -> Array:
        """Which storages are, given which calls."""
        starts, ends = self.calls["start"][calls], self.calls["end"][calls]
        return held(starts, ends, np.ones(starts.size), self.end + 1)[self.storages["born"]] > 0

    @functools.cached_property
    def is_inner(self) -> Array:
        """Which saves are of a storage that was made in their own call."""
        born = self.storages["born"][self.saves["storage"]]
        return (born >= self.calls["start"][self.saves["call"]]) & ~self.saves["is_product"]

    @functools.cached_property
    def passing_bytes(self) -> Array:
        """For each call, the most that it holds as it runs, beyond all that it saves."""
        born, sizes, extras = (
            self.storages["born"],
            self.storages["size"],
            np.zeros(self.calls.size),
        )
        for number, (_, start, end, *_) in enumerate(self.calls[:-1].tolist()):
            saved = self.saves["storage"][(self.saves["call"] == number) & self.is_inner]
            died, own = self.storages["died"].clip(max=end), (start <= born) & (born <= end)
            died[saved] = end
            live = held(born[own] - start, died[own] - start, sizes[own], end - start + 1)
            live += self.operators["scratch"][start : end + 1]
            extras[number] = max(0, live.max(initial=0) - sizes[saved].sum())
        return extras


def held(starts: Array, ends: Array, sizes: Array, moments: int) -> Array:
    """The bytes at each moment."""
    changes = np.bincount(starts, sizes, moments + 1) - np.bincount(ends + 1, sizes, moments + 1)
    return changes.cumsum(dtype=float)[:moments]

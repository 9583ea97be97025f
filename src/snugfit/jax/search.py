"""The least accumulation and rematerialisation that fit a limit."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from snugfit.errors import InputError, MemoryLimitError
from snugfit.jax.accumulation import Accumulation, Count, LossFunction, accumulated
from snugfit.jax.devices import JaxBudget
from snugfit.jax.probe import LossProbe, Unproven
from snugfit.jax.rematerialisation import rematerialised
from snugfit.jax.rows import BatchRows
from snugfit.jax.sharding import shardings_of
from snugfit.memory.limits import MB, LimitSetting, format_size

_SLACK = MB  # in a suggested limit, for the small arrays that come and go before the next try


class GradientPlanner:
    """Chooses how to compute `jax.value_and_grad(loss_fn, has_aux=True)` inside a larger function.

    `build` makes that jitted function from a candidate. Of its `arguments`, the first is the
    parameters and the last is the batch.
    """

    def __init__(
        self,
        loss_fn: LossFunction,
        build: Callable[[LossFunction], Any],
        arguments: tuple[Any, ...],
        limit: LimitSetting,
    ) -> None:
        self._losses = {False: loss_fn, True: rematerialised(loss_fn)}
        self._build, self._arguments, self._budget = (
            build,
            arguments,
            JaxBudget(arguments, limit),
        )
        self._rows = BatchRows.of(arguments[-1])
        self._whole = self._rows.count(arguments[-1])
        self._split = Accumulation(None, [])
        self._compiled: dict[tuple[int, bool], tuple[Any, float]] = {}

    def plan(self, count: Count | None) -> Any:
        """The first candidate that fits, or `MemoryLimitError`."""
        if self._fits(self._whole, False):
            return self._planned(self._whole, False)
        probe = LossProbe(
            self._losses[False], self._arguments[0], self._arguments[-1], self._budget
        )
        reasons, trial_room = {}, math.inf
        is_proven = is_refuted = False
        for again in (False, True):
            if again:
                try:
                    probe.check_rematerialised(self._losses[True])
                except Unproven as error:
                    reasons["Nothing is rematerialised"] = str(error)
                    break
                if self._fits(self._whole, True):
                    return self._planned(self._whole, True)
            if not is_proven and not is_refuted:
                try:
                    self._split, is_proven = probe.split(self._losses[again], count), True
                    reasons.clear()
                except Unproven as error:
                    reasons["The batch is not split"] = str(error)
                    is_refuted = error.room is None
                    trial_room = min(trial_room, error.room) if error.room else math.inf
            if is_proven and self._fits(self._rows.shards, again):
                return self._planned(self._most_rows(again), again)
        raise self._refusal(reasons, math.inf if is_proven else trial_room)

    def _most_rows(self, again: bool) -> int:
        """In even parts. Each try is a compilation, so it interpolates between the nearest two."""
        shards = self._rows.shards
        per_shard = self._whole // shards
        sizes = sorted({shards * -(-per_shard // parts) for parts in range(1, per_shard + 1)})
        low, high = 0, len(sizes) - 1
        while high - low > 1:
            needs = [self._needs(sizes[k], again) for k in (low, high)]
            guess = np.interp(self._budget.room, needs, (sizes[low], sizes[high]))
            place = max(low + 1, int(np.searchsorted(sizes, guess, "right")) - 1)
            place = place if needs[1] < math.inf else (low + high) // 2
            low, high = (place, high) if self._fits(sizes[place], again) else (low, place)
        return sizes[low]

    def _fits(self, size: int, again: bool) -> bool:
        return self._needs(size, again) <= self._budget.room

    def _needs(self, size: int, again: bool) -> float:
        if (size, again) not in self._compiled:
            loss_fn, shardings = self._losses[again], shardings_of(self._arguments[0])
            jitted = self._build(
                jax.value_and_grad(loss_fn, has_aux=True)  # so it never splits a larger batch
                if size == self._whole
                else accumulated(loss_fn, self._rows, shardings, size, self._split)
            )
            self._compiled[size, again] = jitted, self._budget.added_by(jitted, *self._arguments)
        return self._compiled[size, again][1]

    def _planned(self, size: int, again: bool) -> Any:
        function, added = self._compiled[size, again]
        function.predicted_peak = self._budget.peak(added)
        function.micro_batch_rows, function.rematerialises = size, again
        return function

    def _refusal(self, reasons: dict[str, str], trial_room: float) -> Exception:
        """Only allowed candidates were compiled, so the least of them is sure to do."""
        budget, least = self._budget, min(added for _, added in self._compiled.values())
        why = "".join(f" {what}, as {reason}." for what, reason in reasons.items())
        if trial_room < least:
            enough = format_size(budget.peak(trial_room) + _SLACK)
            why += f" With {enough} it could be tried, and a split might then fit."
        if least == math.inf:
            return InputError(f"XLA cannot compile this within the device's memory.{why}")
        needed = budget.peak(least) + _SLACK
        return MemoryLimitError(
            f"The device memory limit of {format_size(budget.ceiling)} is too small for this "
            f"function, with {format_size(budget.held[budget.tightest])} held already on "
            f"{budget.tightest}. Raise the limit to {format_size(needed)} or more.{why}",
            needed,
        )

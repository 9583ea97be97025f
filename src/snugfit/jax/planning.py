"""The least accumulation and rematerialisation that fit a limit."""

import functools
from typing import Any

import jax
import numpy as np

from snugfit.errors import InputError, MemoryLimitError
from snugfit.jax.accumulation import Count, LossFunction, Rows, accumulated
from snugfit.jax.probe import agree, fingerprinting, ranks_rows, unlike_rows
from snugfit.jax.rematerialisation import rematerialised
from snugfit.memory import meter
from snugfit.memory.limits import AUTO_SHARE, MB, LimitSetting, ceiling_of, format_size

_UNSEEN_ON_A_CPU = 32 * MB  # its runtime's scratch space, which the analysis leaves out
_PROBED_ROWS = (4, 2)
_NO_ROOM = "the limit has no room to try two rows together"


def plan(
    loss_fn: LossFunction,
    params: Any,
    batch: Any,
    device_memory_limit: LimitSetting = "auto",
    *,
    count: Count | None = None,
) -> Any:
    """`jax.jit(jax.value_and_grad(loss_fn))` within a limit, or `MemoryLimitError`.

    `count(batch)` is what the loss divides by, such as the tokens that are not padding. By default
    it is the rows. The result has `predicted_peak`, `micro_batch_rows` and `rematerialises`.
    """
    planner = _Planner(loss_fn, params, batch, device_memory_limit)
    whole, rule = planner.whole, count or planner.rows.count
    if planner.fits(whole, False, rule):
        return planner.planned(whole, False, rule)
    weigh, obstacle = planner.probe([rule] if count else [rule, None])
    for again in (False, True):
        if planner.fits(whole, again, rule):
            return planner.planned(whole, again, rule)
        if not obstacle and planner.fits(1, again, weigh):
            return planner.planned(planner.most_rows(again, weigh), again, weigh)
    needed = min(planner.needs(whole, again, rule) for again in (False, True))
    if obstacle in (None, _NO_ROOM):
        for_parts = min(planner.needs(1, again, weigh or rule) for again in (False, True))
        needed = min(needed, max(for_parts, planner.least_to_probe))
    raise MemoryLimitError(
        f"The device memory limit of {format_size(planner.ceiling)} is too small for this "
        f"function, with {format_size(planner.held)} held already. "
        f"Raise the limit to {format_size(needed)} or more."
        + f" The batch is not split, as {obstacle}."
        * bool(obstacle),
        needed,
    )


class _Planner:
    def __init__(self, loss_fn: LossFunction, params: Any, batch: Any, limit: LimitSetting) -> None:
        if not callable(loss_fn):
            raise InputError(
                "loss_fn must be a function, which is called as loss_fn(params, batch)."
            )
        if getattr(out := jax.eval_shape(loss_fn, params, batch), "shape", None) != ():
            raise InputError(
                f"loss_fn must return one number, and returned {out}. Return the mean."
            )
        self._losses = {False: loss_fn, True: rematerialised(loss_fn)}
        self._params, self._batch, self.rows = params, batch, Rows.of(batch)
        self.whole, leaves = self.rows.count(batch), jax.tree.leaves((params, batch))
        placed = [each for each in leaves if isinstance(each, jax.Array)]
        device = min(placed[0].devices(), key=str) if placed else jax.local_devices()[0]
        self.held, spare = _held_and_spare(device)
        self.ceiling = ceiling_of(limit, self.held, spare)
        to_come = (each for each in leaves if not isinstance(each, jax.Array))
        self._beside = self.held + sum(
            np.size(x) * jax.numpy.result_type(x).itemsize for x in to_come
        )
        self._beside += _UNSEEN_ON_A_CPU * (device.platform == "cpu")
        self._jitted, self.least_to_probe = functools.cache(self._jit), 0

    def fits(self, size: int, again: bool, count: Count | None) -> bool:
        return self.needs(size, again, count) <= self.ceiling

    def most_rows(self, again: bool, count: Count | None) -> int:
        """In even parts. Each try is a compilation, so it starts from a straight line's guess."""
        sizes = sorted({-(-self.whole // parts) for parts in range(1, self.whole + 1)})
        ends = [self.needs(size, again, count) for size in (1, self.whole)]
        guess = np.interp(self.ceiling, ends, (1, self.whole))
        place = max(k for k, size in enumerate(sizes) if size <= guess)
        while not self.fits(sizes[place], again, count):
            place -= 1
        while sizes[place] < self.whole and self.fits(sizes[place + 1], again, count):
            place += 1
        return sizes[place]

    def planned(self, size: int, again: bool, count: Count | None) -> Any:
        function = self._jitted(size, again, count)
        function.predicted_peak = self.needs(size, again, count)
        function.micro_batch_rows, function.rematerialises = size, again
        return function

    def probe(self, rules: list[Count | None]) -> tuple[Count | None, str | None]:
        """The first weighting that gives a few rows' own value and gradient, or what went wrong."""
        if any(
            isinstance(each, jax.ShapeDtypeStruct)
            for each in jax.tree.leaves((self._params, self._batch))
        ):
            return None, "only real arrays can show that to be right"
        if self.whole == 1:
            return None, "it has one row"
        try:
            if ranks_rows(self._losses[False], self._params, self._batch, self.rows):
                return None, "the loss sorts or ranks across the rows"
            return self._compare(rules)
        except (TypeError, ValueError) as error:
            return None, f"the loss function fails on another number of rows ({error})"

    def _compare(self, rules: list[Count | None]) -> tuple[Count | None, str | None]:
        peaks = []
        for rows, again in ((n, again) for again in (False, True) for n in _PROBED_ROWS):
            few = unlike_rows(self._batch, self.rows, min(rows, self.whole))
            unsplit = fingerprinting(jax.value_and_grad(self._losses[again]))
            peaks.append(self._peak(unsplit, few))
            self.least_to_probe = min(peaks)
            if peaks[-1] <= self.ceiling:
                break
        else:
            return None, _NO_ROOM
        whole = unsplit(self._params, few)
        for rule in rules:
            split = accumulated(self._losses[again], self.rows, 1, rule)
            if agree(whole, fingerprinting(split)(self._params, few)):
                return rule, None
        return (
            None,
            "that changes the result. Give `count` for padding, and a random key for each row",
        )

    def _jit(self, size: int, again: bool, count: Count | None) -> Any:
        if size == self.whole:  # so a larger batch is never split by a rule that was not probed
            return jax.jit(jax.value_and_grad(self._losses[again]))
        return jax.jit(accumulated(self._losses[again], self.rows, size, count))

    def needs(self, size: int, again: bool, count: Count | None) -> int:
        """JAX keeps what it has compiled, so asking again is free."""
        return self._peak(self._jitted(size, again, count), self._batch)

    def _peak(self, jitted: Any, batch: Any) -> int:
        found = jitted.lower(self._params, batch).compile().memory_analysis()
        return self._beside + found.output_size_in_bytes + found.temp_size_in_bytes


def _held_and_spare(device: Any) -> tuple[int, int]:
    if stats := device.memory_stats():
        return stats["bytes_in_use"], stats["bytes_limit"] - stats["bytes_in_use"]
    arrays = jax.live_arrays(device.platform)
    return sum(each.nbytes for each in arrays), int(AUTO_SHARE * meter.available())

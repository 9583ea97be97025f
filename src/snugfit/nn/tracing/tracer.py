"""The traces of one batch, taken as they are asked for."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from snugfit.errors import InputError
from snugfit.nn.tracing.substitutes import trace_fake, trace_real
from snugfit.nn.tracing.trace import NEVER, Trace
from snugfit.nn.training.batches import count_rows, take_rows
from snugfit.nn.training.hugging_face import as_planned
from snugfit.nn.training.training import Training

_REAL_ROWS = 2


class Rewrite(Protocol):
    """A technique that changes the operators of a pass, and so needs a trace of its own."""

    def rewriting(self, training: Training) -> AbstractContextManager[object]:
        """Around one pass. It raises if it had no effect."""


Rewrites = frozenset[Rewrite]


class Tracer:
    """If fake tensors fail, a few rows are run, and `check` is called after each operator."""

    def __init__(
        self,
        training: Training,
        batch: Any,
        device_type: str,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.training, self.device_type = training, device_type
        self._batch, self._check, self._is_real = batch, check, False
        self._taken: dict[Rewrites, dict[int, Trace | None]] = {}
        self._scaled: dict[tuple[int, Rewrites], Trace] = {}
        try:
            first = self._take(rows := count_rows(batch), frozenset())
        except InputError:
            raise
        except Exception as error:
            if training.device.type == "meta":
                raise InputError(
                    "The model has no weights, and its step cannot be traced without them: "
                    f"{in_a_line(error)} Some operators are traced only in bfloat16, "
                    "so try that dtype."
                ) from error
            if training.group.is_sharded:
                raise untraceable(error) from error
            self._is_real = True
        if self._is_real:  # outside the handler, so that a fault of the user's shows by itself
            first = self._take(min(rows, _REAL_ROWS), frozenset())
        self._first, self._taken[frozenset()] = first, {first.rows: first}
        self.whole = first if first.rows == rows else first.scaled(rows)

    def at(self, rows: int, rewrites: Rewrites) -> Trace | None:
        """Scaled from the nearest, unless it has been confirmed. None if it cannot be run."""
        if rewrites not in self._taken and self._batch is not None:
            self._try(self._first.rows, rewrites)
        if rows in (taken := self._taken.get(rewrites, {})):
            return taken[rows]
        if (known := list(filter(None, taken.values()))) and (rows, rewrites) not in self._scaled:
            nearest = min(known, key=lambda trace: max(trace.rows / rows, rows / trace.rows))
            self._scaled[rows, rewrites] = nearest.scaled(rows)
        return self._scaled.get((rows, rewrites))

    def confirm(self, rows: int, rewrites: Rewrites) -> bool:
        """Take this trace, and say whether it is new."""
        if self._is_real or self._batch is None or rows in self._taken.get(rewrites, ()):
            return False
        self._try(rows, rewrites)
        self._scaled.clear()
        return True

    def stretched(self, rows: int = 0, factor: float = 1) -> "Tracer":
        """For more rows, or longer ones. It has only the traces taken so far, and no batch."""
        other = copy.copy(self)
        other._batch, other._scaled, other._check = None, {}, lambda: None
        other._taken = {
            rewrites: {rows: each and each.stretched(factor) for rows, each in taken.items()}
            for rewrites, taken in self._taken.items()
        }
        whole = other.at(max(rows, self.whole.rows), frozenset())
        assert whole is not None
        other.whole = whole
        return other

    def _try(self, rows: int, rewrites: Rewrites) -> None:
        self._taken.setdefault(rewrites, {})[rows] = None
        try:
            trace = self._take(rows, rewrites)
        except MemoryError:
            raise
        except Exception:  # the plain step works, so the plan does without this variant
            return
        if ((trace.weights["ready"] == NEVER) == (self.whole.weights["ready"] == NEVER)).all():
            self._taken[rewrites][rows] = trace

    def _take(self, rows: int, rewrites: Rewrites) -> Trace:
        training, batch = self.training, take_rows(self._batch, slice(rows))
        with as_planned(training), ExitStack() as stack:
            for each in rewrites:
                stack.enter_context(each.rewriting(training))
            if self._is_real:
                return trace_real(training, batch, self.device_type, self._check)
            return trace_fake(training, batch, self.device_type)


def untraceable(error: Exception) -> InputError:
    return InputError(
        "A model that is divided among processes has to be traced with fake tensors, and this one "
        f"fails: {in_a_line(error)} Try bfloat16 weights, or DistributedDataParallel."
    )


def in_a_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]

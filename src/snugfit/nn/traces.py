"""The traces of one batch, taken as they are asked for."""

import copy
from collections.abc import Callable
from typing import Any

from snugfit.errors import InputError
from snugfit.nn.batches import count_rows, take_rows
from snugfit.nn.ledger import Setting
from snugfit.nn.machine import Machine
from snugfit.nn.techniques.lazy_logits import lazy_output
from snugfit.nn.techniques.sliced_update import is_elementwise
from snugfit.nn.tracing.optimizer_use import optimizer_use
from snugfit.nn.tracing.stand_ins import trace_fake, trace_real
from snugfit.nn.tracing.trace import NEVER, Trace
from snugfit.nn.training import Training

_REAL_ROWS = 2


class Traces:
    """If fake tensors fail, a few rows are run, and `check` is called after each operator."""

    def __init__(
        self, training: Training, batch: Any, device_type: str, check: Callable[[], None]
    ) -> None:
        self._training, self._batch, self._check = training, batch, check
        self._as_cuda = device_type == "cuda" and training.device.type != "cuda"
        self._exact: dict[tuple[int, bool], Trace | None] = {}
        self._scaled: dict[tuple[int, bool], Trace] = {}
        self.is_real = False
        rows = count_rows(batch)
        try:
            self._exact[rows, False] = self._take(rows, None)
        except InputError:
            raise
        except Exception as error:
            if training.device.type == "meta":
                raise InputError(
                    "The model has no weights, and its step cannot be traced without them: "
                    f"{_in_a_line(error)} Some operators are traced only in bfloat16, "
                    "so try that dtype."
                ) from error
            if training.team.share < 1:
                raise untraceable(error) from error
            self.is_real = True
        if self.is_real:  # outside the handler, so that a fault of the user's shows by itself
            self._exact[min(rows, _REAL_ROWS), False] = self._take(min(rows, _REAL_ROWS), None)
        whole = self.at(rows, chunked=False)
        assert whole is not None
        self.whole = whole
        use = optimizer_use(training, as_cuda=self._as_cuda)
        keeps = bool(training.hosting and training.hosting.accumulates)
        self.setting = Setting(
            Machine.of(device_type),
            use,
            is_elementwise(training.optimizer),
            rows,
            keeps,
            training.team,
        )

    def at(self, rows: int, *, chunked: bool) -> Trace | None:
        """Scaled from the nearest, unless it has been confirmed. None if it cannot be run."""
        if chunked and not any(each for _, each in self._exact):
            self._try(next(iter(self._exact))[0], chunked=True)
        if (rows, chunked) in self._exact:
            return self._exact[rows, chunked]
        known = [trace for (_, each), trace in self._exact.items() if trace and each == chunked]
        if known and (rows, chunked) not in self._scaled:
            nearest = min(known, key=lambda trace: max(trace.rows / rows, rows / trace.rows))
            self._scaled[rows, chunked] = nearest.scaled(rows)
        return self._scaled.get((rows, chunked))

    def for_rows(self, rows: int) -> "Traces":
        """For a batch of another size, by scaling."""
        other = copy.copy(self)
        other.setting = self.setting._replace(rows=rows)
        return other

    def confirm(self, rows: int, *, chunked: bool) -> bool:
        """Take this trace, and say whether it is new."""
        if self.is_real or (rows, chunked) in self._exact:
            return False
        self._try(rows, chunked=chunked)
        self._scaled.clear()
        return True

    def _try(self, rows: int, *, chunked: bool) -> None:
        self._exact[rows, chunked] = None
        if chunked and (self.whole.head is None or not self._training.team.chunks):
            return
        try:
            trace = self._take(rows, self.whole.head if chunked else None)
        except MemoryError:
            raise
        except Exception:  # the plain step works, so the plan does without this variant
            return
        if ((trace.weights["ready"] == NEVER) == (self.whole.weights["ready"] == NEVER)).all():
            self._exact[rows, chunked] = trace

    def _take(self, rows: int, head: str | None) -> Trace:
        training, batch = self._training, take_rows(self._batch, slice(rows))
        with lazy_output(training.model, head) as lazy:
            if self.is_real:
                trace = trace_real(training, batch, self._check)
            else:
                trace = trace_fake(training, batch, as_cuda=self._as_cuda)
        if lazy and not lazy.losses:
            raise NotImplementedError("the logits are needed whole")
        return trace


def untraceable(error: Exception) -> InputError:
    return InputError(
        "A model that is divided among processes has to be traced with fake tensors, and this one "
        f"fails: {_in_a_line(error)} Try bfloat16 weights, or DistributedDataParallel."
    )


def _in_a_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]

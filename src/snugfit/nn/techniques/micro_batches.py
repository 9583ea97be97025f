"""Micro-batches: the batch runs in parts, whose gradients add up to those of the whole.

It saves activations. It costs smaller products, and keeps every gradient alive throughout.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit.memory.arrays import Array
from snugfit.nn.costs.timeline import StepTimeline
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.accumulation import (
    HOOKED,
    RECORDED,
    CallCounter,
    Rule,
    UnevenError,
    Weigher,
)
from snugfit.nn.running.execution import Execution
from snugfit.nn.running.trial import Trial
from snugfit.nn.techniques.strategy import Technique
from snugfit.nn.tracing.loss_terms import form_of, terms_of
from snugfit.nn.training.batches import split
from snugfit.nn.training.graph import custom_nodes
from snugfit.nn.training.snapshot import are_same_changes
from snugfit.nn.training.trees import tensors_in

_ALL_COUNTS_UP_TO = 6  # of micro-batches. Beyond, they grow by half
_NOISE = 2e-6  # of a loss in float32, as a share of it


@dataclass(frozen=True)
class MicroBatches(Technique):
    name, errors, splits_batch = "Micro-batches", (UnevenError,), True
    rows: int = sys.maxsize  # at most. Processes that have a part each need the rule even so

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        training, trace = workload.training, workload.trace
        reasons = [
            trace.changed and f"each pass changes {trace.changed[0]}",
            # A trial on a few rows would show none of the next three.
            trace.ranks_rows and "the loss sorts or ranks across the rows",
            trace.branches and "the step's course depends on values that it computes",
            training.has_gradient_hooks() and HOOKED,
            training.hosting and "the loop computes the loss itself, on the whole batch",
            trace.is_random and training.same_masks and "they would draw other dropout masks",
        ]
        return next((each for each in reasons if isinstance(each, str)), None)

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        counts, rows = list(range(2, _ALL_COUNTS_UP_TO + 1)), workload.rows
        while counts[-1] < rows:
            counts.append(counts[-1] * 3 // 2)
        return [cls(size) for size in sorted({-(-rows // n) for n in counts} - {rows})[::-1]]

    @classmethod
    def check(cls, trial: Trial, techniques: Sequence[Technique]) -> Rule:
        """The rule that gives the loss, and each of its terms, from those of the parts."""
        rows, eps, changes = trial.workload.rows, trial.workload.trace.eps, []
        losses, calls, draws = _Losses(), Counter[str](), []
        trial.draws.clear()
        for parts in (split(trial.batch, rows), split(trial.batch, -(-rows // 2))):
            with trial.passes(techniques, {}, trial.backward, keeps_activations=False) as (
                passes,
                state,
            ):
                for part in parts:
                    with losses, CallCounter() as counter:
                        loss = passes.loss_of(part)
                    losses.add(loss)
                    calls |= counter.calls
                    del loss
                changes.append(state.changes())
            draws.append(trial.draws.pop("values", 0))
        if calls["random"] or draws[0] != draws[1]:
            raise UnevenError("a random draw is for the whole batch, and not for each row")
        if not are_same_changes(*changes):
            raise UnevenError(RECORDED)
        if eps > _NOISE and losses.form[1:] and any(is_sum for is_sum, _ in losses.form):
            raise UnevenError("half precision is too coarse to check each term of the loss")
        if (error := losses.error(is_mean := min((True, False), key=losses.error))) > max(
            _NOISE, eps
        ):
            by = f" (by {error:.1e} of it)" if error < math.inf else ""
            raise UnevenError(
                f"the loss of {rows} rows, or a term of it, is 0 or changes when they are split{by}"
            )
        if losses.functions:
            _check_custom_functions(trial, techniques)
        functions = frozenset(losses.functions)
        return Rule(is_mean, losses.form, functions, tuple(calls.items()), len(changes[0]))

    @property
    def most_rows(self) -> int:
        return self.rows

    def for_trial(self, workload: Workload) -> Self:
        return replace(self, rows=-(-workload.rows // 2))

    def joined(self, other: Self) -> Self:
        return replace(self, rows=min(self.rows, other.rows))

    def price(self, timeline: StepTimeline) -> None:
        summed = timeline.workload.sizes[timeline.has_gradient].sum()
        timeline.seconds += (timeline.passes - 1) * 3 * summed / timeline.hardware.bandwidth

    def apply(self, execution: Execution) -> None:
        execution.most_rows, execution.rule = self.rows, execution.evidence[MicroBatches]

    def describe(self, workload: Workload, evidence: Rule | None) -> Iterator[str]:
        if (passes := -(-workload.rows // self.rows)) > 1:
            rows = "1 row" if self.rows == 1 else f"up to {self.rows} rows"
            is_mean = not evidence or evidence.is_mean
            how = "weighted by the count that the loss divides by" if is_mean else "added"
            yield f"{passes} micro-batches of {rows}, {how}"
            if workload.trace.is_random:
                yield "dropout masks differ, and are equal only in distribution"


class _Losses(TorchFunctionMode):
    """That of the whole, and then those of the parts. As a mode, it notes single numbers."""

    def __init__(self) -> None:
        self.form: tuple[tuple[bool, int], ...] = ()
        self.functions: set[str] = set()
        self._numbers: dict[Any, float] = {}  # by their node
        self._values: list[Array] = []  # of each loss, and of its terms
        self._weighers: dict[bool, Weigher] = {}
        self._counts: dict[bool, list[float]] = {True: [], False: []}  # if it is a mean, or not

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if type(out) is Tensor and out.numel() == 1 and out.grad_fn and not out.is_complex():
            self._numbers[out.grad_fn] = float(out.detach())
        return out

    def add(self, loss: Tensor) -> None:
        terms = terms_of(loss)
        self.form = self.form or form_of(terms)
        self.functions.update(custom_nodes(loss).values())
        values = [float(loss.detach()), *(self._numbers.get(each.node, np.nan) for each in terms)]
        self._values.append(np.array(values))
        self._numbers.clear()
        for is_mean, counts in self._counts.items():
            weigher = self._weighers.setdefault(is_mean, Weigher(Rule(is_mean, self.form)))
            try:
                counts.append(weigher.weight(loss))
            except UnevenError:
                counts.append(math.nan)

    def error(self, is_mean: bool) -> float:
        """Each term is checked by itself too, since its factor may be small or 0 for now."""
        (total, *counts), (whole, *parts) = self._counts[is_mean], self._values
        if math.isnan(total + sum(counts)) or (is_mean and abs(total - sum(counts)) > 1e-5 * total):
            return math.inf
        found = sum(count * part for count, part in zip(counts, parts, strict=True) if count)
        with np.errstate(all="ignore"):
            error = np.abs(found / (total * whole) - 1)[~np.isnan(whole)].max()
        return error if math.isfinite(error) else math.inf


def _check_custom_functions(trial: Trial, techniques: Sequence[Technique]) -> None:
    """One that makes a gradient out of none would add it for each part, whatever its size now."""
    found: list[str] = []

    def note(name: str, gradients: Any, _: Any) -> None:
        found.extend(name for each in tensors_in(gradients) if each.abs().nansum() > 0)

    with trial.passes(techniques, {}, trial.backward) as (passes, _):
        loss = passes.loss_of(split(trial.batch, trial.workload.rows)[0])
        for node, name in custom_nodes(loss).items():
            node.register_hook(partial(note, name))
        passes.backward(0 * loss)
    if found:
        raise UnevenError(f"{found[0]} adds a gradient of its own in the backward pass")

"""Gradient accumulation: the parts of a batch, weighted so as to give the whole's gradients."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit.nn.running.execution import SharedError
from snugfit.nn.tracing.gradients import custom_nodes
from snugfit.nn.tracing.loss_terms import form_of, is_empty_ratio, terms_of
from snugfit.nn.training.batches import split
from snugfit.nn.training.processes import Passes
from snugfit.nn.training.snapshot import is_frameworks

HOOKED = "a hook on a gradient would see each part's, and not the whole batch's"


class Rule(NamedTuple):
    """How the parts' losses make that of the whole, and for what loss that was proven."""

    is_mean: bool  # weighted by the count that the loss divides by. Otherwise they add up
    form: object
    functions: frozenset[str] | None = None  # with a backward pass of their own. None: any


class UnevenError(SharedError):
    """The parts of this batch do not give its result. The message says why."""


class Weigher:
    """Each part's weight. It checks every batch, since a trial has seen only one."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.scales: list[float] | None = None  # of the loss's terms, once a part has counted

    def weight(self, loss: Tensor) -> float:
        terms, (is_mean, form, functions) = terms_of(loss), self._rule
        counts = [term.divisor for term in terms if term.divisor is not None]
        if form_of(terms) != form or (is_mean and not counts):
            raise UnevenError("the terms of the loss have changed")
        if self.scales is None and functions is not None:
            for name in set(custom_nodes(loss).values()) - functions:
                raise UnevenError(
                    f"{name} has a backward pass of its own, and was not in the trial"
                )
        total = sum(counts) if is_mean else 1.0
        if is_mean and (total == 0 or (total <= 1 and is_empty_ratio(loss))):
            return 0.0
        scales = [count / total for count in counts] + [f for term in terms for f in term.factors]
        self.scales = self.scales or scales
        if not np.allclose(scales, self.scales, 1e-6, 0):
            raise UnevenError("the terms of the loss are out of proportion")
        return total


def accumulate(passes: Passes, *, watches_hooks: bool = True) -> Tensor:
    """Leave the whole batch's gradients, and return its loss."""
    parts, rule = split(passes.batch, passes.most_rows), passes.rule
    if not parts[1:]:
        passes.backward(loss := passes.loss_of(parts[0]))
        return loss.detach()
    weigher, weighted, total, expected = Weigher(rule), [], 0.0, 0.0
    for number, part in enumerate(parts, 1):
        with _NoHooks() if watches_hooks and number == 1 else nullcontext():
            loss = passes.loss_of(part)
        total += (count := weigher.weight(loss))
        # The total is known only at the end. A guess keeps the gradients near their final size.
        expected = (expected or count * len(parts)) if rule.is_mean else 1.0
        if count:
            passes.backward(loss * (count / expected))
            weighted.append(loss.detach().double() * count)
        elif number == len(parts) and not total:  # nothing counts, and the plain step goes on too
            passes.backward(loss)
            return loss.detach()
        dtype = loss.dtype
        del loss
    total = total if rule.is_mean else 1.0
    passes.scale_gradients(expected / total)
    return (torch.stack(weighted).sum(0) / total).to(dtype)


class _NoHooks(TorchFunctionMode):
    """One may clip the gradient, and whether it does depends on the batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook and not is_frameworks(args[1]):
            raise UnevenError(HOOKED)
        return func(*args, **kwargs or {})

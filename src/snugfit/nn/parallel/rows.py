"""Processes that each have rows of their own. The gradient is that of one batch with all of them.

All make the same number of passes. After each forward pass they tell each other what it counted.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugfit.nn.parallel.group import Group
from snugfit.nn.running.accumulation import Rule, UnevenError, Weigher
from snugfit.nn.tracing.loss_terms import form_of, terms_of
from snugfit.nn.training.batches import split
from snugfit.nn.training.processes import Passes


class _Told(NamedTuple):
    loss: float
    weight: float | None  # None: no one weight is right for all its terms
    scales: list[float] | None


class OwnRows(Group):
    """The library averages the gradients over the processes."""

    def make(self, passes: Passes) -> Tensor:
        parts, weigher = split(passes.batch, passes.most_rows), None
        rounds, total, expected, weighted = max(self.gather(len(parts))), 0.0, 0.0, 0.0
        for number in range(rounds):
            loss = passes.loss_of(parts[min(number, len(parts) - 1)])
            terms = terms_of(loss)
            is_mean = any(term.divisor is not None for term in terms)
            rule = passes.rule or Rule(is_mean, form_of(terms))
            weigher = weigher or Weigher(rule)
            own = _told(loss, weigher) if number < len(parts) else _Told(0.0, 0.0, None)
            if not _are_even(told := self.gather(own)):
                if rounds > 1:
                    raise UnevenError(
                        "the terms of the loss have changed, or are out of proportion"
                    )
                warnings.warn(_AVERAGED, stacklevel=2)
                own, told = own._replace(weight=1), [each._replace(weight=1) for each in told]
            counted = sum(each.weight or 0 for each in told)
            if rule.is_mean:
                total, expected = total + counted, expected or counted * rounds
            else:
                total = expected = 1 if passes.rule else self.size  # only a proof shows a sum
            weighted += sum(each.loss * each.weight for each in told if each.weight)
            like, factor = loss.detach(), self.size * (own.weight or 0) / (expected or 1)
            loss = loss * factor if factor else silenced(loss)
            passes.backward(self.exchanging(loss) if number == rounds - 1 else loss)
            del loss, terms
        if total:
            passes.scale_gradients(expected / total)
        return torch.full_like(like, weighted / total if total else math.nan)

    def exchanging(self, loss: Tensor) -> Tensor:
        """The last loss of a step, for its backward pass."""
        return loss


_AVERAGED = (
    "The terms of the loss are means over counts that differ between the processes, so no "
    "weighting gives one process's gradient. The processes' gradients are averaged."
)


def silenced(loss: Tensor) -> Tensor:
    """With a backward pass that gives 0, even where the loss is 0/0. Others wait for that pass."""
    for term in terms_of(loss):
        term.node.register_hook(
            lambda found, _: tuple(g if g is None else g.new_zeros(g.shape) for g in found)
        )
    return loss


def _told(loss: Tensor, weigher: Weigher) -> _Told:
    try:
        return _Told(float(loss.detach()), weigher.weight(loss), weigher.scales)
    except UnevenError:
        return _Told(float(loss.detach()), None, None)


def _are_even(told: list[_Told]) -> bool:
    scales = [each.scales for each in told if each.scales is not None]
    return all(each.weight is not None for each in told) and all(
        len(each) == len(scales[0]) and np.allclose(each, scales[0], 1e-6, 0) for each in scales
    )

"""Micro-batches: the batch runs in parts, whose gradients add up to those of the whole.

It saves activations. It costs smaller products, and keeps every gradient alive throughout.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugfit.nn.ledger import Ledger
from snugfit.nn.techniques.loss_terms import form_of, is_empty_ratio, terms_of


class Rule(NamedTuple):
    """How the parts' losses make that of the whole."""

    is_mean: bool  # weighted by the count that the loss divides by. Otherwise they add up
    form: object  # of the loss that it was proven for


class UnevenError(Exception):
    """No single weight for each part gives this batch's loss."""


def account(ledger: Ledger) -> None:
    weights = ledger.trace.weights
    summing = 3 * weights["size"][weights["trainable"]].sum() / ledger.machine.bandwidth
    ledger.seconds += (ledger.passes - 1) * summing


class Weigher:
    """Each part's weight. It checks every batch, since a proof has seen only one."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.scales: list[float] | None = None  # of the loss's terms, once a part has counted

    def weight(self, loss: Tensor) -> float:
        terms, is_mean = terms_of(loss), self._rule.is_mean
        counts = [term.divisor for term in terms if term.divisor is not None]
        if form_of(terms) != self._rule.form or (is_mean and not counts):
            raise UnevenError
        total = sum(counts) if is_mean else 1.0
        if is_mean and (total == 0 or (total <= 1 and is_empty_ratio(loss))):
            return 0.0
        scales = [count / total for count in counts] + [f for term in terms for f in term.factors]
        self.scales = self.scales or scales
        if not np.allclose(scales, self.scales, 1e-6, 0):
            raise UnevenError
        return total


def accumulate(
    parts: list[Any],
    loss_of: Callable[[Any], Tensor],
    backward: Callable[[Tensor], None],
    weights: list[Tensor],
    rule: Rule,
) -> Tensor:
    """Leave the whole batch's gradients, and return its loss."""
    weigher, weighted, total, expected = Weigher(rule), [], 0.0, 0.0
    for number, part in enumerate(parts, 1):
        loss = loss_of(part)
        total += (count := weigher.weight(loss))
        # The total is known only at the end. A guess keeps the gradients near their final size.
        expected = (expected or count * len(parts)) if rule.is_mean else 1.0
        if count:
            backward(loss * (count / expected))
            weighted.append(loss.detach().double() * count)
        elif number == len(parts) and not total:  # nothing counts, and the plain step goes on too
            backward(loss)
            return loss.detach()
        dtype = loss.dtype
        del loss
    total = total if rule.is_mean else 1.0
    rescale(weights, expected / total)
    return (torch.stack(weighted).sum(0) / total).to(dtype)


def rescale(weights: list[Tensor], factor: float) -> None:
    for weight in [] if math.isclose(factor, 1) else weights:
        if weight.grad is not None:
            weight.grad *= factor

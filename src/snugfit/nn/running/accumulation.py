"""Gradient accumulation: the parts of a batch, weighted so as to give the whole's gradients."""

import sys
from collections import Counter
from contextlib import nullcontext
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit.nn.running.execution import SharedError
from snugfit.nn.tracing.loss_terms import form_of, is_empty_ratio, terms_of
from snugfit.nn.tracing.substitutes import other_generators
from snugfit.nn.training.batches import split
from snugfit.nn.training.graph import custom_nodes
from snugfit.nn.training.origins import is_frameworks
from snugfit.nn.training.processes import Passes

HOOKED = "a hook on a gradient would see each part's, and not the whole batch's"
RECORDED = "the model or the loss function counts its calls, or keeps a result of each"


class Rule(NamedTuple):
    """How the parts' losses make that of the whole, and for what loss that was proven."""

    is_mean: bool  # weighted by the count that the loss divides by. Otherwise they add up
    form: object
    functions: frozenset[str] | None = None  # with a backward pass of their own. None: any
    calls: tuple[tuple[str, int], ...] = ()  # the most of each function, in a forward pass
    changes: int = sys.maxsize  # to the user's state, as `Snapshot.changes` counts them


class UnevenError(SharedError):
    """The parts of this batch do not give its result. The message says why."""


class NewCallsError(UnevenError):
    """A forward pass has called what none that was tried did, so it needs a new trial."""

    def __init__(self, calls: Counter[str]) -> None:
        super().__init__("the forward pass has changed")
        self.calls = calls


class CallCounter(TorchFunctionMode):
    """Counts PyTorch's functions, and refuses a hook: whether that clips depends on the batch."""

    def __init__(self) -> None:
        self.calls, self._generators = Counter[str](), other_generators()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook and not is_frameworks(args[1]):
            raise UnevenError(HOOKED)
        out = func(*args, **kwargs or {})
        # What the techniques call themselves differs from one strategy to the next.
        if isinstance(out, Tensor | tuple) and not _is_ours(sys._getframe(1)):
            self.calls[getattr(func, "__name__", "")] += 1
        return out

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.calls["random"] += other_generators() != self._generators


class Weigher:
    """Each part's weight. It checks every batch, since a trial has seen only one."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.scales: list[float] | None = None  # of the loss's terms, once a part has counted

    def weight(self, loss: Tensor) -> float:
        terms, (is_mean, form, functions, *_) = terms_of(loss), self._rule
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


def accumulate(passes: Passes, known_calls: Counter[str] | None = None) -> Tensor:
    """Leave the whole batch's gradients, and return its loss.

    The first part may make the rule's calls and the `known_calls`. Without those, it may make any.
    """
    parts, rule = split(passes.batch, passes.most_rows), passes.rule
    if not parts[1:]:
        passes.backward(loss := passes.loss_of(parts[0]))
        return loss.detach()
    weigher, weighted, total, expected = Weigher(rule), [], 0.0, 0.0
    for number, part in enumerate(parts, 1):
        with CallCounter() if known_calls is not None and number == 1 else nullcontext() as counter:
            loss = passes.loss_of(part)
        if counter and counter.calls - (Counter(dict(rule.calls)) | (known_calls or Counter())):
            raise NewCallsError(counter.calls)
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


def _is_ours(frame: FrameType) -> bool:
    """Whether snugfit made a call, and did not just pass it on from mode to mode."""
    while frame.f_back and frame.f_code.co_name.endswith(("torch_function__", "torch_function")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("snugfit.")

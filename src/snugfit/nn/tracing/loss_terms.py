"""What a loss is a mean over, read from the last few nodes of its graph."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.nn.internals import input_shape, saved_by

_MEAN = 1  # ATen's code for that reduction
_PASSING = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze")


class LossTerm(NamedTuple):
    """One addend of a loss."""

    node: Any
    divisor: float | None  # the count, if it is a mean
    factors: tuple[float, ...] = ()  # any other numbers that scale it


def terms_of(loss: Tensor) -> list[LossTerm]:
    return _terms(loss.grad_fn)


def form_of(terms: list[LossTerm]) -> tuple[tuple[bool, int], ...]:
    """What must stay the same from batch to batch."""
    return tuple((term.divisor is None, len(term.factors)) for term in terms)


def is_empty_ratio(loss: Tensor) -> bool:
    """Whether it looks like `sum / count.clamp(min=1)` with nothing counted."""
    node: Any = loss.grad_fn
    is_ratio = node.name() == "DivBackward0" and isinstance(saved_by(node, "other"), Tensor)
    return is_ratio and float(loss.detach()) == 0


def _terms(node: Any) -> list[LossTerm]:
    if node is None:
        return []
    name, inputs = node.name().partition("Backward")[0], [each for each, _ in node.next_functions]
    if name.startswith("NllLoss") and saved_by(node, "reduction") == _MEAN:
        return [LossTerm(node, float(saved_by(node, "total_weight")))]
    if name in _PASSING or (name == "Sum" and not input_shape(node)):
        return [term for each in inputs for term in _terms(each)]
    if name == "Mean" or saved_by(node, "reduction") == _MEAN:
        shape = input_shape(node)
        return [LossTerm(node, math.prod(shape))] if shape or name != "Mean" else _terms(inputs[0])
    if name in ("Mul", "Div") and len(sources := list(filter(None, inputs))) == 1:
        if name == "Div" and not inputs[0]:
            return [LossTerm(node, None)]
        inner = _terms(sources[0])
        number = float(saved_by(node, "other" if inputs[0] else "self"))
        if name == "Div" and all(term.divisor is None for term in inner):
            return [LossTerm(node, number, sum((term.factors for term in inner), ()))]
        return [term._replace(factors=(*term.factors, number)) for term in inner]
    return [LossTerm(node, None)]

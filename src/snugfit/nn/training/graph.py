"""Autograd's graph of a loss, and backward passes that leave the user's gradients alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.training.origins import is_frameworks


def nodes_of(*results: Tensor) -> set[Any]:
    seen, waiting = set[Any](), [each.grad_fn for each in results]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return seen


def custom_nodes(*results: Tensor) -> dict[Any, str]:
    """Those whose backward function the user or another library wrote, with its class's name."""
    kinds = ((node, internals.custom_function(node)) for node in nodes_of(*results))
    return {node: kind.__name__ for node, kind in kinds if kind and not is_frameworks(kind)}


def leaves_of(*results: Tensor) -> set[Tensor]:
    """The loss function may use tensors of its own that take gradients."""
    return {node.variable for node in nodes_of(*results) if hasattr(node, "variable")}


@contextmanager
def gradients_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """So are the hooks that follow a gradient, since one may step an optimizer."""
    before = [(leaf, leaf.grad, dict(internals.post_accumulate_hooks(leaf))) for leaf in leaves]
    for leaf, _, _ in before:
        leaf.grad = None
        internals.post_accumulate_hooks(leaf).clear()
    try:
        yield
    finally:
        for leaf, gradient, hooks in before:
            leaf.grad = None if gradient is None else gradient.to(leaf.device)
            internals.post_accumulate_hooks(leaf).update(hooks)

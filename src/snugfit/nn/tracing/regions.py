"""Which calls of modules may be run a tile at a time, and which operators belong to each."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from snugfit.nn import internals
from snugfit.nn.tracing.lifetimes import Lifetimes, Storage
from snugfit.nn.tracing.operators import OperatorCall, strided
from snugfit.nn.tracing.trace import NEVER, Region
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.graph import custom_nodes
from snugfit.nn.training.origins import is_frameworks
from snugfit.nn.training.training import Training
from snugfit.nn.training.trees import tensors_in


@dataclass
class _TracedCall:
    name: str
    operators: slice
    nodes: range  # of autograd, by their numbers
    inputs: list[Storage]
    rows: int
    tokens: int


class RegionLog:
    def __init__(self, training: Training, lifetimes: Lifetimes) -> None:
        self._model, self._lifetimes = training.model, lifetimes
        self._calls: list[_TracedCall] = []
        self._operators: list[tuple[int, bool, bool]] = []  # its node, and `note`'s two answers
        self._custom: list[int] = []

    def watching(self, name: str, module: nn.Module) -> AbstractContextManager[None]:
        return wrapped_forward(module, partial(self._run, name))

    def note(self, call: OperatorCall, *, couples_rows: bool) -> None:
        node = internals.running_node()
        number = internals.node_number(node) % 2**63 if node else NEVER
        self._operators.append((number, couples_rows, not call.is_token_wise))

    def note_graph(self, loss: Tensor) -> None:
        self._custom = list(map(internals.node_number, custom_nodes(loss)))

    def found(self, rows: int, changed: Collection[str], head: str | None) -> list[Region]:
        """Not what changes a buffer, has hooks inside it, or holds the logits, which are large."""
        nodes, couples, mixes = np.array(self._operators, np.int64).reshape(-1, 3).T
        numbers = {storage: k for k, storage in enumerate(self._lifetimes.made)}
        hooked = [name for name, each in self._model.named_modules() if _has_hooks(each)]
        inside = [*changed, *hooked, *[f"{head}.weight"] * (head is not None)]
        barred = {name.rsplit(".", k)[0] for name in inside for k in range(1, name.count(".") + 1)}
        barred |= {""} if any(inside) else set()
        regions = []
        for each in self._calls:
            start, end = each.operators.start, each.operators.stop - 1
            is_safe = not (
                each.name in barred
                or couples[each.operators].any()
                or any(number in each.nodes for number in self._custom)
                or any(storage.written >= start for storage in each.inputs)
            )
            later = np.flatnonzero((each.nodes.start <= nodes) & (nodes < each.nodes.stop))
            backward = (int(later[0]), int(later[-1])) if later.size else None
            inputs = tuple({numbers[s] for s in each.inputs if s in numbers})
            tokens = each.tokens * (not mixes[each.operators].any())
            sizes = is_safe * each.rows / rows, is_safe * tokens / rows
            regions.append(Region(each.name, (start, end), backward, inputs, *sizes))
        return regions

    def _run(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if internals.running_node():
            return forward(*args, **kwargs)
        inputs, start = tensors_in((args, kwargs)), self._lifetimes.now
        with internals.as_plain_tensors():  # or a loss's module would compute lazy logits
            storages = list(map(self._lifetimes.storage_of, strided(inputs)))
        first_node, output = internals.node_number(), forward(*args, **kwargs)
        spans = slice(start, self._lifetimes.now), range(first_node, internals.node_number())
        self._calls.append(_TracedCall(name, *spans, storages, *_sizes(args, inputs, output)))
        return output


def _sizes(args: tuple[Any, ...], inputs: list[Tensor], output: Any) -> tuple[int, int]:
    """The rows and the tokens that the outputs share with the first input, or 0."""
    outputs = tensors_in(output)
    is_plain = all(each.ndim and not each.is_sparse for each in inputs[:1] + outputs)
    if not (inputs and outputs and is_plain):
        return 0, 0
    if not all(type(size) is int for each in inputs[:1] + outputs for size in each.shape):
        return 0, 0
    leading = inputs[0].shape[:-1]
    is_map = len(inputs) == 1 and bool(args) and args[0] is inputs[0] and output is outputs[0]
    has_rows = all(each.shape[0] == inputs[0].shape[0] for each in outputs)
    has_tokens = is_map and len(leading) > 1 and output.shape[:-1] == leading
    return inputs[0].shape[0] * has_rows, math.prod(leading) * has_tokens


def _has_hooks(module: nn.Module) -> bool:
    hooks = (hook for each in internals.forward_hooks(module) for hook in each.values())
    # Transformers adds one to the embeddings, for its own checkpointing.
    names = (getattr(each, "__name__", "") for each in hooks if not is_frameworks(each))
    return any(name != "make_inputs_require_grads" for name in names)

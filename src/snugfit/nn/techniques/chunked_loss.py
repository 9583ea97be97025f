"""The output layer and the cross entropy, a chunk of rows at a time.

The layer returns lazy logits, which are computed only if something but the cross entropy needs
them. That saves the logits and their three companions of the same size, and costs nothing.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.nn import internals
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.cross_entropy import Layer, Targets, chunked_cross_entropy
from snugfit.nn.running.execution import Execution
from snugfit.nn.techniques.strategy import Technique
from snugfit.nn.training.blocks import wrapped_forward
from snugfit.nn.training.snapshot import autocast_as_now
from snugfit.nn.training.training import Training

_FACTS = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "is_cuda"}
_FACTS |= {"layout", "is_floating_point", "requires_grad"}
_CASTS = {"float", "double", "to", "type", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


@dataclass(frozen=True)
class ChunkedLoss(Technique):
    name, rewrites_pass = "The loss in chunks", True
    head: str = ""  # the name of the layer

    @classmethod
    def options(cls, workload: Workload) -> list[Self]:
        head = workload.trace.head
        return [] if head is None or workload.training.group.is_sharded else [cls(head)]

    @contextmanager
    def rewriting(self, training: Training) -> Iterator[None]:
        with self._lazy(training) as counts:
            yield
        if not counts.chunked:
            raise NotImplementedError("the logits are needed whole")

    def apply(self, execution: Execution) -> None:
        execution.around_forward.append(lambda _: self._lazy(execution.training))

    def describe(self, workload: Workload, evidence: Any) -> Iterator[str]:
        yield f"{self.head} and the cross entropy in chunks"

    @contextmanager
    def _lazy(self, training: Training) -> Iterator["_Counts"]:
        module: Any = training.model.get_submodule(self.head)
        counts = _Counts()

        def lazily(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            if not torch.is_grad_enabled():
                return forward(hidden)
            kind, dtype = hidden.device.type, hidden.dtype
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
            # The module may have other weights by the time that the loss is taken.
            layer = Layer(module.weight.to(hidden.device), module.bias)
            made, autocast = list[Tensor](), autocast_as_now(kind)

            def make() -> Tensor:
                with torch.enable_grad(), autocast():
                    made.append(F.linear(hidden, *layer))
                return made[0]

            return LazyLogits(_Recipe(layer, counts, hidden, dtype, functools.cache(make), made))

        with wrapped_forward(module, lazily):
            yield counts


@dataclass
class _Counts:
    chunked: int = 0  # losses


@dataclass(frozen=True)
class _Recipe:
    layer: Layer
    counts: _Counts
    hidden: Tensor
    dtype: torch.dtype
    make: Callable[[], Tensor]
    made: list[Tensor]  # the layer's output. Once it exists, it may have been changed in place


class LazyLogits(Tensor):
    """Casts, reshapes and slices that leave the last axis alone go to the layer's input."""

    recipe: _Recipe

    @staticmethod
    def __new__(cls: type["LazyLogits"], recipe: _Recipe) -> "LazyLogits":
        shape = (*recipe.hidden.shape[:-1], len(recipe.layer.weight))
        lazy: Any = internals.without_data(
            cls, shape, dtype=recipe.dtype, device=recipe.hidden.device, requires_grad=True
        )
        lazy.recipe = recipe
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS:
            with internals.as_plain_tensors():
                return func(*args, **kwargs)

        def computed() -> Any:
            real_args, real_kwargs = internals.tree_map_only(
                cls, lambda each: each.recipe.make(), (args, kwargs)
            )
            return func(*real_args, **real_kwargs)

        if args and isinstance(args[0], cls) and not (recipe := args[0].recipe).made:
            if func is F.cross_entropy:
                if (loss := _cross_entropy(recipe, args, kwargs)) is not None:
                    return loss
            elif (lazy := _still_lazy(recipe, name, func, args, kwargs)) is not None:
                return cls(
                    _Recipe(
                        recipe.layer, recipe.counts, *lazy, functools.cache(computed), recipe.made
                    )
                )
        return computed()

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} reached logits that were not computed.")


def _still_lazy(
    recipe: _Recipe, name: str, func: Any, args: Any, kwargs: Any
) -> tuple[Tensor, torch.dtype] | None:
    hidden, classes = recipe.hidden, len(recipe.layer.weight)
    if name in _CASTS:
        with torch.no_grad():
            cast = func(hidden.new_empty(0, dtype=recipe.dtype), *args[1:], **kwargs)
        widens = isinstance(cast, Tensor) and cast.dtype in (recipe.dtype, torch.float32)
        if widens and cast.device == hidden.device and cast.itemsize >= recipe.dtype.itemsize:
            return hidden, cast.dtype
    if name in _RESHAPES:
        outline = torch.empty((*hidden.shape[:-1], classes), device="meta")
        shaped = func(outline, *args[1:], **kwargs)
        if shaped.shape[-1:] == (classes,) and shaped.dtype == outline.dtype:
            return hidden.reshape(*shaped.shape[:-1], hidden.shape[-1]), recipe.dtype
    if name == "__getitem__" and _leaves_last_axis(args[1], hidden.ndim):
        return hidden[args[1]], recipe.dtype
    return None


def _leaves_last_axis(index: Any, axes: int) -> bool:
    index = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or type(each) in (int, slice) for each in index):
        return False
    return (... not in index and len(index) < axes) or index[-1:] == (slice(None),)


def _cross_entropy(recipe: _Recipe, args: Any, kwargs: Any) -> Tensor | None:
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if recipe.hidden.ndim != 2 or given["reduction"] not in ("mean", "sum"):
        return None
    if given["size_average"] is not None or given["reduce"] is not None:
        return None
    if given["target"].dtype != torch.int64 or given["target"].shape != recipe.hidden.shape[:1]:
        return None
    recipe.counts.chunked += 1
    targets = Targets(
        given["target"], given["weight"], given["ignore_index"], given["label_smoothing"]
    )
    total, count = chunked_cross_entropy(recipe.hidden, recipe.layer, targets)
    loss = total / count if given["reduction"] == "mean" else total
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(recipe.dtype)

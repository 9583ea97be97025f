"""Logits that are computed only if something but the cross entropy needs them."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.errors import InputError
from snugfit.nn import internals
from snugfit.nn.running.cross_entropy import ClassTargets, Layer, chunked_cross_entropy
from snugfit.nn.training.snapshot import autocast_as_now

_FACTS = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "is_cuda"}
_FACTS |= {"layout", "is_floating_point", "requires_grad", "is_sparse", "grad_fn", "__hash__"}
_CASTS = {"float", "double", "to", "type", "contiguous"}
_READS = {"argmax", "argmin", "argsort", "detach"}  # whose results take no gradient
_RESHAPES = {"view", "reshape", "flatten"}
_LATE = (
    "Under the limit the logits are computed only on demand, and they were asked {}. "
    "Use them sooner, or call logits.clone() as soon as the model returns."
)
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class Logits:
    """Makes lazy logits, and knows those that are still alive."""

    def __init__(self) -> None:
        self.chunked = 0  # losses
        self.computing: Callable[[], AbstractContextManager[object]] = nullcontext
        self.were_needed = False  # whole, for a loss
        self._sources = weakref.WeakSet[_HeadCall]()

    def lazily(self, module: Any, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(hidden)
        kind, dtype = hidden.device.type, hidden.dtype
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
        # The module may have other weights by the time that the loss is taken.
        source = _HeadCall(self, hidden, Layer(module.weight.to(hidden.device), module.bias))
        self._sources.add(source)
        return _DeferredLogits(source, hidden, dtype, source.make).lazy()

    def keep_weights(self, stash: Callable[[Tensor], Callable[[], Tensor]]) -> None:
        """Before an update, for logits that may be read after it."""
        for source in list(self._sources):
            if source.made is None:
                source.earlier = [each if each is None else stash(each) for each in source.layer]
                source.layer = Layer(source.layer.weight.to("meta"), None)
        self._sources.clear()


class _HeadCall:
    """One call of the layer."""

    def __init__(self, logits: Logits, hidden: Tensor, layer: Layer) -> None:
        self.logits, self._hidden, self.layer = logits, hidden, layer
        self.autocast = autocast_as_now(hidden.device.type)
        self.earlier: list[Any] = []  # loads the layer as it was, once that has been updated
        self.made: Tensor | None = None  # Once it exists, it may have been changed in place
        self.derived, self.is_chunked = weakref.WeakSet[_DeferredLogits](), False
        self._versions = self._read_versions()

    def make(self) -> Tensor:
        if self.made is None:
            with torch.enable_grad():
                self.made = self.applied_to(self._hidden)
            for each in list(self.derived):  # a copy must not see what is then done in place
                each.make()
        return self.made

    def applied_to(self, hidden: Tensor) -> Tensor:
        if not self.earlier and self._versions != self._read_versions():
            raise InputError(
                _LATE.format("for after their layer or its input was changed in place")
            )
        layer = [each and each() for each in self.earlier] or self.layer
        with self.autocast():
            return F.linear(hidden, *layer)

    def _read_versions(self) -> list[int]:
        return [internals.version(x) for x in (self._hidden, *self.layer) if x is not None]


@dataclass(frozen=True, eq=False)
class _DeferredLogits:
    source: _HeadCall
    hidden: Tensor
    dtype: torch.dtype
    make: Callable[[], Tensor]

    def lazy(self) -> Tensor:
        return _Deferred.apply(self, self.hidden, *self.source.layer)


class _Deferred(torch.autograd.Function):
    """Its backward pass runs only if the logits themselves went into a custom function."""

    @staticmethod
    def forward(
        context: Any, recipe: _DeferredLogits, hidden: Tensor, weight: Tensor, _: Any
    ) -> Tensor:
        shape, context.recipe = (*hidden.shape[:-1], len(weight)), recipe
        lazy = internals.without_data(LazyLogits, shape, dtype=recipe.dtype, device=hidden.device)
        lazy.recipe = recipe
        return lazy

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, (weight, _) = context.recipe.hidden, context.recipe.source.layer
        _, to_hidden, to_weight, to_bias = context.needs_input_grad
        rows = gradient.reshape(-1, len(weight)).to(weight.dtype)
        return (
            None,
            (rows @ weight).view(hidden.shape) if to_hidden else None,
            rows.T @ hidden.reshape(len(rows), -1).to(weight.dtype) if to_weight else None,
            rows.sum(0) if to_bias else None,
        )


class LazyLogits(Tensor):
    """Casts, reshapes and slices that leave the last axis alone go to the layer's input."""

    recipe: _DeferredLogits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS:
            with internals.as_plain_tensors():
                return func(*args, **kwargs)
        computed = functools.partial(_computed, func, args, kwargs)
        recipe = args[0].recipe if args and isinstance(args[0], cls) else None
        if recipe and recipe.source.is_chunked and name in ("register_hook", "retain_grad"):
            raise InputError(_LATE.format("for their gradient after the loss was taken"))
        if recipe and recipe.source.made is None and name in _READS:  # so the loss can stay chunked
            with torch.no_grad(), recipe.source.logits.computing():
                values = recipe.source.applied_to(recipe.hidden).to(recipe.dtype)
                return func(values, *args[1:], **kwargs)
        is_lazy = recipe and recipe.source.made is None and not recipe.source.earlier
        if recipe and is_lazy and torch.is_grad_enabled():
            if func is F.cross_entropy:
                if (loss := _cross_entropy(recipe, args, kwargs)) is not None:
                    return loss
            elif lazy := _still_lazy(recipe, name, func, args, kwargs):
                hidden, dtype = lazy
                make = functools.cache(torch.enable_grad()(computed))
                recipe = replace(recipe, hidden=hidden, dtype=dtype, make=make)
                recipe.source.derived.add(recipe)
                return recipe.lazy()
        return computed()

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} reached logits that were not computed.")


def _computed(func: Any, args: Any, kwargs: Any) -> Any:
    leaves = internals.tree_leaves((args, kwargs))
    source = next(each for each in leaves if isinstance(each, LazyLogits)).recipe.source
    logits = source.logits
    with logits.computing():
        args, kwargs = internals.tree_map_only(
            LazyLogits, lambda x: x.recipe.make(), (args, kwargs)
        )
        result = func(*args, **kwargs)
    logits.were_needed |= not source.is_chunked
    return result


def _still_lazy(
    recipe: _DeferredLogits, name: str, func: Any, args: Any, kwargs: Any
) -> tuple[Tensor, torch.dtype] | None:
    hidden, classes = recipe.hidden, len(recipe.source.layer.weight)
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


def _cross_entropy(recipe: _DeferredLogits, args: Any, kwargs: Any) -> Tensor | None:
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if recipe.hidden.ndim != 2 or given["reduction"] not in ("mean", "sum"):
        return None
    if given["size_average"] is not None or given["reduce"] is not None:
        return None
    if given["target"].dtype != torch.int64 or given["target"].shape != recipe.hidden.shape[:1]:
        return None
    recipe.source.logits.chunked += 1
    recipe.source.is_chunked = True
    targets = ClassTargets(
        given["target"], given["weight"], given["ignore_index"], given["label_smoothing"]
    )
    with recipe.source.autocast():  # a loop may take its loss outside the model's
        total, count = chunked_cross_entropy(recipe.hidden, recipe.source.layer, targets)
    loss = total / count if given["reduction"] == "mean" else total
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(recipe.dtype)

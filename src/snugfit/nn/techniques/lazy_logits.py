"""An output layer's result that is computed only if something but the cross entropy needs it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from snugfit.nn.blocks import wrapped_forward
from snugfit.nn.preserving import autocast_as_now
from snugfit.nn.techniques.chunked_loss import Targets, chunked_cross_entropy

_FACTS = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "size",
    "dim",
    "numel",
    "__len__",
    "is_cuda",
    "layout",
}
_FACTS |= {"is_floating_point", "requires_grad"}
_CASTS = {"float", "double", "to", "type", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


@dataclass
class Head:
    layer: nn.Linear
    with_gradients: bool
    losses: int = 0  # that were computed in chunks


@contextmanager
def lazy_output(
    model: nn.Module, name: str | None, *, with_gradients: bool = True
) -> Iterator[Head | None]:
    """Make the linear layer of this name lazy, if one is named."""
    if name is None:
        yield None
        return
    layer: Any = model.get_submodule(name)
    head = Head(layer, with_gradients)

    def lazily(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        if not torch.is_grad_enabled():
            return forward(hidden)
        made, autocast = list[Tensor](), autocast_as_now(kind)

        def make() -> Tensor:
            with torch.enable_grad(), autocast():
                made.append(forward(hidden))
            return made[0]

        return LazyLogits(_Recipe(head, hidden, dtype, functools.cache(make), made))

    with wrapped_forward(layer, lazily):
        yield head


@dataclass(frozen=True)
class _Recipe:
    head: Head
    hidden: Tensor
    dtype: torch.dtype
    make: Callable[[], Tensor]
    made: list[Tensor]  # the layer's output. Once it exists, it may have been changed in place


class LazyLogits(Tensor):
    """Casts, reshapes and slices that leave the last axis alone go to the layer's input."""

    recipe: _Recipe

    @staticmethod
    def __new__(cls: type["LazyLogits"], recipe: _Recipe) -> "LazyLogits":
        shape = (*recipe.hidden.shape[:-1], recipe.head.layer.out_features)
        lazy: Any = Tensor._make_wrapper_subclass(
            cls, shape, dtype=recipe.dtype, device=recipe.hidden.device, requires_grad=True
        )
        lazy.recipe = recipe
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)

        def computed() -> Any:
            real_args, real_kwargs = tree_map_only(
                cls, lambda each: each.recipe.make(), (args, kwargs)
            )
            return func(*real_args, **real_kwargs)

        if args and isinstance(args[0], cls) and not (recipe := args[0].recipe).made:
            if func is F.cross_entropy:
                if (loss := _cross_entropy(recipe, args, kwargs)) is not None:
                    return loss
            elif (lazy := _still_lazy(recipe, name, func, args, kwargs)) is not None:
                return cls(_Recipe(recipe.head, *lazy, functools.cache(computed), recipe.made))
        return computed()

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} reached logits that were not computed.")


def _still_lazy(
    recipe: _Recipe, name: str, func: Any, args: Any, kwargs: Any
) -> tuple[Tensor, torch.dtype] | None:
    hidden, classes = recipe.hidden, recipe.head.layer.out_features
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
    recipe.head.losses += 1
    targets = Targets(
        given["target"], given["weight"], given["ignore_index"], given["label_smoothing"]
    )
    total, count = chunked_cross_entropy(
        recipe.hidden, recipe.head.layer, targets, recipe.head.with_gradients
    )
    loss = total / count if given["reduction"] == "mean" else total
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(recipe.dtype)

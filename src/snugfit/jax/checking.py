"""Refusing bad input from its shapes alone, before anything is compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from snugfit.errors import InputError
from snugfit.jax.accumulation import Count, LossFunction
from snugfit.jax.sharding import shardings_of


def check_arrays(**trees: Any) -> None:
    """Every leaf is a live array or a number, and all can meet on the same devices."""
    first: tuple[str, Any] | None = None
    shardings_of(trees)
    for name, leaf in _named_leaves(**trees):
        try:
            dtype = jax.typeof(leaf).dtype
        except TypeError:
            raise InputError(
                f"{name} is a {type(leaf).__name__}, and not an array. Convert it or leave it out."
            ) from None
        if name.startswith("params") and not jnp.issubdtype(dtype, jnp.inexact):
            raise InputError(f"{name} is {dtype}, which has no gradient. Move it into the batch.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise InputError(f"{name} was donated or deleted. Pass what the last step returned.")
        if isinstance(leaf, jax.Array) and leaf.committed:
            first = first or (name, leaf.devices())
            if leaf.devices() != first[1]:
                raise InputError(
                    f"{first[0]} and {name} are on different devices. "
                    "Put them on one mesh with jax.device_put."
                )


def check_loss(
    loss_fn: LossFunction, params: Any, batch: Any, count: Count | None, has_aux: bool | None
) -> None:
    """`has_aux` is None where the caller has no such option."""
    if not callable(loss_fn):
        raise InputError("loss_fn must be a function, which is called as loss_fn(params, batch).")
    loss = jax.eval_shape(loss_fn, params, batch)
    is_pair = isinstance(loss, tuple | list) and len(loss) == 2
    if has_aux and not is_pair:
        raise InputError(f"With has_aux, loss_fn must return (loss, aux), and returned {loss}.")
    loss = loss[0] if has_aux else loss
    if not _is_number(loss) or not jnp.issubdtype(loss.dtype, jnp.floating):
        advice = "Pass has_aux=True" if is_pair and has_aux is False else "Return the mean"
        raise InputError(f"loss_fn must return one number, a float, and returned {loss}. {advice}.")
    if count is not None and not (callable(count) and _is_number(jax.eval_shape(count, batch))):
        raise InputError(
            "count must be a function of the batch that returns one number, "
            'such as lambda batch: batch["mask"].sum().'
        )


def check_optimizer(optimizer: Any, update: Callable[..., Any], params: Any, state: Any) -> None:
    """The state that `update(gradients, state, params)` returns can be passed to it again."""
    if not callable(getattr(optimizer, "update", None)):
        raise InputError(
            "optimizer must have a method update(grads, state, params), as optax.adam(1e-3) has. "
            f"It is a {type(optimizer).__name__}."
        )
    try:
        _, after = jax.eval_shape(update, params, state, params)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"optimizer.update(grads, opt_state, params) failed: {error}. Pass "
            "optimizer.init(params) as opt_state, and an optimizer that needs no other arguments."
        ) from error
    if jax.tree.structure(after) != jax.tree.structure(state):
        raise InputError(
            "The optimizer returns a state of another structure than opt_state. "
            "Pass optimizer.init(params), or the state after one update."
        )
    for (name, leaf), new in zip(
        _named_leaves(opt_state=state), jax.tree.leaves(after), strict=True
    ):
        old = jax.typeof(leaf)
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise InputError(
                f"The optimizer turns {name} from {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}, so the plan would not hold for the second step. "
                "Pass a state of that type."
            )


def check_donation(params: Any, state: Any, batch: Any) -> None:
    """XLA cannot take over a buffer that is passed twice."""
    seen = {id(leaf): name for name, leaf in _named_leaves(batch=batch)}
    for name, leaf in _named_leaves(params=params, opt_state=state):
        if isinstance(leaf, jax.Array) and seen.setdefault(id(leaf), name) != name:
            raise InputError(
                f"{seen[id(leaf)]} and {name} are the same array, which cannot be donated. "
                "Copy one with jnp.copy, or pass donate=False."
            )


def _named_leaves(**trees: Any) -> list[tuple[str, Any]]:
    return [
        (name + jax.tree_util.keystr(path), leaf)
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _is_number(like: Any) -> bool:
    return getattr(like, "shape", None) == ()

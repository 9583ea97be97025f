"""A batch's loss, auxiliary outputs and gradient, from micro-batches in a compiled loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from snugfit.jax.rows import BatchRows
from snugfit.jax.sharding import constrained

LossFunction = Callable[[Any, Any], Any]  # inside the package, it returns (loss, aux)
Count = Callable[[Any], Any]
Reduction = str | int  # a name, or the axis to concatenate along


class Accumulation(NamedTuple):
    """How the results of micro-batches make up those of the batch."""

    weight: Count | None  # of their losses. Without one, the losses add up
    reductions: list[Reduction]  # one for each leaf of aux


class Stack(NamedTuple):
    """What micro-batches of one size gave, along a new first axis."""

    aux: Any
    weights: Any  # of their losses
    shares: Any  # of the batch's rows


def accumulated(
    loss_fn: LossFunction, rows: BatchRows, shardings: Any, most: int, split: Accumulation
) -> LossFunction:
    """`jax.value_and_grad(loss_fn, has_aux=True)`, on at most `most` rows at a time."""

    def value_and_grad(params: Any, batch: Any) -> Any:
        if rows.count(batch) <= most:
            return jax.value_and_grad(loss_fn, has_aux=True)(params, batch)
        run = micro_batched(loss_fn, rows, shardings, most, split.weight)
        (loss, stacks), gradients = run(params, batch)
        aux = [reduced(how, stacks, leaf, rows) for leaf, how in enumerate(split.reductions)]
        return (loss, jax.tree.structure(stacks[0].aux).unflatten(aux)), gradients

    return value_and_grad


def micro_batched(
    loss_fn: LossFunction, rows: BatchRows, shardings: Any, most: int, count: Count | None
) -> LossFunction:
    """A function for `(loss, stacks), gradients`, whose accumulators have `shardings`."""

    def run(params: Any, batch: Any) -> Any:
        def add(sums: Any, start: Any, size: int) -> Any:
            part = rows.micro_batch(batch, start, size)
            loss, backward, aux = jax.vjp(lambda each: loss_fn(each, part), params, has_aux=True)
            weight = jnp.asarray(count(part) / total if count else 1.0)
            # Weighted before backward, each row's cotangent is the one it has in the whole batch.
            (gradients,) = backward(weight.astype(loss.dtype))
            # A micro-batch in which nothing counts may have a loss of 0 / 0.
            loss_sum, gradient_sums = jax.tree.map(
                lambda old, new: old + jnp.where(weight > 0, new, 0).astype(old.dtype),
                sums,
                (weight * _widened(loss), gradients),
            )
            stack = Stack(aux, weight, size * rows.shards / rows.count(batch))
            return (loss_sum, constrained(gradient_sums, shardings)), stack

        total = count(batch) if count else None
        size = most // rows.shards
        parts, left = divmod(rows.count(batch) // rows.shards, size)
        loss = jnp.zeros((), jax.eval_shape(loss_fn, params, batch)[0].dtype)
        zeros = jax.tree.map(lambda each: _widened(jnp.zeros_like(each)), (loss, params))
        sums, stacks = (zeros[0], constrained(zeros[1], shardings)), []
        for starts, length in ((jnp.arange(parts) * size, size), (jnp.array([parts * size]), left)):
            if length:
                sums, stack = jax.lax.scan(functools.partial(add, size=length), sums, starts)
                stacks.append(stack)
        loss, gradients = jax.tree.map(lambda x, like: x.astype(like.dtype), sums, (loss, params))
        return (loss, stacks), gradients

    return run


def reduced(how: Reduction, stacks: list[Stack], leaf: int, rows: BatchRows) -> Any:
    """One leaf of the batch's auxiliary outputs, from those of its micro-batches."""
    parts = [jax.tree.leaves(each.aux)[leaf] for each in stacks]
    if isinstance(how, int):
        return rows.concatenate(parts, how)
    values = jnp.concatenate(parts)
    if how == "constant":
        return values[0]
    if how in ("sum", "max", "min"):
        return getattr(jnp, how)(values, 0).astype(values.dtype)
    weights = jnp.concatenate([each.shares if how == "mean" else each.weights for each in stacks])
    weights = jnp.expand_dims(weights, range(1, values.ndim))
    return jnp.where(weights > 0, weights * _widened(values), 0).sum(0).astype(values.dtype)


def _widened(array: Any) -> Any:
    """Sums in half precision would lose the later terms."""
    return array.astype(jnp.promote_types(array.dtype, "float32"))

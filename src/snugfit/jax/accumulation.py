"""A batch's value and gradient, summed over parts of its rows in a compiled loop."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LossFunction = Callable[[Any, Any], Any]
Count = Callable[[Any], Any]


class Rows(NamedTuple):
    """Which of a batch's leaves have a row for each example. The others are kept whole."""

    has_rows: list[bool]

    @classmethod
    def of(cls, batch: Any) -> "Rows":
        lengths = [np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)]
        usual = statistics.mode([each for each in lengths if each] or [(1,)])
        return cls([each == usual for each in lengths])

    def leaves(self, batch: Any) -> list[Any]:
        return [
            leaf for leaf, has in zip(jax.tree.leaves(batch), self.has_rows, strict=True) if has
        ]

    def count(self, batch: Any) -> int:
        return max((leaf.shape[0] for leaf in self.leaves(batch)), default=1)

    def map(self, change: Callable[[Any], Any], batch: Any) -> Any:
        leaves, structure = jax.tree.flatten(batch)
        pairs = zip(leaves, self.has_rows, strict=True)
        return structure.unflatten([change(leaf) if has else leaf for leaf, has in pairs])


def accumulated(loss_fn: LossFunction, rows: Rows, most: int, count: Count | None) -> LossFunction:
    """In parts of `most` rows, weighted by their `count`. Without one, their losses add up."""
    whole = jax.value_and_grad(loss_fn)

    def value_and_grad(params: Any, batch: Any) -> Any:
        parts, left = divmod(rows.count(batch), most)
        if rows.count(batch) <= most:
            return whole(params, batch)

        def add(sums: Any, start: Any, size: int) -> Any:
            part = rows.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), batch)
            share = count(part) / total if count else 1.0
            # A part in which nothing counts may have a loss of 0 / 0.
            return jax.tree.map(
                lambda old, new: (
                    old + jnp.where(share > 0, share * new.astype(old.dtype), 0).astype(old.dtype)
                ),
                sums,
                whole(params, part),
            )

        total = count(batch) if count else None
        like = jax.eval_shape(whole, params, batch)
        # Sums in half precision would lose the later parts.
        sums = jax.tree.map(
            lambda each: jnp.zeros(each.shape, jnp.promote_types(each.dtype, "float32")), like
        )
        sums = jax.lax.fori_loop(0, parts, lambda k, sums: add(sums, k * most, most), sums)
        sums = add(sums, parts * most, left) if left else sums
        return jax.tree.map(lambda total, each: total.astype(each.dtype), sums, like)

    return value_and_grad

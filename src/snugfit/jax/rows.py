"""The rows of a batch, and how a few of them are taken from every shard."""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from snugfit.jax.sharding import constrained, flatten, row_shards, shardings_of, unflatten


class BatchRows(NamedTuple):
    """Which of a batch's leaves have a row for each example. The others are kept whole."""

    has_rows: list[bool]
    shardings: Any
    shards: int  # along the rows

    @classmethod
    def of(cls, batch: Any) -> "BatchRows":
        lengths = [np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)]
        usual = statistics.mode([each for each in lengths if each] or [(1,)])
        has_rows, shardings = [each == usual for each in lengths], shardings_of(batch)
        pairs = zip(jax.tree.leaves(shardings), has_rows, strict=False)  # none without a mesh
        return cls(has_rows, shardings, math.lcm(*(row_shards(s) for s, has in pairs if has)))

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

    def resized(self, batch: Any, count: int) -> Any:
        """The shapes and shardings of a batch with `count` rows."""

        def resize(leaf: Any) -> Any:
            (sharding,) = shardings_of([leaf])
            shape, dtype = (count, *leaf.shape[1:]), jax.typeof(leaf).dtype
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        return self.map(resize, batch)

    def micro_batch(self, batch: Any, start: Any, size: int) -> Any:
        """`size` rows of each shard, from its row `start`, so that no row leaves its device."""

        def take(leaf: Any) -> Any:
            by_shard = unflatten(leaf, 0, self.shards)
            return flatten(jax.lax.dynamic_slice_in_dim(by_shard, start, size, axis=1), 0)

        return constrained(self.map(take, batch), self.shardings)

    def concatenate(self, stacks: list[Any], axis: int) -> Any:
        """The micro-batches' outputs, stacked along a new first axis, in the batch's order."""
        by_shard = [
            flatten(
                jax.numpy.moveaxis(unflatten(each, axis + 1, self.shards), 0, axis + 1), axis + 1
            )
            for each in stacks
        ]
        return flatten(jax.numpy.concatenate(by_shard, axis + 1), axis)

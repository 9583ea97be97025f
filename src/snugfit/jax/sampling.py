"""Small batches for trials, made of a batch's own rows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from snugfit.jax.rows import BatchRows

_RANDOM_SAMPLES = 6


def samples(batch: Any, rows: BatchRows, per_shard: int) -> Iterator[Any]:
    """First the least padded rows beside the most padded, then random ones, in both orders.

    Micro-batches that are padded alike would hide a wrong weighting.
    """
    order, count = np.argsort(_filled(batch, rows), kind="stable"), per_shard * rows.shards
    rng = np.random.default_rng(0)
    places = [np.r_[: count // 2, count // 2 - count : 0]]
    places += [rng.choice(len(order), count, replace=False) for _ in range(_RANDOM_SAMPLES)]
    for each in places:
        picks = order[each].reshape(per_shard, rows.shards).T
        yield _taken(batch, rows, picks.ravel())
        if per_shard > 1:
            yield _taken(batch, rows, picks[::-1, ::-1].ravel())


def are_alike(batch: Any, rows: BatchRows) -> bool:
    return all((leaf == leaf[0]).all() for leaf in map(on_host, rows.leaves(batch)))


def on_host(array: Any) -> Any:
    """As a NumPy array, even if it holds random keys."""
    return np.asarray(jax.random.key_data(array) if _is_key(array) else array)


def _filled(batch: Any, rows: BatchRows) -> Any:
    filled = np.zeros(rows.count(batch))
    for leaf in (on_host(each).reshape(filled.size, -1) for each in rows.leaves(batch)):
        # Padding is 0 or less, or a run of any one value.
        filled += ((leaf > 0) if leaf.dtype.kind in "iub" else (leaf != 0)).sum(1)
        filled += (leaf[:, 1:] != leaf[:, :-1]).sum(1) * (leaf.dtype.kind != "b")
    return filled


def _taken(batch: Any, rows: BatchRows, picks: Any) -> Any:
    def take(leaf: Any) -> Any:
        few = on_host(leaf)[picks]  # on the devices, that would gather the shards
        if _is_key(leaf):
            few = jax.random.wrap_key_data(few, impl=jax.random.key_impl(leaf))
        return jax.device_put(few, leaf.sharding) if isinstance(leaf, jax.Array) else few

    return rows.map(take, batch)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)

"""Where a function's arguments lie on a mesh, and how values inside it are kept there."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from snugfit.errors import InputError


def shardings_of(tree: Any) -> Any:
    """Each leaf's `NamedSharding`, replicated if it has none. Without any mesh, each is None."""
    meshes = [each.mesh for each in map(_named, jax.tree.leaves(tree)) if each]
    mesh = meshes[0] if meshes else jax.sharding.get_mesh()
    if mesh.empty:
        return jax.tree.map(lambda _: None, tree)
    if mesh.is_multi_process:
        raise InputError("The mesh spans several processes. Plan on the devices of one process.")
    return jax.tree.map(lambda leaf: _named(leaf) or NamedSharding(mesh, PartitionSpec()), tree)


def is_on_a_mesh(tree: Any) -> bool:
    return all(map(_named, jax.tree.leaves(tree)))


def row_shards(sharding: Any) -> int:
    """How many shards the first axis has."""
    axes = _names(sharding.spec[0]) if sharding and sharding.spec else ()
    return math.prod(sharding.mesh.shape[name] for name in axes)


def constrained(tree: Any, shardings: Any) -> Any:
    """`with_sharding_constraint` on the automatic axes. Explicit ones are part of the type."""

    def constrain(leaf: Any, sharding: Any) -> Any:
        auto = sharding.mesh.auto_axes if sharding else ()
        spec = [tuple(n for n in _names(each) if n in auto) for each in auto and sharding.spec]
        if not any(spec):
            return leaf
        return jax.lax.with_sharding_constraint(leaf, sharding.update(spec=PartitionSpec(*spec)))

    return jax.tree.map(constrain, tree, shardings)


def unflatten(array: Any, axis: int, shards: int) -> Any:
    """Make two axes of one: the shards, and what lies in each. No data moves between devices."""
    spec = tuple(jax.typeof(array).sharding.spec)
    shape = (*array.shape[:axis], shards, array.shape[axis] // shards, *array.shape[axis + 1 :])
    return _reshaped(array, shape, (*spec[: axis + 1], None, *spec[axis + 1 :]))


def flatten(array: Any, axis: int) -> Any:
    """Join `axis` and the next, which must not be sharded."""
    spec = tuple(jax.typeof(array).sharding.spec)
    shape = (*array.shape[:axis], math.prod(array.shape[axis : axis + 2]), *array.shape[axis + 2 :])
    return _reshaped(array, shape, (*spec[: axis + 1], *spec[axis + 2 :]))


def _reshaped(array: Any, shape: tuple[int, ...], spec: tuple[Any, ...]) -> Any:
    sharding = jax.typeof(array).sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
    return jax.lax.reshape(array, shape, out_sharding=sharding)


def _named(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)

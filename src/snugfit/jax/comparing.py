"""Whether two gradients are the same, from a few numbers, so that only one is held at a time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PROJECTIONS = 4


def sketch(array: Any) -> Any:
    """Its norm, and its projections on fixed vectors of random signs.

    The projections of two arrays differ by about the norm of their difference.
    """
    array = jnp.asarray(array, jnp.promote_types(array.dtype, "float32"))
    bits = jnp.zeros_like(array, "uint32")
    for axis in range(array.ndim):  # a hash of the index, which XLA fuses and never stores
        bits += jax.lax.broadcasted_iota("uint32", array.shape, axis) + 1
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    signs = [(bits >> (31 - k)) & 1 == 1 for k in range(_PROJECTIONS)]
    projections = [jnp.where(each, array, -array).sum() for each in signs]
    return jnp.stack([jnp.sqrt((abs(array) ** 2).sum()), *projections])


def agree(wanted: Any, found: Any, noise: float) -> bool:
    """Each has the sketch of a loss, and then that of each leaf of its gradient."""
    norms = abs(wanted[:, 0])
    # Where a leaf's gradient is zero but for rounding, the others give the scale.
    allowed = noise * np.append(norms[0] + norms[1:].max(initial=0) / 100, 4 * norms[1:])
    allowed[1:] += noise * np.linalg.norm(norms[1:]) / 10
    return bool((abs(wanted - found).max(1) <= allowed).all())


def relative_error(wanted: Any, found: Any) -> float:
    """The largest difference, over the largest entry. Integers are right or wrong."""
    if not jnp.issubdtype(wanted.dtype, jnp.inexact):
        return 0.0 if np.array_equal(wanted, found) else np.inf
    wanted, found = wanted.astype(complex), found.astype(complex)
    differ = (wanted != found) & ~(np.isnan(wanted) & np.isnan(found))
    if not differ.any():
        return 0.0
    with np.errstate(all="ignore"):
        error = abs(wanted - found)[differ].max() / abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return float(error) if np.isfinite(error) else np.inf

"""Whether a batch may be split: a few rows of unlike padding are run whole and one by one."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from snugfit.jax.accumulation import LossFunction, Rows

_RANKING = {"sort": "dimension", "top_k": "axis", "approx_top_k": "reduction_dimension"}
_NOISE = 2e-5  # of a loss or of the gradient's norm, in float32


def unlike_rows(batch: Any, rows: Rows, count: int) -> Any:
    """From the least padded to the most. Equal rows would hide a wrong weighting."""
    filled = np.zeros(rows.count(batch))
    for leaf in (np.asarray(each).reshape(filled.size, -1) for each in rows.leaves(batch)):
        # Padding is 0 or less, or a run of any one value.
        filled += ((leaf > 0) if leaf.dtype.kind in "iub" else (leaf != 0)).sum(1)
        filled += (leaf[:, 1:] != leaf[:, :-1]).sum(1) * (leaf.dtype.kind != "b")
    places = np.linspace(0, filled.size - 1, count).round().astype(int)
    picks = np.argsort(filled, kind="stable")[places]
    return rows.map(lambda leaf: leaf[picks], batch)


def ranks_rows(loss_fn: LossFunction, params: Any, batch: Any, rows: Rows) -> bool:
    """Whether it sorts along an axis that grows with the rows. A few rows would not show that."""

    def sorted_lengths(jaxpr: Any) -> Iterator[int]:
        for each in jaxpr.eqns:
            if each.primitive.name in _RANKING:
                yield each.invars[0].aval.shape[each.params.get(_RANKING[each.primitive.name], -1)]
            for inner in jaxprs_in_params(each.params):
                yield from sorted_lengths(inner)

    twice = rows.map(lambda x: jax.ShapeDtypeStruct((2 * len(x), *x.shape[1:]), x.dtype), batch)
    own, other = (jax.make_jaxpr(loss_fn)(params, each).jaxpr for each in (batch, twice))
    return list(sorted_lengths(own)) != list(sorted_lengths(other))


def fingerprinting(value_and_grad: LossFunction) -> Any:
    """A compiled function for the size of the loss and of each gradient, each in its own type."""

    def sizes(params: Any, batch: Any) -> list[Any]:
        with jax.default_matmul_precision("highest"):  # a TPU's default rounds to bfloat16
            leaves = jax.tree.leaves(value_and_grad(params, batch))
        return [jnp.linalg.norm(x.astype("float32").ravel()).astype(x.dtype) for x in leaves]

    return jax.jit(sizes)


def agree(whole: list[Any], parts: list[Any]) -> bool:
    noise = max(_NOISE, *(2 * float(jnp.finfo(each.dtype).eps) for each in whole))
    ours, theirs = np.array(whole, float), np.array(parts, float)
    off = np.abs(ours - theirs)
    return bool(off[0] <= noise * ours[0] and off[1:].max() <= noise * np.linalg.norm(ours[1:]))

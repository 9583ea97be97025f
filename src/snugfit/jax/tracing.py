"""What a function's jaxpr shows, and a trial on a few rows could miss."""

import enum
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from snugfit.jax.accumulation import LossFunction
from snugfit.jax.rows import BatchRows

_RANKING = {"sort": "dimension", "top_k": "axis", "approx_top_k": "reduction_dimension"}
# What may follow a reduction over the rows. A trial judges these, and the guards of a count.
_PIECEWISE_LINEAR = {
    *("add", "sub", "neg", "mul", "div", "max", "min", "reduce_sum", "reduce_max", "reduce_min"),
    *("and", "or", "not", "reduce_and", "reduce_or", "eq", "ne", "gt", "select_n"),
    *("broadcast_in_dim", "concatenate", "stack", "reshape", "slice", "squeeze", "transpose"),
    *("convert_element_type", "copy", "stop_gradient", "reshard", "sharding_constraint"),
    *("psum", "psum_invariant", "pmax", "pmin", "pvary"),
}


class Dependence(enum.IntEnum):
    """How a value depends on what the rows hold."""

    NONE = 0
    PER_ROW = 1
    REDUCED = 2  # through a reduction over them
    NONLINEAR = 3  # in what was reduced, as a perplexity is


class TracedLoss:
    """A function of `(params, batch)`, traced on its batch and on one with twice the rows."""

    def __init__(self, function: LossFunction, params: Any, batch: Any, rows: BatchRows) -> None:
        batches = batch, rows.resized(batch, 2 * rows.count(batch))
        self._jaxprs = [jax.make_jaxpr(function)(params, each).jaxpr for each in batches]
        self._has_rows = [False] * len(jax.tree.leaves(params)) + rows.has_rows

    def ranks_rows(self) -> bool:
        """Whether it sorts along an axis that grows with the rows."""
        own, other = (
            [
                each.invars[0].aval.shape[each.params.get(_RANKING[each.primitive.name], -1)]
                for each in _equations(jaxpr)
                if each.primitive.name in _RANKING
            ]
            for jaxpr in self._jaxprs
        )
        return own != other

    def growing_axes(self) -> list[list[int]]:
        """For each output, the axes whose length depends on the number of rows."""
        return [
            [k for k, length in enumerate(own.aval.shape) if other.aval.shape[k] != length]
            for own, other in zip(*(each.outvars for each in self._jaxprs), strict=True)
        ]

    def dependences(self) -> list[Dependence]:
        """One for each output."""
        own, other = self._jaxprs
        return _propagate(own, other, list(map(Dependence, self._has_rows)))


def calls_back(jaxpr: Any) -> bool:
    """Whether it calls Python, which may answer differently when it is asked again."""
    return any(
        each.primitive.name in ("pure_callback", "io_callback") for each in _equations(jaxpr)
    )


def coarsest_epsilon(jaxpr: Any) -> float:
    """Of the floating-point types that it computes in."""
    types = {getattr(v.aval, "dtype", bool) for each in _equations(jaxpr) for v in each.outvars}
    floats = [each for each in types if jnp.issubdtype(each, jnp.floating)]
    return max((float(jnp.finfo(each).eps) for each in floats), default=0.0)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for each in jaxpr.eqns:
        yield each
        for inner in jaxprs_in_params(each.params):
            yield from _equations(inner)


def _propagate(jaxpr: Any, twin: Any, inputs: list[Dependence]) -> list[Dependence]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: list[Any]) -> list[Dependence]:
        none = Dependence.NONE
        return [none if isinstance(each, Literal) else known.get(each, none) for each in atoms]

    for own, other in zip(jaxpr.eqns, twin.eqns, strict=True):
        known.update(zip(own.outvars, _outputs(own, other, read(own.invars)), strict=True))
    return read(jaxpr.outvars)


def _outputs(own: Any, other: Any, inputs: list[Dependence]) -> list[Dependence]:
    name, most = own.primitive.name, max(inputs, default=Dependence.NONE)
    bodies, twins = (list(jaxprs_in_params(each.params)) for each in (own, other))
    if len(bodies) == 1 and len(bodies[0].invars) == len(inputs) and name != "reduce":
        # A later step of a loop may bring any input to any output.
        least = min(most, Dependence.PER_ROW) if name == "scan" else Dependence.NONE
        return [max(each, least) for each in _propagate(bodies[0], twins[0], inputs)]
    if most and not _grows(own.outvars, other.outvars):
        is_product = name == "mul" and min(inputs) >= Dependence.REDUCED
        if _grows(own.invars, other.invars):
            most = max(most, Dependence.REDUCED)
        elif most == Dependence.REDUCED and (name not in _PIECEWISE_LINEAR or is_product):
            most = Dependence.NONLINEAR
    return [most] * len(own.outvars)


def _grows(own: list[Any], other: list[Any]) -> bool:
    return any(a.aval.shape != b.aval.shape for a, b in zip(own, other, strict=True))

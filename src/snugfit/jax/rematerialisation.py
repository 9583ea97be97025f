"""Checkpoints inside a function that was written without them.

One checkpoint around the whole would save nothing, since all of it is then computed again at once.
So each step of a `lax.scan` gets its own, and what is not in a loop is cut into √n stretches.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

_LEAST_TO_CUT = 16  # equations


def rematerialised(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        closed, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = _in_stretches(closed, *jax.tree.leaves(arguments))
        return jax.tree.structure(like).unflatten(outputs)

    return run


def _in_stretches(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    equations = list(map(_with_checkpoints_inside, jaxpr.eqns))
    size = max(_LEAST_TO_CUT, math.isqrt(len(equations)))
    last_read = {var: k for k, each in enumerate(equations) for var in _variables(each.invars)}
    last_read |= dict.fromkeys(_variables(jaxpr.outvars), len(equations) + size)
    for start in range(0, len(equations), size):
        some = equations[start : start + size]
        read = (var for each in some for var in _variables(each.invars))
        inputs = list(dict.fromkeys(var for var in read if var in known))
        outputs = [
            var for each in some for var in each.outvars if last_read.get(var, 0) >= start + size
        ]
        names = jaxpr.debug_info.with_unknown_names()
        part = jaxpr.replace(
            constvars=[], invars=inputs, outvars=outputs, eqns=some, debug_info=names
        )
        run = jaxpr_as_fun(ClosedJaxpr(part, []))
        is_last, has_loop = start + size >= len(equations), any(map(_is_loop, some))
        run = run if is_last or has_loop else jax.checkpoint(run)
        known.update(zip(outputs, run(*map(known.__getitem__, inputs)), strict=True))
    return [var.val if isinstance(var, Literal) else known[var] for var in jaxpr.outvars]


def _with_checkpoints_inside(equation: Any) -> Any:
    if equation.primitive.name not in ("scan", "jit"):
        return equation
    body = equation.params["jaxpr"]

    def run(*arguments: Any) -> Any:
        if _is_loop(equation):
            return jax.checkpoint(jaxpr_as_fun(body), prevent_cse=False)(*arguments)
        return _in_stretches(body, *arguments)

    changed = jax.make_jaxpr(run)(*body.in_avals)
    return (
        equation
        if changed.consts
        else equation.replace(params=equation.params | {"jaxpr": changed})
    )


def _is_loop(equation: Any) -> bool:
    return equation.primitive.name == "scan"


def _variables(atoms: list[Any]) -> list[Any]:
    return [each for each in atoms if not isinstance(each, Literal)]

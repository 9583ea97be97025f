"""Trials on a few rows, which show whether a split or rematerialisation gives the plain result."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from snugfit.jax.accumulation import (
    Accumulation,
    Count,
    LossFunction,
    Reduction,
    micro_batched,
    reduced,
)
from snugfit.jax.comparing import agree, relative_error, sketch
from snugfit.jax.devices import JaxBudget
from snugfit.jax.rows import BatchRows
from snugfit.jax.sampling import are_alike, on_host, samples
from snugfit.jax.sharding import shardings_of
from snugfit.jax.tracing import Dependence, TracedLoss, calls_back, coarsest_epsilon

_LEAST_NOISE, _MOST_NOISE = 2e-5, 2**-6  # relative; the most is two steps of bfloat16
_LOSS_SCALES = (1.0, 1.0, 4096.0)  # a large one sets off any clipping in the backward pass


class Unproven(Exception):
    """Why a technique is not used. `room` is what its trial needs, if only that was lacking."""

    def __init__(self, reason: str, room: float | None = None) -> None:
        super().__init__(reason)
        self.room = room


class LossProbe:
    """The trials of one loss function, which returns `(loss, aux)`. They stay within `budget`."""

    def __init__(self, loss_fn: LossFunction, params: Any, batch: Any, budget: JaxBudget) -> None:
        self._loss_fn, self._params, self._batch, self._budget = loss_fn, params, batch, budget
        self._rows, self._jaxpr = BatchRows.of(batch), jax.make_jaxpr(loss_fn)(params, batch).jaxpr
        self._noise = min(max(_LEAST_NOISE, 2 * coarsest_epsilon(self._jaxpr)), _MOST_NOISE)

    def check_rematerialised(self, again: LossFunction) -> None:
        """Raise `Unproven` unless `again` gives the plain gradients on one row of each shard."""
        try:
            jax.eval_shape(_whole(again), self._params, self._batch)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise Unproven(f"jax.checkpoint fails on the loss ({error})") from None
        try:
            results = self._run(1, [_sketching(_whole, each) for each in (self._loss_fn, again)])
        except (Unproven, TypeError, ValueError):
            # One long row is what needs it most, and JAX recomputes a pure function faithfully.
            if calls_back(self._jaxpr):
                raise Unproven("the loss calls back to Python, and no trial could be run") from None
            return
        if not all(agree(plain[0], other[0], self._noise) for plain, other in results):
            raise Unproven("that changes the gradients")

    def split(self, loss_fn: LossFunction, count: Count | None) -> Accumulation:
        """The rules by which two micro-batches give their batch's results, or `Unproven`."""
        rows = self._rows
        if rows.count(self._batch) <= rows.shards:
            raise Unproven("it has one row" + " on each device" * (rows.shards > 1))
        try:
            return self._split(loss_fn, count)
        except (TypeError, ValueError) as error:
            raise Unproven(f"the loss fails on another number of rows ({error})") from None

    def _split(self, loss_fn: LossFunction, count: Count | None) -> Accumulation:
        rows, shardings = self._rows, shardings_of(self._params)
        trace = TracedLoss(self._loss_fn, self._params, self._batch, rows)
        if trace.ranks_rows():
            raise Unproven("the loss function sorts or ranks across the rows")
        if self._is_real() and are_alike(self._batch, rows):
            raise Unproven("its rows are all alike, which proves nothing. Plan with real rows")
        candidates = self._candidates(trace, count)
        whole = _sketching(_whole, loss_fn)
        for rule in [count] if count else [rows.count, None]:

            def in_parts(scaled: LossFunction, rule: Count | None = rule) -> LossFunction:
                def run(params: Any, batch: Any) -> Any:
                    parts = micro_batched(scaled, rows, shardings, rows.shards, rule)
                    (loss, stacks), gradients = parts(params, batch)
                    aux = [
                        [reduced(how, stacks, leaf, rows) for how in each]
                        for leaf, each in enumerate(candidates.values())
                    ]
                    return (loss, aux), gradients

                return run

            results = self._run(2, [whole, _sketching(in_parts, loss_fn)])
            if all(agree(plain[0], parts[0], self._noise) for plain, parts in results):
                reductions = [
                    self._reduction(name, each, [(p[1][k], q[1][k]) for p, q in results])
                    for k, (name, each) in enumerate(candidates.items())
                ]
                return Accumulation(rule, reductions)
        raise Unproven(
            "that changes the result. Give `count` for padding, and a random key for each row"
        )

    def _candidates(self, trace: TracedLoss, count: Count | None) -> dict[str, list[Reduction]]:
        """By the name of each leaf of aux, the reductions that its type and its trace allow."""
        leaves = jax.tree.leaves_with_path(
            jax.eval_shape(self._loss_fn, self._params, self._batch)[1]
        )
        if not leaves:
            return {}
        means: list[Reduction] = ["mean"]
        if count and any(
            TracedLoss(lambda _, b: count(b), (), self._batch, self._rows).dependences()
        ):
            means.append("weighted mean")
        found: dict[str, list[Reduction]] = {}
        facts = zip(leaves, trace.growing_axes()[1:], trace.dependences()[1:], strict=True)
        for (path, like), axes, dependence in facts:
            name = f"aux{jax.tree_util.keystr(path)}"
            if len(axes) > 1 or dependence > (Dependence.PER_ROW if axes else Dependence.REDUCED):
                raise _no_rule(name)
            sums: list[Reduction] = ["sum"] if jnp.issubdtype(like.dtype, jnp.number) else []
            if axes:
                found[name] = [*axes]
            elif dependence == Dependence.NONE:
                found[name] = ["constant", *sums]
            else:
                found[name] = [*sums, "max", "min", *means * _is_float(like)]
        return found

    def _reduction(self, name: str, candidates: list[Reduction], results: list[Any]) -> Reduction:
        """The one that is right in every trial, while each of the others is clearly wrong."""
        errors = {
            how: max(relative_error(wanted, found[k]) for wanted, found in results)
            for k, how in enumerate(candidates)
        }
        best, *others = sorted(candidates, key=errors.__getitem__)
        if errors[best] > self._noise:
            raise _no_rule(name)
        like = results[0][0]
        rounding = 10 * errors[best] + (2 * jnp.finfo(like.dtype).eps if _is_float(like) else 0)
        tied = [each for each in others if errors[each] <= rounding]
        if tied and best != "constant":
            raise Unproven(
                f"these rows do not show whether {name} is a {best} or a {tied[0]}. "
                "Return it for each row, or plan with rows that differ in it and in their padding"
            )
        return best

    def _run(self, per_shard: int, functions: list[Any]) -> list[list[Any]]:
        """Each function's results, on the samples where the first has a finite, non-zero one."""
        if not self._is_real():
            raise Unproven("only real arrays can show that to be right")
        like = self._rows.resized(self._batch, per_shard * self._rows.shards)
        room = max(self._budget.added_by(each, self._params, like, 1.0) for each in functions)
        if room > self._budget.room:
            raise Unproven("the limit has no room to try two rows together", room)
        results = [
            each
            for each in self._results(per_shard, functions)
            if np.isfinite(each[0][0]).all() and each[0][0][1:].any()
        ]
        if not results:
            raise Unproven("the gradient of these rows is zero or not finite, which proves nothing")
        return results

    def _results(self, per_shard: int, functions: list[Any]) -> Iterator[list[Any]]:
        scales = itertools.cycle(_LOSS_SCALES)
        for few, scale in zip(samples(self._batch, self._rows, per_shard), scales, strict=False):
            yield [jax.tree.map(_copied, each(self._params, few, scale)) for each in functions]

    def _is_real(self) -> bool:
        leaves = jax.tree.leaves((self._params, self._batch))
        return not any(isinstance(each, jax.ShapeDtypeStruct) for each in leaves)


def _whole(loss_fn: LossFunction) -> LossFunction:
    def run(params: Any, batch: Any) -> Any:
        (loss, aux), gradients = jax.value_and_grad(loss_fn, has_aux=True)(params, batch)
        return (loss, jax.tree.leaves(aux)), gradients

    return run


def _sketching(differentiate: Callable[[LossFunction], LossFunction], loss_fn: LossFunction) -> Any:
    """A jitted function for the sketches of a scaled loss and its gradients, and for aux."""

    def run(params: Any, batch: Any, scale: Any) -> Any:
        def scaled(params: Any, batch: Any) -> Any:
            loss, aux = loss_fn(params, batch)
            return scale * loss, aux

        with jax.default_matmul_precision("highest"):  # the default may round to 8 or 11 bits
            (loss, aux), gradients = differentiate(scaled)(params, batch)
        return jnp.stack([sketch(each) for each in jax.tree.leaves((loss, gradients))]), aux

    return jax.jit(run)


def _copied(array: Any) -> Any:
    return on_host(array).copy()  # on a CPU, a view would keep the device's buffer


def _is_float(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jnp.inexact)


def _no_rule(name: str) -> Unproven:
    return Unproven(
        f"{name} is not each row's own value, nor a mean, sum, maximum or minimum over the rows. "
        "Return the sums that it is made of, and compute it after the step"
    )

"""A gradient, or a whole training step, as a jitted function that fits a limit."""

from typing import Any

import jax

from snugfit.jax.accumulation import Count, LossFunction
from snugfit.jax.checking import check_arrays, check_donation, check_loss, check_optimizer
from snugfit.jax.search import GradientPlanner
from snugfit.jax.sharding import is_on_a_mesh, shardings_of
from snugfit.memory.limits import LimitSetting


def plan(
    loss_fn: LossFunction,
    params: Any,
    batch: Any,
    device_memory_limit: LimitSetting = "auto",
    *,
    count: Count | None = None,
) -> Any:
    """`jax.jit(jax.value_and_grad(loss_fn))` within a limit, or `MemoryLimitError`.

    `count(batch)` is what the loss divides by, such as the tokens that are not padding. By default
    it is the rows. The result has `predicted_peak`, `micro_batch_rows` and `rematerialises`.
    """
    check_arrays(params=params, batch=batch)
    check_loss(loss_fn, params, batch, count, None)

    def build(value_and_grad: LossFunction) -> Any:
        def planned(params: Any, batch: Any) -> Any:
            (loss, _), gradients = value_and_grad(params, batch)
            return loss, gradients

        return jax.jit(planned, out_shardings=(None, shardings_of(params)))

    return GradientPlanner(_with_aux(loss_fn), build, (params, batch), device_memory_limit).plan(
        count
    )


def plan_step(
    loss_fn: LossFunction,
    optimizer: Any,
    params: Any,
    opt_state: Any,
    batch: Any,
    device_memory_limit: LimitSetting = "auto",
    *,
    count: Count | None = None,
    has_aux: bool = False,
    donate: bool = True,
) -> Any:
    """A jitted training step that stays within a limit on each device, or `MemoryLimitError`.

    Call it as `params, opt_state, loss = step(params, opt_state, batch)`. With `has_aux`,
    `loss_fn(params, batch)` returns `(loss, aux)`, and the step returns that pair in place of the
    loss. `optimizer` has Optax's `update(grads, state, params)`.

    The new parameters and state have the shardings of the old. With `donate` they take over their
    buffers too, so a call deletes the old arrays. Planning leaves them as they are.

    `count(batch)` is what the loss divides by, such as the tokens that are not padding. By default
    it is the rows. The result has `predicted_peak`, `micro_batch_rows` and `rematerialises`.
    """

    def update(gradients: Any, opt_state: Any, params: Any) -> Any:
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return jax.tree.map(lambda p, u: (p + u).astype(p.dtype), params, updates), opt_state

    check_arrays(params=params, opt_state=opt_state, batch=batch)
    check_loss(loss_fn, params, batch, count, has_aux)
    check_optimizer(optimizer, update, params, opt_state)
    if donate:
        check_donation(params, opt_state, batch)
    arguments = params, opt_state, batch
    shardings = shardings_of(arguments)

    def build(value_and_grad: LossFunction) -> Any:
        def step(params: Any, opt_state: Any, batch: Any) -> Any:
            (loss, aux), gradients = value_and_grad(params, batch)
            return *update(gradients, opt_state, params), (loss, aux) if has_aux else loss

        return jax.jit(
            step,
            in_shardings=shardings,
            out_shardings=(*shardings[:2], None),
            donate_argnums=(0, 1) if donate else (),
        )

    with_aux = loss_fn if has_aux else _with_aux(loss_fn)
    step = GradientPlanner(with_aux, build, arguments, device_memory_limit).plan(count)
    if jax.tree.leaves(shardings) and not is_on_a_mesh((params, opt_state)):
        # `optimizer.init` leaves its counters off the mesh. They come back on it, as another type.
        step.lower(*step.eval_shape(*arguments)[:2], batch).compile()
    return step


def _with_aux(loss_fn: LossFunction) -> LossFunction:
    return lambda params, batch: (loss_fn(params, batch), None)

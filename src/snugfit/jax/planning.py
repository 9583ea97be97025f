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
    """Make a `jax.value_and_grad(loss_fn)` that stays within a memory limit.

    If it must, it runs the batch in parts and recomputes results in the backward pass. The limit
    does not cover your update. Make the optimizer's state first, so that it is counted.

    Parameters
    ----------
    loss_fn : callable
        Called as `loss_fn(params, batch)`. It returns one number.
    params : pytree of arrays
        The parameters to differentiate by.
    batch : pytree of arrays
        Your largest batch, with real rows along the first axis. An array of another length is never
        split.
    device_memory_limit : str or int, default "auto"
        The most that each device may hold: a size such as "16GB", a number of bytes, "+2GB" for
        that much more than it holds now, or "auto" for all that is free. On a CPU it counts JAX's
        arrays and 32MB, and not the whole process.
    count : callable, optional
        `count(batch)` returns what the loss divides by, such as the number of tokens that are not
        padding. Give it if rows can be padded. Without it, the loss must be a mean over the rows,
        or a sum.

    Returns
    -------
    callable
        A jitted function, called as `loss, gradients = function(params, batch)`.
        It has three attributes. `micro_batch_rows` is the
        most rows that run at a time, over all shards. `rematerialises` says whether results are
        recomputed in the backward pass. `predicted_peak` is the bytes on the fullest device.

    Raises
    ------
    MemoryLimitError
        If nothing fits. Its `needed` is a limit that would do, in bytes.
    InputError
        If an argument cannot be used, as when the loss is not one number.

    See Also
    --------
    plan_step : Plan the optimizer's update too.

    Examples
    --------
    >>> import jax.numpy as jnp, snugfit.jax
    >>> def loss_fn(params, batch):
    ...     return ((batch @ params) ** 2).mean()
    >>> params, batch = jnp.ones(4), jnp.eye(4)
    >>> value_and_grad = snugfit.jax.plan(loss_fn, params, batch, "+100MB")
    >>> loss, gradients = value_and_grad(params, batch)
    >>> float(loss), gradients.tolist()
    (1.0, [0.5, 0.5, 0.5, 0.5])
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
    """Make a jitted training step that stays within a memory limit on each device.

    The step makes the same update as a plain one. If it must, it runs the batch in parts and
    recomputes results in the backward pass. The new parameters and state are sharded as the old
    ones were. Planning neither changes nor donates your arrays.

    Parameters
    ----------
    loss_fn : callable
        Called as `loss_fn(params, batch)`. It returns one number, or `(loss, aux)` with `has_aux`.
    optimizer : object
        Anything with Optax's method `update(grads, state, params)`. It runs once a step, on the
        gradient of the whole batch.
    params : pytree of arrays
        The parameters to train.
    opt_state : pytree of arrays
        The optimizer's state, as `optimizer.init(params)` gives it.
    batch : pytree of arrays
        Your largest batch, with real rows along the first axis. An array of another length is never
        split.
    device_memory_limit : str or int, default "auto"
        The most that each device may hold: a size such as "16GB", a number of bytes, "+2GB" for
        that much more than it holds now, or "auto" for all that is free. On a CPU it counts JAX's
        arrays and 32MB, and not the whole process.
    count : callable, optional
        `count(batch)` returns what the loss divides by, such as the number of tokens that are not
        padding. Give it if rows can be padded. Without it, the loss must be a mean over the rows,
        or a sum.
    has_aux : bool, default False
        Whether `loss_fn` returns `(loss, aux)`. The step then returns that pair for its loss.
    donate : bool, default True
        Let the new parameters and state reuse the memory of the old, which a call then deletes.

    Returns
    -------
    callable
        A jitted function, called as `params, opt_state, loss = step(params, opt_state, batch)`.
        It has three attributes. `micro_batch_rows` is the
        most rows that run at a time, over all shards. `rematerialises` says whether results are
        recomputed in the backward pass. `predicted_peak` is the bytes on the fullest device.

    Raises
    ------
    MemoryLimitError
        If nothing fits. Its `needed` is a limit that would do, in bytes.
    InputError
        If an argument cannot be used, as when the loss is not one number.

    See Also
    --------
    plan : Plan only the gradient.

    Examples
    --------
    >>> import jax.numpy as jnp, optax, snugfit.jax
    >>> def loss_fn(params, batch):
    ...     return ((batch @ params) ** 2).mean()
    >>> params, batch = jnp.ones(4), jnp.eye(4)
    >>> optimizer = optax.sgd(1.0)
    >>> opt_state = optimizer.init(params)
    >>> step = snugfit.jax.plan_step(loss_fn, optimizer, params, opt_state, batch, "+100MB")
    >>> params, opt_state, loss = step(params, opt_state, batch)
    >>> params.tolist(), step.micro_batch_rows
    ([0.5, 0.5, 0.5, 0.5], 4)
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

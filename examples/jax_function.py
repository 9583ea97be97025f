"""The gradient of a small language model on padded rows, within a limit.

python examples/jax_function.py [STEPS]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import snugfit.jax


def loss_fn(params, batch):
    hidden = params["embedding"][batch["tokens"][:, :-1]]
    hidden, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), hidden, params["layers"])
    log_p = jax.nn.log_softmax(hidden @ params["embedding"].T)
    losses = -jnp.take_along_axis(log_p, batch["tokens"][:, 1:, None], -1)[..., 0]
    return (losses * batch["mask"]).sum() / count(batch)


def count(batch):
    return batch["mask"].sum()


rng = np.random.default_rng(0)
params = {
    "embedding": jnp.array(rng.normal(0, 0.1, (1000, 64))),
    "layers": jnp.array(rng.normal(0, 0.1, (8, 64, 64))),
}
batch = {
    "tokens": jnp.array(rng.integers(1000, size=(64, 257))),
    "mask": jnp.array(np.arange(256) < rng.integers(1, 257, (64, 1))),
}

value_and_grad = snugfit.jax.plan(loss_fn, params, batch, "+80MB", count=count)
print(f"{value_and_grad.micro_batch_rows} rows at a time")
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5):
    loss, gradients = value_and_grad(params, batch)
    params = jax.tree.map(lambda weight, gradient: weight - gradient, params, gradients)
    print(float(loss))

"""AdamW on a small language model, sharded over every device, within a limit on each.

XLA_FLAGS=--xla_force_host_platform_device_count=8 python examples/jax_step.py [STEPS]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import snugfit.jax


def loss_fn(params, batch):
    hidden = jnp.tanh(params["embedding"][batch["tokens"][:, :-1]])
    losses = optax.softmax_cross_entropy_with_integer_labels(
        hidden @ params["head"], batch["tokens"][:, 1:]
    )
    losses *= batch["mask"]
    return losses.sum() / count(batch), {"by_row": losses.sum(1), "tokens": count(batch)}


def count(batch):
    return batch["mask"].sum()


mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
along_rows = NamedSharding(mesh, PartitionSpec("data"))
rng, rows = np.random.default_rng(0), 32 * mesh.size
params = {"embedding": rng.normal(0, 0.1, (1024, 64)), "head": rng.normal(0, 0.1, (64, 1024))}
batch = {
    "tokens": rng.integers(1024, size=(rows, 257)),
    "mask": np.arange(256) < rng.integers(1, 257, (rows, 1)),
}
params, batch = jax.device_put((params, batch), along_rows)
optimizer = optax.adamw(1e-2)
opt_state = optimizer.init(params)

step = snugfit.jax.plan_step(
    loss_fn, optimizer, params, opt_state, batch, "+70MB", count=count, has_aux=True
)
print(f"{step.micro_batch_rows} of {rows} rows at a time, on {mesh.size} devices")
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5):
    params, opt_state, (loss, aux) = step(params, opt_state, batch)
    print(float(loss))

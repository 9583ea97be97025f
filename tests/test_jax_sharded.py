"""Steps on eight simulated devices. `test_jax.py` runs each case in a process that has them."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import snugfit
import snugfit.jax
from tests.test_jax import ADAM, UNSEEN, assert_same, count, plain_step, temporaries

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ROWS, TOKENS, WIDTH = 52, 64, 256


def loss_fn(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["first"])
    hidden, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h * w), None), hidden, params["layers"])
    each = (hidden.mean(2) - 1) ** 2 * batch["mask"]
    return each.sum() / count(batch), {"rows": each.sum(1), "T": each.T, "worst": each.max()}


def problem(axis_types, depth=2, first=(None, "model"), layers=(None, "model")):
    mesh, rng = jax.make_mesh((4, 2), ("data", "model"), axis_types), np.random.default_rng(0)

    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, P(*spec)))

    params = {
        "first": put(rng.normal(0, 0.2, (24, WIDTH)), *first),
        "layers": put(rng.normal(0, 0.2, (depth, WIDTH)), *layers),
    }
    batch = {
        "x": put(rng.normal(size=(ROWS, TOKENS, 24)), "data"),
        "mask": put(np.arange(TOKENS) < rng.integers(0, TOKENS + 1, (ROWS, 1)), "data"),
    }
    return params, ADAM.init(params), batch


def check(params, state, batch, **options):
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.extend([event] * ("backend_compile" in event))
    )
    plain = plain_step(loss_fn, has_aux=True)
    # One device holds far more than the others, and so decides.
    ballast = jax.device_put(np.ones(5_000_000, "float32"), jax.devices()[5])
    limit = UNSEEN + ballast.nbytes + temporaries(plain, params, state, batch) * 2 // 3
    step = snugfit.jax.plan_step(
        loss_fn, ADAM, params, state, batch, limit, has_aux=True, **options
    )
    compiled = step.lower(params, state, batch).compile()
    found = compiled.memory_analysis()
    size = found.argument_size_in_bytes + found.temp_size_in_bytes
    size += found.output_size_in_bytes - found.alias_size_in_bytes
    assert UNSEEN + ballast.nbytes + size <= step.predicted_peak <= limit
    assert step.predicted_peak < UNSEEN + ballast.nbytes + size + 100_000
    exported = jax.export.export(step, platforms=["tpu"])(params, state, batch)
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)

    for _ in range(2):
        wanted = jax.block_until_ready(plain(params, state, batch))
        assert compilations  # the listener works
        before, results = len(compilations), step(params, state, batch)
        assert len(compilations) == before
        assert_same(results, wanted)
        for old, new in zip(*map(jax.tree.leaves, ((params, state), results[:2])), strict=True):
            if isinstance(old.sharding, NamedSharding):
                assert old.is_deleted()
                assert new.sharding == old.sharding
        params, state, _ = results
    return step, compiled.as_text()


def check_split(*arguments):
    step, program = check(*arguments, count=count)
    assert step.micro_batch_rows in range(8, ROWS, 4)
    assert not step.rematerialises
    return program


def assert_stays_sharded(program):
    """No rows move between devices, and none holds a whole gradient."""
    assert not re.search("all-gather|all-to-all|collective-permute", program)
    assert f"f32[24,{WIDTH // 2}]" in program
    assert f"f32[24,{WIDTH}]" not in program


def auto():
    params, state, batch = problem((AUTO, AUTO))
    elsewhere = jax.device_put(batch, jax.devices()[0])
    with pytest.raises(snugfit.InputError, match="on different devices"):
        snugfit.jax.plan_step(loss_fn, ADAM, params, state, elsewhere, has_aux=True)
    del elsewhere
    assert_stays_sharded(check_split(params, state, batch))


def explicit():
    assert_stays_sharded(check_split(*problem((EXPLICIT, EXPLICIT))))


def mixed():
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (EXPLICIT, AUTO))):
        assert_stays_sharded(check_split(*problem((EXPLICIT, AUTO))))


def rematerialised():
    """Without `count`, the rows may not be split. The parameters are sharded over all eight."""
    step, _ = check(*problem((AUTO, AUTO), 16, first=("data", "model")))
    assert (step.micro_batch_rows, step.rematerialises) == (ROWS, True)


def replicated():
    """Parameters that are on no mesh are copied to every device."""
    params, _, batch = problem((AUTO, AUTO))
    params = jax.tree.map(lambda each: jnp.array(np.array(each)), params)
    check_split(params, ADAM.init(params), batch)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

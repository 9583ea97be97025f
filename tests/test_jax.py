import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snugfit
import snugfit.jax
from benchmarks import process
from snugfit.jax import planning
from snugfit.jax.accumulation import Rows
from snugfit.jax.probe import ranks_rows, unlike_rows
from snugfit.jax.rematerialisation import rematerialised

ON_A_CPU = jax.default_backend() == "cpu"
UNSEEN = planning._UNSEEN_ON_A_CPU * ON_A_CPU
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default keeps 10 bits


def problem(rows=13, tokens=64, width=32, depth=12):
    rng = np.random.default_rng(0)
    shapes = {"words": (300, width), "layers": (depth, width, width)}
    lengths = np.append(0, rng.integers(1, tokens + 1, rows - 1))  # one row is all padding
    batch = {
        "ids": rng.integers(300, size=(rows, tokens)),
        "mask": np.arange(tokens) < lengths[:, None],
    }
    params = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    return jax.tree.map(jnp.array, (params, batch | {"temperature": 0.9}))


def losses(params, batch):
    layer = jax.jit(
        lambda hidden, weights: (hidden + jnp.tanh(jax.nn.gelu(hidden @ weights)), None)
    )
    hidden, _ = jax.lax.scan(layer, params["words"][batch["ids"]], params["layers"])
    log_p = jax.nn.log_softmax(hidden @ params["words"].T / batch["temperature"])
    return (
        -jnp.take_along_axis(log_p, jnp.roll(batch["ids"], 1, 1)[..., None], -1)[..., 0]
        * batch["mask"]
    )


def count(batch):
    return batch["mask"].sum()


def mean_loss(params, batch):
    return losses(params, batch).sum() / count(batch)


def _temporaries(function, *arguments):
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def _at_a_quarter(loss_fn, params, batch, **options):
    plain = jax.jit(jax.value_and_grad(loss_fn))
    whole = _temporaries(plain, params, batch)
    beside = UNSEEN + sum(each.nbytes for each in params.values())
    planned = snugfit.jax.plan(loss_fn, params, batch, f"+{beside + whole // 4}", **options)
    assert _temporaries(planned, params, batch) <= whole / 4
    _assert_same(planned(params, batch), plain(params, batch))
    return planned


def _assert_same(found, wanted):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)


def test_uneven_padding_is_weighted_by_the_callers_count():
    planned = _at_a_quarter(mean_loss, *problem(), count=count)
    assert (planned.micro_batch_rows, planned.rematerialises) in ((3, False), (2, False))
    _assert_same(planned(*problem(8)), jax.jit(jax.value_and_grad(mean_loss))(*problem(8)))


def test_a_sum_is_added_up():
    planned = _at_a_quarter(lambda *both: losses(*both).sum(), *problem(12, 128, depth=2))
    assert planned.micro_batch_rows < 12


def test_a_wrong_split_is_not_used_and_rematerialisation_steps_in():
    planned = _at_a_quarter(mean_loss, *problem(depth=40))
    assert (planned.micro_batch_rows, planned.rematerialises) == (13, True)


def test_a_plain_plan_never_splits_a_larger_batch():
    planned, larger = snugfit.jax.plan(mean_loss, *problem(4, depth=1)), problem(8, depth=1)
    _assert_same(planned(*larger), jax.jit(jax.value_and_grad(mean_loss))(*larger))


@pytest.mark.thorough
def test_a_refusal_gives_its_cause_and_a_limit_that_fits():
    params, batch = problem(depth=1)
    limit = f"+{UNSEEN + 2_500_000}"
    with pytest.raises(snugfit.MemoryLimitError, match="not split, as that changes the result"):
        snugfit.jax.plan(mean_loss, params, batch, limit)
    with pytest.raises(snugfit.MemoryLimitError) as refusal:
        snugfit.jax.plan(mean_loss, params, batch, 1000, count=count)
    planned = snugfit.jax.plan(mean_loss, params, batch, refusal.value.needed, count=count)
    assert planned.predicted_peak <= refusal.value.needed


def test_the_probe_sees_ranking_and_padding_by_any_token():
    params, batch = problem()
    rows = Rows.of(batch)
    assert ranks_rows(lambda *both: jnp.sort(losses(*both).sum(1))[-8:].mean(), params, batch, rows)
    assert not ranks_rows(lambda *both: jnp.sort(losses(*both))[:, -8:].mean(), params, batch, rows)
    padded = jnp.where(batch["mask"], batch["ids"] + 1, 999)[1:]
    lengths = (unlike_rows(padded, Rows.of(padded), 2) != 999).sum(1)
    assert lengths[1] - lengths[0] > 30


def test_checkpoints_in_a_function_without_a_loop_change_nothing():
    def unrolled(weights, rows):
        for each in weights:
            rows = rows + jax.nn.relu(rows @ each)
        return rows.mean()

    arguments = problem()[0]["layers"], jnp.ones((4, 32))
    again = jax.value_and_grad(rematerialised(unrolled))
    assert len(re.findall("remat|checkpoint", str(jax.make_jaxpr(again)(*arguments)))) >= 2
    _assert_same(jax.jit(again)(*arguments), jax.jit(jax.value_and_grad(unrolled))(*arguments))


@pytest.mark.skipif(ON_A_CPU, reason="needs an accelerator")
def test_a_device_holds_what_was_predicted():
    script = """
from tests.test_jax import *
params, batch = problem(256, 256, 128)
planned = snugfit.jax.plan(mean_loss, params, batch, "500MB", count=count)
jax.block_until_ready(planned(params, batch))
print(jax.devices()[0].memory_stats()["peak_bytes_in_use"], planned.predicted_peak)
"""
    peak, predicted = map(int, process.run(sys.executable, "-c", script).checked().stdout.split())
    assert 0.9 * predicted < peak <= 500e6


@pytest.mark.skipif(not ON_A_CPU, reason="it measures the host")
def test_a_process_grows_by_less_than_the_limit():
    script = """
import pathlib, jax, snugfit.jax
from snugfit.memory import meter
from tests.test_jax import *
from tests.test_jax import _temporaries
params, batch = problem(32, 256, 128)
limit = _temporaries(jax.jit(jax.value_and_grad(mean_loss)), params, batch) // 4
planned = snugfit.jax.plan(mean_loss, params, batch, limit, count=count)
meter.return_freed_memory()
pathlib.Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
before = meter.resident()
for _ in range(2):
    jax.block_until_ready(planned(params, batch))
print(meter.peak() - before, limit)
"""
    growth, limit = map(int, process.run(sys.executable, "-c", script).checked().stdout.split())
    assert limit / 3 < growth <= limit

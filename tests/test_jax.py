"""These also run on a GPU, whose temporaries differ, so none asserts an exact number of rows."""

import gc
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import snugfit
import snugfit.jax
from benchmarks import process
from snugfit.jax import comparing, devices
from snugfit.jax.accumulation import accumulated
from snugfit.jax.probe import LossProbe, Unproven
from snugfit.jax.rematerialisation import rematerialised
from snugfit.jax.rows import BatchRows
from snugfit.jax.sampling import samples
from snugfit.jax.sharding import shardings_of
from snugfit.jax.tracing import TracedLoss
from tests.platforms import linux_only

ON_A_CPU = jax.default_backend() == "cpu"
UNSEEN = devices.UNSEEN_ON_A_CPU * ON_A_CPU
TOKENS = 64 if ON_A_CPU else 8192  # a row must outweigh the fixed workspace of a GPU's libraries
ADAM = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, eps=1e-3))
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU's default keeps 10 bits


def problem(rows=13, tokens=TOKENS, width=32, depth=12):
    rng = np.random.default_rng(0)
    shapes = {"words": (300, width), "layers": (depth, width, width)}
    lengths = np.append(0, rng.integers(1, tokens + 1, rows - 1))  # one row is all padding
    batch = {
        "ids": rng.integers(300, size=(rows, tokens)),
        "mask": np.arange(tokens) < lengths[:, None],
    }
    params = {name: rng.normal(0, 0.5 / width**0.5, shape) for name, shape in shapes.items()}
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


def loss_and_metrics(params, batch):
    each = losses(params, batch)
    loss = each.sum() / count(batch)
    return loss, {
        "loss": loss,
        "of each row": each.sum(1),
        "time major": each.T,
        "flat": batch["ids"].ravel(),
        "mean": each.mean(),
        "tokens": count(batch),
        "rows": len(each),
        "worst": each.max(),
        "shortest": batch["mask"].sum(1).min(),
        "weight norm": jnp.linalg.norm(params["words"]),
    }


def plain_step(loss_fn, optimizer=ADAM, has_aux=False, **options):
    def step(params, state, batch):
        value, gradients = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, **options)


def temporaries(function, *arguments):
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def assert_same(found, wanted, tolerance=1e-5 if ON_A_CPU else 1e-4):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), path
        # A NumPy view of an array would keep it from being donated.
        ours, theirs = (np.array(jnp.copy(each), float) for each in (ours, theirs))
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs), path


def _size(tree):
    return sum(each.nbytes for each in jax.tree.leaves(tree))


def _at_half(loss_fn, params, batch, **options):
    plain = jax.jit(jax.value_and_grad(loss_fn))
    room = temporaries(plain, params, batch) // 2
    planned = snugfit.jax.plan(
        loss_fn, params, batch, f"+{UNSEEN + _size(params) + room}", **options
    )
    assert temporaries(planned, params, batch) <= room
    assert_same(planned(params, batch), plain(params, batch))
    return planned


@pytest.mark.slow
def test_uneven_padding_is_weighted_by_the_callers_count():
    planned = _at_half(mean_loss, *problem(), count=count)
    assert 1 < planned.micro_batch_rows < 13
    assert not planned.rematerialises
    assert_same(planned(*problem(8)), jax.jit(jax.value_and_grad(mean_loss))(*problem(8)))


@pytest.mark.slow
def test_a_sum_is_added_up():
    planned = _at_half(lambda *both: losses(*both).sum(), *problem(12, 2 * TOKENS, depth=2))
    assert planned.micro_batch_rows < 12


@pytest.mark.slow
def test_a_wrong_split_is_not_used_and_rematerialisation_steps_in():
    planned = _at_half(mean_loss, *problem(depth=40))
    assert (planned.micro_batch_rows, planned.rematerialises) == (13, True)


@pytest.mark.slow
def test_a_plain_plan_never_splits_a_larger_batch():
    planned, larger = snugfit.jax.plan(mean_loss, *problem(4, depth=1)), problem(8, depth=1)
    assert_same(planned(*larger), jax.jit(jax.value_and_grad(mean_loss))(*larger))


@pytest.mark.slow
def test_a_split_step_has_the_plain_updates_and_auxiliary_outputs():
    params, batch = problem(depth=2)
    state, plain = ADAM.init(params), plain_step(loss_and_metrics, has_aux=True)
    room = temporaries(plain, params, state, batch) // 2
    step = snugfit.jax.plan_step(
        loss_and_metrics, ADAM, params, state, batch, f"+{UNSEEN + room}", count=count, has_aux=True
    )
    assert 1 < step.micro_batch_rows < 13  # so the last micro-batch is a short one
    assert temporaries(step, params, state, batch) <= room
    assert_same(params, problem(depth=2)[0], 0)
    for _ in range(2):
        wanted = jax.block_until_ready(plain(params, state, batch))
        found = step(params, state, batch)
        assert_same(found, wanted)
        assert all(each.is_deleted() for each in jax.tree.leaves((params, state)))
        params, state, _ = found


def linear(rows=12, width=8):
    rng = np.random.default_rng(0)
    batch = {
        "x": rng.normal(size=(rows, 6, width)),
        "mask": np.arange(6) < rng.integers(1, 7, (rows, 1)),
    }
    return jax.tree.map(jnp.array, ({"w": rng.normal(size=(width, width)) / width}, batch))


def errors(params, batch, change=lambda hidden: hidden):
    return ((change(batch["x"] @ params["w"]) - 1) ** 2).mean(2)


def squared_loss(params, batch):
    return errors(params, batch).mean()


@pytest.mark.slow
def test_donated_bytes_count_once_and_those_still_on_the_host_are_added():
    gc.collect()  # or what earlier tests left may be freed between two plans
    params, batch = linear(width=1024)
    arguments = params, ADAM.init(params), batch
    on_host, state_size = jax.tree.map(lambda x: np.array(x.copy()), arguments), 3 * _size(params)

    def beside_temporaries(arguments, **options):
        step = snugfit.jax.plan_step(squared_loss, ADAM, *arguments, **options)
        return step, step.predicted_peak - temporaries(step, *arguments)

    _, donating = beside_temporaries(arguments)
    keeping, more = beside_temporaries(arguments, donate=False)
    assert more - donating == pytest.approx(state_size, rel=0.05)
    assert beside_temporaries(on_host)[1] - donating == pytest.approx(_size(arguments), rel=0.05)
    assert_same(keeping(*arguments), plain_step(squared_loss)(*arguments))


def _ranking_loss(params, batch):
    return jnp.sort(losses(params, batch).sum(1))[-8:].mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "rows_of_room", "cause"),
    [
        (mean_loss, 0, "no room to try two rows together. With .*MB it could be tried"),
        pytest.param(mean_loss, 5, "that changes the result", marks=pytest.mark.thorough),
        pytest.param(_ranking_loss, 5, "sorts or ranks", marks=pytest.mark.thorough),
    ],
)
def test_a_refusal_gives_its_cause_and_a_limit_that_works(loss_fn, rows_of_room, cause):
    gc.collect()
    params, batch = problem(32, depth=1)
    arguments = params, ADAM.init(params), batch
    room = temporaries(plain_step(loss_fn), *arguments) * rows_of_room // 32
    with pytest.raises(snugfit.MemoryLimitError, match=f"not split, as .*{cause}") as refusal:
        snugfit.jax.plan_step(loss_fn, ADAM, *arguments, f"+{UNSEEN + room}")
    step = snugfit.jax.plan_step(loss_fn, ADAM, *arguments, refusal.value.needed)
    assert refusal.value.needed - 3e6 < step.predicted_peak <= refusal.value.needed


@pytest.mark.slow
def test_shapes_alone_are_rematerialised_and_never_split():
    shapes = jax.eval_shape(lambda: problem(depth=40))
    room = temporaries(jax.jit(jax.value_and_grad(mean_loss)), *shapes) // 2
    planned = snugfit.jax.plan(mean_loss, *shapes, f"+{UNSEEN + room}", count=count)
    assert (planned.micro_batch_rows, planned.rematerialises) == (13, True)


@pytest.mark.slow
def test_a_candidate_that_the_compiler_refuses_does_not_fit(monkeypatch):
    usual, (params, batch) = jax.stages.Lowered.compile, linear()

    def compile_unless_whole(lowered):
        if re.search("dot_general.*tensor<12x6x8x", lowered.as_text()):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return usual(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_unless_whole)
    assert snugfit.jax.plan(squared_loss, params, batch).micro_batch_rows == 6


def _probe(loss_fn, params, batch):
    return LossProbe(loss_fn, params, batch, devices.JaxBudget((params, batch), "auto"))


def _with_backward(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (change(cotangent),))
    return identity


def _negated_by_two_rows(hidden):
    """Its value and its gradient's norm are those of `hidden`."""
    sign = 1 if len(hidden) == 1 else -1
    return sign * hidden + jax.lax.stop_gradient((1 - sign) * hidden)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        _negated_by_two_rows,
        _with_backward(lambda cotangent: jnp.roll(cotangent, 1, 0)),
        _with_backward(lambda cotangent: cotangent + 1e-3 / len(cotangent)),
        _with_backward(
            lambda cotangent: cotangent / jnp.maximum(1, jnp.linalg.norm(cotangent) / 9)
        ),
    ],
    ids=["same norm", "coupled", "injected", "clipped when large"],
)
def test_a_split_that_changes_only_the_gradient_is_refused(change):
    def loss_fn(params, batch):
        return errors(params, batch, change).mean(), None

    with pytest.raises(Unproven, match="changes the result"):
        _probe(loss_fn, *linear()).split(loss_fn, None)


def _keyed(params, batch):
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (6, 8)))(batch["keys"])
    return errors(params, batch, lambda hidden: hidden * kept).mean(), jax.random.key(1)


def _in_bfloat16(params, batch):
    params, x = jax.tree.map(lambda each: each.astype("bfloat16"), (params, batch["x"]))
    each = errors(params, {"x": x}).astype("float32")
    return each.mean(), each.sum()


def _clipped_by_entry(params, batch):
    return errors(params, batch, _with_backward(lambda each: each.clip(-3e-3, 3e-3))).mean(), None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "tolerance"), [(_keyed, 1e-5), (_in_bfloat16, 1e-2), (_clipped_by_entry, 1e-5)]
)
def test_a_split_that_is_right_is_allowed(loss_fn, tolerance):
    params, batch = linear()
    batch["keys"] = jax.random.split(jax.random.key(0), 12)
    split = _probe(loss_fn, params, batch).split(loss_fn, None)
    in_parts = accumulated(loss_fn, BatchRows.of(batch), shardings_of(params), 5, split)
    (ours, _), found = jax.jit(in_parts)(params, batch)
    (theirs, _), wanted = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(params, batch)
    assert_same((ours, found), (theirs, wanted), tolerance)


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda each: jnp.exp(each.mean() / 1000), "nor a mean"),  # within rounding of a mean
        (lambda each: each > 1000 * each.mean(), "own value"),  # all false
        (lambda each: each[0, 0], "nor a mean"),
        (lambda each: each @ each.T, "own value"),
        (lambda each: (each > 1000).mean(), "do not show whether"),  # zero on every row
    ],
    ids=["perplexity", "coupled rows", "first row", "pairs", "zeros"],
)
def test_an_auxiliary_output_without_a_proven_rule_stops_a_split(metric, cause):
    def loss_fn(params, batch):
        return squared_loss(params, batch), {"metric": metric(errors(params, batch))}

    with pytest.raises(Unproven, match=cause) as refusal:
        _probe(loss_fn, *linear()).split(loss_fn, None)
    assert "aux['metric']" in str(refusal.value)


@pytest.mark.slow
def test_rows_that_are_alike_prove_nothing():
    def loss_fn(params, batch):
        each = errors(params, batch)
        return (each * batch["mask"]).sum() / count(batch), each.mean()

    params, batch = linear()
    with pytest.raises(Unproven, match="all alike"):
        _probe(loss_fn, params, jax.tree.map(jnp.ones_like, batch)).split(loss_fn, count)
    unpadded = batch | {"mask": jnp.ones_like(batch["mask"])}
    with pytest.raises(Unproven, match="a mean or a weighted mean"):
        _probe(loss_fn, params, unpadded).split(loss_fn, count)


@pytest.mark.skipif(not ON_A_CPU, reason="a callback needs the CPU backend")
def test_rematerialisation_that_changes_the_gradients_is_refused():
    rng = np.random.default_rng(0)

    def loss_fn(params, batch):
        noise = jax.pure_callback(lambda: np.float32(rng.random()), jnp.float32(0))
        return errors(params, batch, lambda hidden: hidden * noise).mean(), None

    with pytest.raises(Unproven, match="changes the gradients"):
        _probe(loss_fn, *linear()).check_rematerialised(rematerialised(loss_fn))
    with pytest.raises(Unproven, match="calls back"):
        _probe(loss_fn, *jax.eval_shape(linear)).check_rematerialised(rematerialised(loss_fn))


def test_a_sketch_tells_an_array_from_its_rearrangements():
    array = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
    sketch = jax.jit(comparing.sketch)
    for other in (array.T, array[::-1], np.roll(array, 1, 1), -array):
        distance = abs(sketch(array) - sketch(other)).max() / np.linalg.norm(array - other)
        assert 0.3 < distance < 4


def test_the_probe_sees_ranking_and_padding_by_any_token():
    params, batch = problem(tokens=64)
    rows = BatchRows.of(batch)
    assert TracedLoss(_ranking_loss, params, batch, rows).ranks_rows()
    within_rows = TracedLoss(
        lambda *both: jnp.sort(losses(*both))[:, -8:].mean(), params, batch, rows
    )
    assert not within_rows.ranks_rows()
    padded = jnp.where(batch["mask"], batch["ids"] + 1, 999)[1:]
    lengths = (next(samples(padded, BatchRows.of(padded), 2)) != 999).sum(1)
    assert lengths[1] - lengths[0] > 30


def _deleted(array):
    array = array.copy()
    array.delete()
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"loss_fn": 3}, "must be a function"),
        (lambda _: {"loss_fn": errors}, "Return the mean"),
        (lambda _: {"loss_fn": lambda *both: (squared_loss(*both), 1)}, "Pass has_aux=True"),
        (lambda _: {"has_aux": True}, r"must return \(loss, aux\)"),
        (lambda _: {"optimizer": optax.adam}, "must have a method update"),
        (lambda w: {"opt_state": ADAM.init({"v": w})}, r"Pass optimizer.init\(params\)"),
        (lambda w: {"opt_state": ADAM.init({"w": w.astype("float16")})}, "float16.* into float32"),
        (lambda w: {"params": {"w": w.astype(int)}}, r"params\['w'\] is int32"),
        (lambda w: {"params": {"w": _deleted(w)}}, "donated or deleted"),
        (lambda w: {"batch": {"x": w[None], "text": "a"}}, r"batch\['text'\] is a str"),
        (lambda w: {"batch": {"x": w[None], "teacher": w}}, "same array.*donate=False"),
        (lambda _: {"count": 12}, "count must be a function"),
        (lambda _: {"count": lambda batch: batch["mask"]}, "returns one number"),
        (lambda _: {"device_memory_limit": "lots"}, "not a size"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    params, batch = linear()
    good = {"loss_fn": squared_loss, "optimizer": ADAM, "params": params, "batch": batch}
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.jax.plan_step(**good | {"opt_state": ADAM.init(params)} | change(params["w"]))


@pytest.mark.parametrize(
    "case",
    [
        "auto",
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in ("explicit", "mixed", "rematerialised", "replicated")
        ),
    ],
)
@pytest.mark.thorough
def test_a_sharded_step_on_eight_devices(case):
    flags = "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
    command = sys.executable, "-W", "error", "-m", "tests.test_jax_sharded", case
    process.run(*command, env={"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}).checked()


@pytest.mark.slow
def test_checkpoints_in_a_function_without_a_loop_change_nothing():
    def unrolled(weights, rows):
        for each in weights:
            rows = rows + jax.nn.relu(rows @ each)
        return rows.mean()

    arguments = problem()[0]["layers"], jnp.ones((4, 32))
    again = jax.value_and_grad(rematerialised(unrolled))
    assert len(re.findall("remat|checkpoint", str(jax.make_jaxpr(again)(*arguments)))) >= 2
    assert_same(jax.jit(again)(*arguments), jax.jit(jax.value_and_grad(unrolled))(*arguments))


@pytest.mark.skipif(ON_A_CPU, reason="needs an accelerator")
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_device_holds_what_was_predicted(whole_step):
    script = f"""
from tests.test_jax import *
params, batch = problem(256, 256, 512, 24)
if {whole_step}:
    state = ADAM.init(params)
    planned = snugfit.jax.plan_step(mean_loss, ADAM, params, state, batch, "2GB", count=count)
    for _ in range(3):
        params, state, _ = jax.block_until_ready(planned(params, state, batch))
else:
    planned = snugfit.jax.plan(mean_loss, params, batch, "2GB", count=count)
    jax.block_until_ready(planned(params, batch))
peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
print(peak, planned.predicted_peak, planned.micro_batch_rows)
"""
    env = {
        # The peak cannot be reset, and would include what the autotuner takes while compiling.
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",
        # A pool that grows rounds its blocks up to powers of two. JAX's default one does not grow.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1",
    }
    ran = process.run(sys.executable, "-c", script, env=env).checked()
    peak, predicted, rows = map(int, ran.stdout.split())
    assert rows < 256
    assert peak <= 2e9
    assert peak == pytest.approx(predicted, rel=0.05)


@pytest.mark.skipif(not ON_A_CPU, reason="it measures the host")
@pytest.mark.thorough
@linux_only
def test_a_process_grows_by_less_than_the_limit():
    script = """
import pathlib, jax, snugfit.jax
from snugfit.memory import meter
from tests.test_jax import *
params, batch = problem(32, 256, 128)
limit = temporaries(jax.jit(jax.value_and_grad(mean_loss)), params, batch) // 4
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

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from typer.testing import CliRunner

import snugfit.nn
from snugfit.cli.app import app
from snugfit.nn.devices.hardware import Hardware
from snugfit.nn.internals import fake_mode
from snugfit.nn.tracing.as_cuda import AsCuda
from tests.nn import comparing as c
from tests.nn.models import own_loss, pairs, perceptron, squared_loss, text, transformer


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("name", "make", "rows"),
    [
        ("gpt2", torch.optim.AdamW, 6),
        ("t5", c.SGD, 6),
        ("llama", partial(torch.optim.Adam, foreach=True), 1),
    ],
)
def test_the_peak_is_the_allocators(name, make, rows):
    model, batch = transformer(name, dropout=0.1), text(rows=rows)
    optimizer = make(model.parameters())
    estimate = snugfit.nn.estimate(model, optimizer, own_loss, batch)
    c.plain_step(model, optimizer, own_loss, batch)
    optimizer.zero_grad()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        c.plain_step(model, optimizer, own_loss, batch)
    events = [
        each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    growth = np.cumsum(
        [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    ).max()
    lasting = sum(each.nbytes for each in (*model.parameters(), *c.state_of(optimizer)))
    assert estimate.peak == pytest.approx(lasting + growth, rel=0.03)
    assert sum(estimate.by_module.values()) == pytest.approx(
        estimate.peak - estimate.workspace, rel=0.03
    )


@pytest.mark.parametrize(
    ("make", "states"),
    [(torch.optim.SGD, 0), (torch.optim.AdamW, 2), (torch.optim.Adafactor, 2**-16)],
)
def test_a_model_far_too_big_for_the_machine(make, states):
    with torch.device("meta"):
        model, batch = perceptron(width=2**17), torch.empty(2, 8, 2**17).unbind()
    estimate = snugfit.nn.estimate(model, make(model.parameters()), squared_loss, batch)
    assert estimate.weights == pytest.approx(3 * 4 * 2**34, rel=1e-4)
    assert estimate.gradients == pytest.approx(estimate.weights, rel=1e-4)
    assert estimate.optimizer_state == pytest.approx(states * estimate.weights, rel=0.51)
    assert sorted(list(estimate.by_module)[:3]) == ["0", "1", "2"]
    with pytest.raises(snugfit.InputError, match="no weights"):
        snugfit.nn.plan(model, make(model.parameters()), squared_loss, pairs())


def test_a_step_that_cannot_be_traced_is_scaled_even_where_activations_have_a_weights_shape():
    def loss_fn(model, batch):
        return loss if (loss := squared_loss(model, batch)) > 0 else -loss

    model, batch = perceptron(), torch.randn(2, 32, 128, 256).unbind()
    optimizer = c.SGD(model.parameters())
    traced, measured = (
        snugfit.nn.estimate(model, optimizer, each, batch) for each in (squared_loss, loss_fn)
    )
    assert measured.peak == pytest.approx(traced.peak, rel=0.25)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda x: F.softmax(x, -1),
        lambda x: F.group_norm(x, 1),
        lambda x: F.avg_pool3d(x, 1),
        lambda x: x**3,
        torch.exp,
        torch.rsqrt,
        torch.sum,
        F.softplus,
        F.gelu,
        torch.tanh,
    ],
)
def test_autocast_for_a_gpu_that_is_not_there_gives_the_types_of_cudas(function):
    with fake_mode():
        given = torch.empty(2, 2, 2, 2, dtype=torch.float16, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            expected = function(given).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    with fake_mode(), torch.autocast("cpu", torch.float16), AsCuda():
        assert function(torch.ones(2, 2, 2, 2, dtype=torch.float16)).dtype == expected


def test_a_gpu_keeps_more_in_float32_under_autocast():
    model = perceptron(torch.nn.LayerNorm)
    parts = model, c.SGD(model.parameters()), squared_loss, pairs(rows=8192)
    cpu, gpu = (
        snugfit.nn.estimate(*parts, device=each, precision="bfloat16") for each in ("cpu", "cuda")
    )
    assert gpu.activations > 1.3 * cpu.activations


def test_a_gpu_rounds_its_blocks():
    sizes = np.array([1, 513, 3 * 2**20 + 1, 11.5 * 2**20, 10.5 * 2**20])
    expected = [512, 1024, 3 * 2**20 + 512, 12 * 2**20, 10.5 * 2**20]
    assert Hardware.of("cuda").rounded(sizes).tolist() == expected


def _command(folder, *options):
    return (
        CliRunner().invoke(app, ["estimate", str(folder), *options], catch_exceptions=False).stdout
    )


@pytest.mark.slow
def test_the_command_plans_for_a_gpu_that_is_not_there(tmp_path):
    import transformers

    transformers.LlamaConfig(num_hidden_layers=3).save_pretrained(tmp_path)
    options = ["--batch", "8", "--seq", "2048", "--device", "cuda", "--json", "--memory-limit"]
    tight = json.loads(_command(tmp_path, *options, "12GB"))
    weights = 4 * (2 * 32000 * 4096 + 3 * (4 * 4096**2 + 3 * 4096 * 11008))
    assert tight["estimate"]["weights"] == pytest.approx(weights, rel=0.01)
    assert tight["fits"]
    assert tight["peak"] <= 12e9 < tight["estimate"]["peak"]
    assert tight["largest_plain_batch"] == 0 < tight["largest_unsplit_batch"]
    assert not json.loads(_command(tmp_path, *options, "2GB"))["fits"]


@pytest.mark.slow
def test_the_largest_plain_batch_is_where_the_plain_step_stops_fitting(tmp_path):
    transformer("gpt2").config.save_pretrained(tmp_path)
    options = ["--seq", "256", "--device", "cuda", "--memory-limit", "2GB"]
    largest = json.loads(_command(tmp_path, *options, "--json"))["largest_plain_batch"]
    assert "The plain step fits" in _command(tmp_path, *options, "--batch", str(largest - 1))
    assert "The plain step would" in _command(tmp_path, *options, "--batch", str(largest + 2))
    with pytest.raises(snugfit.InputError, match="at most 1024 tokens"):
        _command(tmp_path, "--seq", "2048")

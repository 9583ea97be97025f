"""Evaluation, generation and the user's own code, under a limit."""

import sys
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import snugfit.nn
from benchmarks import process
from snugfit.nn.devices.cpu import Cpu
from snugfit.nn.devices.disk import Disk
from snugfit.nn.running import slicing, spilling
from tests.nn import comparing as c
from tests.nn.models import images, pairs, perceptron, text, transformer
from tests.platforms import linux_only

MB = 10**6


@pytest.fixture
def nothing_fits(monkeypatch):
    """Gives the results that were written to disk."""
    monkeypatch.setattr(spilling, "_LEAST_BYTES", 1)
    for module in (spilling, slicing):
        monkeypatch.setattr(module, "SLICE_BYTES", 2**12)
    monkeypatch.setattr(spilling.Spilling, "_fits", lambda *_: False)
    with mock.patch.object(spilling, "fill", side_effect=slicing.fill) as fill:
        yield fill


LABELS = torch.arange(-1, 69) % 31 - 1
OPERATIONS = {
    "broadcast": lambda x: x[:1] * x[:, :1] + x[0, 0],
    "one row": lambda x: x[:1].transpose(1, 2).exp().double(),
    "softmax of the last": lambda x: x.log_softmax(-1),
    "softmax of the first": lambda x: x.softmax(0),
    "reductions": lambda x: (x.sum(1), x.mean((0, 2)), x.sum(), *x.max(-1), x[:1].amax(1)),
    "ranks": lambda x: (*x.topk(3), x.argmax(-1), x.argmax(), x.cumsum(1), x.cumsum(0)),
    "gather": lambda x: x.gather(2, x.argsort(-1)[:3, :, :2]),
    "products": lambda x: (F.linear(x, x[0], x[0, :, 0]), x @ x.mT, x[0].addmm(x[1], x[2, :30])),
    "concatenation": lambda x: (torch.cat([x, x.new_empty(0), x.int()]), torch.cat([x, x], -1)),
    "fills": lambda x: (x.new_full((9, 99), -100), torch.zeros_like(x.mT), torch.ones(5, 9)),
    "norms": lambda x: (F.layer_norm(x, [30]), F.layer_norm(x[:1], [30]), F.layer_norm(x, x.shape)),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "running statistics": lambda x: F.batch_norm(x.view(70, 7, 30), x[0, :7, 0], x[1, :7, 0].abs()),
    "images": lambda x: F.interpolate(F.avg_pool2d(x.view(7, 2, 35, 30), 2), scale_factor=2),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, x[0] @ x[0].T > 0),
    "draws": lambda x: (F.dropout(x), x.sigmoid().bernoulli()),
    "cross entropy": lambda x: [
        F.cross_entropy(x[0], LABELS, x[1, 0].abs(), ignore_index=-1, reduction=each)
        for each in ("none", "mean", "sum")
    ],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATIONS)
@linux_only
def test_an_operation_has_its_values_on_disk(nothing_fits, tmp_path, name, mode):
    x = torch.randn(7, 70, 30, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    expected = OPERATIONS[name](x)
    torch.manual_seed(0)
    with mode(), spilling.Spilling(Cpu(0, tmp_path), lambda _: None):
        found = OPERATIONS[name](x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "resnet"])
@linux_only
def test_a_model_evaluates_and_samples_the_same_on_disk(nothing_fits, monkeypatch, name):
    for module in (spilling, slicing):
        monkeypatch.setattr(module, "SLICE_BYTES", 2**16)

    def results():
        torch.manual_seed(0)
        with torch.no_grad():
            output = model(**batch)
        options = {"do_sample": True, "max_new_tokens": 3, "pad_token_id": 0}
        sampled = name == "llama" and model.generate(batch["input_ids"], **options)
        return output.loss, output.logits, sampled

    model, batch = transformer(name).eval(), images() if name == "resnet" else text()
    expected = results()
    snugfit.nn.limit(model, optimizer=c.SGD(model.parameters()))
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)
    assert nothing_fits.call_count > 20


_WHOLE_LOOP = """
import json, sys, warnings, torch, snugfit.nn
from snugfit.memory import meter
from tests.nn.models import *
torch.set_num_threads(1)
model = Tagger(width=128, layers=4)
optimizer = torch.optim.AdamW(model.parameters())
snugfit.nn.limit(model, limit := meter.resident() + 330_000_000, optimizer=optimizer)
for tokens in (128, 160):
    logits = model((batch := text(0, 32, tokens))["input_ids"])
    F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
guesses = logits.argmax(-1)
with torch.inference_mode():
    assert model.eval()(text(0, 64, 192)["input_ids"]).nbytes > 400e6
print(limit, meter.peak())
with warnings.catch_warnings(record=True) as told:
    warnings.simplefilter("always")
    torch.ones(100_000_000)
    model(batch["input_ids"][:1])
print(*(each.message for each in told))
"""


@pytest.mark.slow
@linux_only
def test_a_loop_trains_and_evaluates_under_its_limit_and_hears_of_its_own_excess():
    ran = process.run(sys.executable, "-W", "error", "-c", _WHOLE_LOOP).checked()
    sizes, warning = ran.stdout.splitlines()
    limit, peak = map(int, sizes.split())
    assert peak <= limit
    assert warning.startswith("In your code between steps, memory rose to")


_KILLED = """
import os, time, torch, snugfit.nn
from snugfit.memory import meter
from tests.nn.models import perceptron
optimizer = torch.optim.SGD((model := perceptron()).parameters())
snugfit.nn.limit(model, meter.resident() + 100_000_000, optimizer=optimizer)
held = torch.ones({count})
time.sleep(1)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("count", "times"), [(10_000_000, 0), (50_000_000, 1)])
@linux_only
def test_an_excess_is_named_though_its_phase_never_ends(count, times):
    ran = process.run(sys.executable, "-c", _KILLED.format(count=count))
    assert ran.status == -9
    assert ran.stderr.count("In your code between steps, memory has just passed the limit") == times


@linux_only
def test_a_full_disk_is_named_with_the_phase(nothing_fits, tmp_path):
    (tmp_path / "file").touch()
    model = perceptron()
    snugfit.nn.limit(model, optimizer=c.SGD(model.parameters()), spill_dir=tmp_path / "file" / "a")
    with (
        torch.no_grad(),
        pytest.raises(snugfit.MemoryLimitError, match=r"without gradients.*spill_dir"),
    ):
        model(pairs()[0])


@linux_only
def test_the_thread_that_drops_pages_ends_with_the_last_tensor_on_disk(tmp_path):
    before = set(threading.enumerate())
    stored = Disk(tmp_path).empty_like(torch.ones(1000))
    (thread,) = set(threading.enumerate()) - before
    del stored
    thread.join(30)
    assert not thread.is_alive()

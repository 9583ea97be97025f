"""Peak resident memory of fresh processes."""

import json
import re
import sys

import pytest
import safetensors.torch
import torch

from benchmarks import networks, process
from tests.helpers import thorough
from tests.nn.models import Tagger
from tests.platforms import glibc_only, linux_only

pytestmark = pytest.mark.slow

MB = 10**6
_TRAINING = """
import json, sys, torch, snugfit.nn
from tests.nn.models import *
torch.set_num_threads(1)
Optimizer = torch.optim.AdamW
{setup}
optimizer = Optimizer([each for each in model.parameters() if each.requires_grad])
try:
    with snugfit.nn.plan(model, optimizer, tagging_loss, batch, int(sys.argv[1])) as plan:
        for _ in range(2):
            plan.step(batch)
        torch.save(optimizer.state_dict(), "/dev/null")
    print(json.dumps({{"predicted": plan.predicted_peak, "words": str(plan)}}))
except snugfit.MemoryLimitError as error:
    print(json.dumps({{"needed": error.needed, "words": str(error)}}))
"""


def _train(setup, limit):
    ran = process.run(
        sys.executable, "-W", "error", "-c", _TRAINING.format(setup=setup), limit
    ).checked()
    return ran.peak, json.loads(ran.stdout)


@pytest.mark.parametrize("more", [thorough(-40), 0, thorough(250)])
@glibc_only
def test_the_advised_limit_and_those_near_it_hold_and_are_predicted(more):
    setup = "model, batch = Tagger(0.1, width=256, layers=3, words=40_000), text(0, 8, 96)"
    needed = _train(setup, 100 * MB)[1]["needed"]
    peak, result = _train(setup, limit := needed + more * MB)
    assert peak <= limit
    if more < 0:
        assert result["needed"] > limit
    else:
        assert "The plain step would" in result["words"]
        assert result["predicted"] == pytest.approx(peak, rel=0.1)


@glibc_only
@pytest.mark.thorough
def test_a_refusal_names_the_lower_limit_at_which_an_untried_technique_fits():
    setup = """
from snugfit.memory import meter
model, batch = Tagger(width=128, layers=1, words=100_000), text(0, 1, 512)
sys.argv[1] = int(sys.argv[1]) or meter.resident() + 200 * 10**6
"""
    refused = _train(setup, 0)[1]
    lower = int(re.search(r"As little as (\d+)MB", refused["words"])[1]) * MB
    assert lower < refused["needed"] - 100 * MB
    peak, result = _train(setup, lower)
    assert "in chunks" in result["words"]
    assert "predicted" in result
    assert peak <= lower


@glibc_only
def test_a_trimmed_heap_holds_the_copy_that_a_tied_gradient_then_takes():
    setup = """
from tests.nn import comparing as c
(forcing := c.forcing(c.TRIMMED | c.CHUNKED | c.STATE_AWAY)).__enter__()
model, batch = Tagger(width=256, layers=1, words=150_000), text(0, 2, 16)
snugfit.nn.search.decision._LEEWAY = 0  # how much of it a heap uses differs from run to run
"""
    peak, result = _train(setup, 2000 * MB)
    assert result["predicted"] == pytest.approx(peak, rel=0.05)


@pytest.mark.thorough
@linux_only
def test_the_advised_limit_has_room_for_the_search_beside_the_loaded_weights():
    limit = networks.Trainer("ViT-base", "plan", "1MB").end().facts["needed"]
    assert networks.Trainer("ViT-base", "plan", limit).end().peak <= limit


@pytest.mark.thorough
def test_sparse_gradients_grow_with_the_batch():
    setup = """
import warnings; warnings.filterwarnings("ignore", "Sparse invariant")
model = nn.Sequential(nn.Embedding(WORDS, 128, sparse=True), nn.Tanh(), nn.Linear(128, 2))
batch = {"input_ids": torch.randint(WORDS, (1000, 100)), "labels": torch.randint(2, (1000, 100))}
Optimizer = torch.optim.Adagrad
"""
    needed = _train(setup, 100 * MB)[1]["needed"]
    assert _train(setup, needed)[0] <= needed


@pytest.mark.thorough
@linux_only
def test_frozen_weights_larger_than_the_limit(tmp_path):
    with torch.device("meta"):
        shapes = Tagger(width=1024, layers=13).state_dict()
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(
        {name: torch.full(each.shape, 0.01) for name, each in shapes.items()}, path
    )
    setup = f"""
import safetensors.torch
with torch.device("meta"):
    model = Tagger(width=1024, layers=13)
model.load_state_dict(safetensors.torch.load_file({str(path)!r}), assign=True)
for name, weight in model.named_parameters():
    weight.requires_grad_("norm" in name)
batch = text(0, 2, 8)
"""
    peak, result = _train(setup, 560 * MB)
    assert peak <= 560 * MB < path.stat().st_size
    assert "frozen weights on disk" in result["words"]
    path.unlink()


def test_a_loaders_workers_count_against_the_limit():
    script = """
import torch, snugfit.nn
from tests.nn.models import *
model, batch, held = perceptron(), pairs(rows=4), []
hold = lambda _: held.append(torch.ones(50_000_000))
loader = torch.utils.data.DataLoader([batch] * 9, None, num_workers=2, worker_init_fn=hold)
torch.set_num_threads(1)
plan = snugfit.nn.plan(model, torch.optim.SGD(model.parameters()), squared_loss, batch, "+350MB")
plan.step(batch)
next(batches := iter(loader)), next(batches)
try:
    plan.step(batch)
except snugfit.MemoryLimitError as error:
    print(error.needed - plan.predicted_peak)
"""
    assert 380 * MB < int(process.run(sys.executable, "-c", script).checked().stdout) < 550 * MB


@pytest.mark.thorough
@linux_only
def test_weights_leave_memory_after_a_trace_of_real_rows_has_failed():
    setup = """
import gc; gc.disable()
model, batch = Tagger(width=768, layers=8, words=500), text(0, 4, 64)
batch = {name: each.clamp(max=499) for name, each in batch.items()}
model.register_forward_pre_hook(lambda _, given: torch._check(given[0].shape[1] == 64))
"""
    needed = _train(setup, 100 * MB)[1]["needed"]
    peak, result = _train(setup, needed)
    assert "weights on disk" in result["words"]
    assert peak <= needed

import contextlib
import gc
import re
import runpy
import sys
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import snugfit.nn
from benchmarks import process
from snugfit.memory import heap
from snugfit.nn.watching.account import Account
from snugfit.nn.watching.keepers import Hunts
from tests.nn.comparing import ALL, forcing
from tests.platforms import glibc_only

SCRIPT = Path(__file__).with_name("faulty_loop.py")


def _findings(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
    with snugfit.nn.watch() as watch:
        runpy.run_path(str(SCRIPT))
    # The tests' own process has a heap with a history.
    return [each for each in watch.findings if each.kind != "fragmentation"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "evidence"),
    [
        ("sum", "leak", "(`total += loss`)"),
        pytest.param(
            "list",
            "leak",
            '(`history.append({"step": step, "output": output.detach()})`)',
            marks=glibc_only,
        ),
        ("loader", "slow loader", "(`for step, batch in enumerate(batches()):`)"),
        ("sizes", "odd sizes", "0.weight (250 × 256)"),
        ("operators", "small operators", "are in Sequential.1."),
    ],
)
def test_a_fault_is_found_and_its_mended_twin_is_left_alone(monkeypatch, fault, kind, evidence):
    (found,) = _findings(monkeypatch, fault)
    assert found.kind == kind
    assert evidence in found.evidence
    assert _findings(monkeypatch, fault, "mended") == []


@pytest.mark.parametrize(
    ("fault", "words", "status"),
    [
        ("fragmentation", "Fragmentation: Up to", 0),
        ("memory", "Out of memory: An allocation failed in step 4, in Sequential.", 1),
    ],
)
@pytest.mark.thorough
@glibc_only
def test_the_command_finds_faults_of_a_whole_process(tmp_path, fault, words, status):
    command, env = ["watch", "--report", tmp_path / "w.html", SCRIPT, fault], {"OMP_NUM_THREADS": 1}
    ran = process.snugfit(*command, env=env)
    assert (ran.status, ran.stderr.count("\n\n")) == (status, 1), ran.stderr
    assert words in ran.stderr
    assert words.split(": ")[1] in (tmp_path / "w.html").read_text()
    assert "No findings." in process.snugfit(*command, "mended", env=env).checked().stderr


def _small():
    torch.manual_seed(0)
    blocks = {
        name: nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout()) for name in ("<b>", "z")
    }
    model = nn.Sequential()
    for name, block in blocks.items():
        model.add_module(name, block)
    return model, torch.optim.Adam(model.parameters())


def _train(model, optimizer, steps, rows=512):
    for _ in range(steps):
        model(torch.ones(rows, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_it_counts_tensors_exactly_and_leaves_no_mark(tmp_path):
    backward, threads = torch.autograd.backward, set(threading.enumerate())
    _train(*(plain := _small()), 4)
    model, optimizer = _small()
    with snugfit.nn.watch(model, optimizer, report=tmp_path / "w.html") as watch:
        _train(model, optimizer, 4)
    torch.testing.assert_close(model.state_dict(), plain[0].state_dict(), rtol=0, atol=0)
    assert torch.autograd.backward is backward
    assert set(threading.enumerate()) <= threads
    assert not nn.modules.module._global_forward_hooks
    peak, weights = watch._final.probe.peak, 2 * 65 * 64 * 4
    assert peak.by_category["weights"] == weights
    assert peak.by_category["optimizer state"] == 2 * weights + 4 * 4
    assert peak.by_module["<b>"] == 3 * 512 * 64 * 4  # tanh's output, the mask and the result
    assert str(watch).startswith("4 steps in")
    assert "&lt;b&gt;" in (page := (tmp_path / "w.html").read_text())
    assert "<b>" not in page


@pytest.mark.slow
@glibc_only
def test_its_own_memory_does_not_grow():
    model, optimizer = _small()
    with snugfit.nn.watch(model, optimizer) as watch:
        _train(model, optimizer, 600, rows=1)
        gc.collect()
        before = sys.getallocatedblocks(), heap.used_and_free()[0]
        _train(model, optimizer, 1500, rows=1)
        gc.collect()
        assert sys.getallocatedblocks() - before[0] < 1000
        assert heap.used_and_free()[0] - before[1] < 200_000
    assert "leak" not in [each.kind for each in watch.findings]


PASSING_THE_LIMIT = """
import gc, sys
import torch, snugfit.nn
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Dropout())
optimizer = torch.optim.Adam(model.parameters())
size, count, every = map(int, sys.argv[1:4])
earlier = [b"x" * size for _ in range(count)]
lasting = earlier[::every]  # amid the rest, so that malloc keeps those when they are freed
if sys.argv[4:] == ["in Arrow"]:
    import pyarrow
    earlier = [pyarrow.array(earlier[k : k + 100]) for k in range(0, count, 100)]
elif sys.argv[4:]:
    earlier.append(earlier)
    gc.collect()  # which makes it old, so that only a full collection frees it
del earlier
with snugfit.nn.watch(model, optimizer, "+60MB") as watch:
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()  # as it does in time
    for rows in (150_000, 300_000):
        model(torch.ones(rows, 64)).sum().backward()
        optimizer.step()
        print(*[each.evidence for each in watch.findings if each.kind == "out of memory"])
        print("stepped", file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "earlier",
    [
        (50_000, 8000, 100),
        (50_000, 8000, 100, "in a cycle"),
        (50_000, 8000, 100, "in Arrow"),
        (520, 2_000_000, 2),
    ],
    ids=["freed memory", "garbage", "Arrow's pool", "a heap that is slow to measure"],
)
def test_passing_the_limit_is_said_at_once_and_blamed_on_that_step_alone(earlier):
    ran = process.run(sys.executable, "-c", PASSING_THE_LIMIT, *earlier).checked()
    assert "above the limit. Tensors held: " in ran.stderr.split("stepped")[0]
    first, second = ran.stdout.splitlines()
    assert first.startswith("Step 1 took")
    assert "activations" in first
    assert second == first
    peak, limit = map(int, re.search(r"held up to (\d+)MB of (\d+)MB", ran.stderr).groups())
    assert limit + 150 < peak <= ran.peak / 1e6 + 2  # the second step saves four tensors of 77MB


def test_scalars_and_ranges(tmp_path):
    model, optimizer = _small()
    with (
        torch.profiler.profile(acc_events=True) as profile,
        snugfit.nn.watch(model, optimizer, tensorboard=tmp_path, ranges=True),
    ):
        _train(model, optimizer, 3)
    counts = {each.key: each.count for each in profile.key_averages()}
    assert [counts[f"snugfit: {name}"] for name in ("forward", "backward", "optimizer", "z")] == [
        3
    ] * 4
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("seconds/backward")[0].value > 0


def test_unusual_loops_are_followed_and_not_disturbed():
    model, optimizer = _small()
    weights = dict(model.eval().named_parameters())
    per_row = torch.func.grad(lambda w, x: torch.func.functional_call(model, w, x).sum())
    with snugfit.nn.watch(model, optimizer) as watch:
        torch.func.vmap(per_row, (None, 0))(weights, torch.ones(2, 64))
        for _ in range(20):  # no step ends these
            model(torch.ones(64))
        assert torch._C._len_torch_dispatch_stack() == 0
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        _train(model, optimizer, 3)
    assert str(watch).startswith("3 steps in")


@pytest.mark.slow
def test_a_leak_once_an_epoch_with_two_optimizers():
    (model, optimizer), (other, its_own), outputs = _small(), _small(), []
    with snugfit.nn.watch() as watch:
        for _ in range(12):
            for _ in range(10):
                _train(model, optimizer, 1, rows=8)
                _train(other, its_own, 1, rows=8)
            for _ in range(5):
                outputs.append(model(torch.ones(512, 64)))
    assert str(watch).startswith("120 steps in")
    assert "(`outputs.append(model(torch.ones(512, 64)))`)" in watch.findings[0].evidence


def _evidence_of_a_leak(model, optimizer):
    outputs = []
    with snugfit.nn.watch() as watch:
        for step in range(16):
            _train(model, optimizer, 1)
            outputs.append(torch.ones(250_000))
            if step == 8:
                gc.collect()  # as Python may at any time
    return "".join(each.evidence for each in watch.findings if each.kind == "leak")


@pytest.mark.slow
@glibc_only
def test_garbage_from_before_the_loop_does_not_hide_a_leak():
    small, cycle = _small(), [torch.ones(5_000_000)]
    cycle.append(cycle)
    gc.collect()  # which makes it old, so that only a full collection frees it
    del cycle
    assert "(`outputs.append(torch.ones(250_000))`)" in _evidence_of_a_leak(*small)


@pytest.mark.slow
@glibc_only
def test_a_tensor_whose_graph_cannot_be_read_does_not_hide_a_leak():
    weight = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        views = [weight[k] for k in range(3)]
        weight += 1
    with pytest.raises(RuntimeError, match="view was created in no_grad"):
        _ = views[-1].grad_fn
    assert "(`outputs.append(torch.ones(250_000))`)" in _evidence_of_a_leak(*_small())


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "line"), [(240, "total += loss"), (250_000, "notes.append(")])
@glibc_only
def test_a_list_is_blamed_beside_a_joined_graph_only_if_it_leaks_more(kept, line):
    (model, optimizer), total, notes = _small(), 0, []
    with snugfit.nn.watch() as watch:
        for _ in range(24):
            (loss := model(torch.ones(8, 64)).sum()).backward()
            notes.append(torch.zeros(kept))
            optimizer.step()
            optimizer.zero_grad()
            total += loss
    (leak,) = (each for each in watch.findings if each.kind == "leak")
    assert line in leak.evidence


def test_a_dip_in_memory_does_not_put_the_blame_on_a_small_list():
    account, notes = Account(steps=8), [torch.zeros(1)] * 3
    account.growth = lambda: 1e6 if account.steps == 8 else 0.0
    hunts = Hunts(account)
    try:
        assert hunts.stepped()
        notes.append(torch.zeros(1))
        account.steps += 1
        hunts.stepped()
    finally:
        hunts.end()
    assert account.keeper is None


@pytest.mark.slow
def test_it_watches_a_plan():
    (model, optimizer), batch = _small(), torch.ones(8, 64)
    with (
        forcing(ALL),
        snugfit.nn.watch() as watch,
        snugfit.nn.plan(model, optimizer, lambda m, x: m(x).square().mean(), batch) as plan,
    ):
        for _ in range(3):
            plan.step(batch)
    assert str(watch).startswith("3 steps in")
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("by_hand", [False, True], ids=["backward", "grad"])
def test_steps_are_seen_when_a_recomputation_stops_early(capsys, by_hand):
    """A BaseException stops it, and for that PyTorch runs no forward hooks."""

    class Stop(BaseException):
        pass

    class Stopping(nn.Linear):
        def forward(self, inputs):
            raise Stop

    def recompute(_):
        with torch.enable_grad(), contextlib.suppress(Stop):
            stopping(None)

    model, stopping = nn.Linear(8, 8), Stopping(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with snugfit.nn.watch():
        for _ in range(3):
            (loss := model(torch.ones(8)).sum()).register_hook(recompute)
            if by_hand:
                (model.weight.grad,) = torch.autograd.grad(loss, model.weight)
            else:
                loss.backward()
            optimizer.step()
    assert "3 steps in" in "".join(capsys.readouterr())

"""A plan's conduct: what it leaves alone, when it plans again, and how it fails."""

import collections
import copy
import dataclasses
import gc
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import snugfit.nn
from snugfit import InputError, MemoryLimitError
from snugfit.nn.planner import Planner
from snugfit.nn.training.blocks import find_blocks
from tests.nn import comparing as c
from tests.nn.models import Tagger, pairs, perceptron, squared_loss, tagging_loss, text, transformer
from tests.platforms import linux_only, open_paths


def assert_plain(model, spill_dir):
    for module in model.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())
    maps = Path("/proc/self/maps").read_text() if sys.platform == "linux" else ""
    assert str(spill_dir) not in maps + "".join(map(str, open_paths()))
    assert not list(spill_dir.iterdir())


def test_with_room_to_spare_it_is_the_plain_step_to_the_bit():
    model, plain = Tagger(dropout=0.1), Tagger(dropout=0.1)
    with snugfit.nn.plan(
        model, torch.optim.AdamW(model.parameters()), tagging_loss, text()
    ) as plan:
        assert not c.kinds_of(plan)
        assert "The plain step fits" in str(plan)
        torch.manual_seed(0)
        plan.step(text())
    torch.manual_seed(0)
    c.plain_step(plain, torch.optim.AdamW(plain.parameters()), tagging_loss, text())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="closed"):
        plan.step(text())


@pytest.mark.slow
@pytest.mark.parametrize("middle", [nn.BatchNorm1d, lambda _: nn.Dropout()])
@pytest.mark.parametrize("traceable", [True, False])
def test_planning_leaves_everything_as_it_was(middle, traceable):
    model, scale = perceptron(middle), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW([*model.parameters(), scale])

    def loss_fn(model, batch):
        model.last = loss = squared_loss(
            model, (scale * batch[0], batch[1] + 0 * random.random() * np.random.rand())
        )
        return loss if traceable or loss > 0 else -loss

    def everything():
        gradients = [weight.grad for weight in (*model.parameters(), scale)]
        draws = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        return copy.deepcopy(
            [model.state_dict(), c.state_of(optimizer), gradients, draws, model.last.detach()]
        )

    c.plain_step(model, optimizer, loss_fn, pairs())
    before = everything()
    snugfit.nn.estimate(model, optimizer, loss_fn, pairs())
    with c.forcing(c.ALL), snugfit.nn.plan(model, optimizer, loss_fn, pairs()) as plan:
        torch.testing.assert_close(everything(), before, rtol=0, atol=0)
        assert ("could not be traced" not in str(plan)) == traceable


@dataclasses.dataclass(slots=True)
class Example:
    inputs: torch.Tensor
    targets: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda b: torch.stack(b, 1), lambda b: b.unbind(1)),
        (list, tuple),
        (lambda b: Example(*b), lambda b: (b.inputs, b.targets)),
        (
            lambda b: collections.UserDict(x=b[0], y={"y": b[1]}, name="a"),
            lambda b: (b["x"], b["y"]["y"]),
        ),
    ],
)
def test_batches_of_any_form_are_split(pack, unpack):
    plan = c.assert_same_steps(
        perceptron(), lambda m, b: squared_loss(m, unpack(b)), [pack(pairs())], c.rows(50)
    )
    assert c.rows_of(plan) == 50


@pytest.mark.slow
def test_it_plans_again_only_for_a_batch_that_is_far_from_any_before():
    shapes = [(6, 48), (6, 40), (5, 48), (6, 60), (7, 70), (6, 100), (6, 48), (1, 5), (6, 60)]
    with mock.patch.object(Planner, "decide", autospec=True, side_effect=Planner.decide) as decide:
        c.assert_same_steps(Tagger(), tagging_loss, [text(0, *each) for each in shapes], c.ALL)
    assert [call.args[1]["labels"].shape for call in decide.call_args_list] == [
        (6, 48),
        (6, 100),
        (1, 5),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_fault_inside_a_step_leaves_nothing_behind(fault, tmp_path):
    model, armed = Tagger(), []

    def fail(*_):
        if armed:
            raise OSError

    def loss_fn(model, batch):
        if fault == "forward":
            batch = batch | {"labels": batch["labels"] + 10**6 * len(armed)}
        loss = tagging_loss(model, batch)
        if fault == "backward":
            loss.register_hook(fail)
        return loss

    optimizer = c.SGD(model.parameters())
    with (
        c.forcing(c.UNSPLIT),
        snugfit.nn.plan(model, optimizer, loss_fn, text(), spill_dir=tmp_path) as plan,
    ):
        armed.append(True)
        with pytest.raises((OSError, IndexError, RuntimeError)):
            plan.step(text())
    gc.collect()
    assert_plain(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), Tagger().state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@linux_only
def test_after_close_all_is_in_memory_and_trains_plainly(tmp_path):
    model, plain = Tagger(), Tagger()
    ours, theirs = c.SGD(model.parameters()), c.SGD(plain.parameters())
    with (
        c.forcing(c.UNSPLIT),
        snugfit.nn.plan(model, ours, tagging_loss, text(), spill_dir=tmp_path) as plan,
    ):
        plan.step(text())
        assert str(tmp_path) in Path("/proc/self/maps").read_text()
        assert tagging_loss(copy.deepcopy(model), text()) == tagging_loss(model, text())
    assert_plain(model, tmp_path)
    c.plain_step(model, ours, tagging_loss, text())
    for _ in range(2):
        c.plain_step(plain, theirs, tagging_loss, text())
    assert c.distance(c.state_of(ours), c.state_of(theirs)) < 1e-5


def test_running_out_of_memory_applies_the_step_once():
    model = perceptron(lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.Dropout()))
    failures = [torch.OutOfMemoryError()]

    def fail(_):
        if failures:
            raise failures.pop()

    def loss_fn(ours, batch):
        loss = squared_loss(ours, batch)
        if ours is model and type(loss) is torch.Tensor and len(batch[0]) == 128:
            loss.register_hook(fail)
        return loss

    plan = c.assert_same_steps(model, loss_fn, [pairs(0), pairs(1)], c.CHECKPOINTED)
    assert not failures
    assert plan._stepper.decision.findings.unseen_bytes


@pytest.mark.slow
def test_a_refusal_has_the_breakdown_and_changes_nothing(tmp_path):
    model = Tagger()
    with pytest.raises(MemoryLimitError, match=r"(?s)Raise the limit to \d+MB.*activations"):
        snugfit.nn.plan(
            model, c.SGD(model.parameters()), tagging_loss, text(), "50MB", spill_dir=tmp_path
        )
    assert_plain(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"loss_fn": lambda m, b: m(b[0])}, r"one number, and returned shape \(128, 256\)"),
        ({"loss_fn": lambda m, b: None}, "returned NoneType"),
        ({"loss_fn": lambda m, b: squared_loss(m, b).detach()}, "requires a gradient"),
        ({"optimizer": c.SGD(perceptron().parameters())}, "none of the model's weights"),
        ({"optimizer": torch.optim.LBFGS(perceptron().parameters())}, "needs a closure"),
        ({"memory_limit": "lots"}, "not a size"),
        ({"device_memory_limit": "1GB"}, "on the CPU"),
        ({"precision": "half"}, "bfloat16"),
        ({"max_grad_norm": 0}, "positive"),
        ({"batch": pairs(rows=0)}, "no rows"),
        ({"batch": ["some", "text"]}, "no tensor"),
    ],
)
def test_bad_input(change, words):
    model = perceptron()
    good = {"optimizer": c.SGD(model.parameters()), "loss_fn": squared_loss, "batch": pairs()}
    with pytest.raises(InputError, match=words):
        snugfit.nn.plan(model, **good | change)


def test_a_fault_in_the_model_shows_as_it_would_plainly():
    model = perceptron()
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        snugfit.nn.plan(model, c.SGD(model.parameters()), squared_loss, pairs(width=7))


def test_blocks_are_found_from_the_module_tree():
    assert list(find_blocks(transformer("gpt2"))) == ["transformer.h.0", "transformer.h.1"]
    assert list(find_blocks(transformer("t5"))) == [
        f"{side}coder.block.{k}" for side in ("en", "de") for k in (0, 1)
    ]
    stages = [f"resnet.encoder.stages.{stage}.layers.{k}" for stage in (0, 1) for k in (0, 1)]
    assert list(find_blocks(transformer("resnet")))[1:5] == stages


def test_a_criterion_or_a_loader_in_the_wrong_place_is_explained():
    model, rows = torch.nn.Linear(2, 2), torch.ones(4, 2)
    parts = model, torch.optim.SGD(model.parameters())
    for call in (snugfit.nn.plan, snugfit.nn.estimate):
        with pytest.raises(snugfit.InputError, match="criterion"):
            call(*parts, torch.nn.CrossEntropyLoss(), rows)
        with pytest.raises(snugfit.InputError, match="not the loader"):
            call(*parts, lambda model, batch: model(batch).sum(), torch.utils.data.DataLoader(rows))

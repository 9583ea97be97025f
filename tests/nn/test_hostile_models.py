"""No technique changes the gradients, whatever the model does behind its loss."""

import errno
import re
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import snugfit.nn
from snugfit.memory import system
from snugfit.nn.devices.cpu import Cpu
from snugfit.nn.devices.hardware import Hardware
from snugfit.nn.planner import Planner
from snugfit.nn.techniques.registry import TECHNIQUES
from tests.helpers import thorough
from tests.nn import comparing as c
from tests.nn import hostile
from tests.nn.models import pairs, perceptron, squared_loss


def _plan(model, optimizer, batch, **options):
    return snugfit.nn.plan(model, optimizer, hostile.loss_fn, batch, same_masks=True, **options)


@pytest.fixture
def only_tensors_count(monkeypatch):
    """The limit is then on what the cost model prices, so that small models fill it."""
    usual = Hardware.of
    monkeypatch.setattr(
        Hardware, "of", lambda kind: usual(kind)._replace(runtime_bytes=0, margin=0)
    )
    for name in ("held", "peak", "share_of", "seems_over", "held_by_others"):
        monkeypatch.setattr(Cpu, name, lambda *_: 0)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(24), thorough(range(120))], ids=["few", "many"])
def test_random_models_get_the_plain_gradients_under_a_limit_below_their_peak(
    only_tensors_count, seeds
):
    def planned(model, optimizer, batch, share):
        peak = snugfit.nn.estimate(model, optimizer, hostile.loss_fn, batch).peak
        return _plan(model, optimizer, batch, memory_limit=int(share * peak))

    assert hostile.try_random_models(seeds, planned).keys() == set(TECHNIQUES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "dropped", "words"),
    [
        ("auxiliary_loss", c.MicroBatches, "Attach adds a gradient of its own"),
        ("clipped_backward", c.MicroBatches, "the gradient of .* was off by"),
        ("centred_backward", c.MicroBatches, "the gradient of .* was off by"),
        ("straight_through_mean", c.MicroBatches, "the gradient of .* was off by"),
        ("tensor_hook", c.MicroBatches, "a hook on a gradient"),
        ("weight_hook", c.MicroBatches, "a hook on a gradient"),
        ("module_hook", c.MicroBatches, "a hook on a gradient"),
        ("counter", c.MicroBatches, "counts its calls"),
        ("branch", c.MicroBatches, "depends on values that it computes"),
        ("python_random", c.MicroBatches, "other dropout masks"),
        ("hidden_context", c.Checkpointing, r"blocks.\d computed something else"),
        *((each, None, "") for each in (*hostile.HARMLESS[1:], *hostile.IN_THE_MODEL[:-1])),
    ],
)
def test_only_the_technique_that_fails_is_dropped_and_the_plan_says_why(part, dropped, words):
    techniques = c.SPLIT | c.CHUNKED | c.CHECKPOINTED | c.GRADIENTS_AWAY
    with c.forcing(techniques):
        plan = hostile.compare([part], _plan)
    assert c.kinds_of(plan) == techniques.keys() - {dropped}, plan
    assert not dropped or re.search(f"{dropped.name}: not used, as .*{words}", str(plan)), plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "dropped", "is_used_at_first"),
    [
        ("hidden_context", c.Checkpointing, True),
        ("later_auxiliary_loss", c.MicroBatches, True),
        ("tensor_hook", c.MicroBatches, True),
        ("later_mixup", c.MicroBatches, True),
        ("later_noise", c.MicroBatches, True),
        ("auxiliary_loss", c.MicroBatches, False),
    ],
)
def test_what_begins_in_a_later_step_drops_its_technique(part, dropped, is_used_at_first):
    at_first = []

    def planned(*given):
        at_first.extend(c.kinds_of(plan := _plan(*given)))
        return plan

    with c.forcing(c.ALL):
        plan = hostile.compare([part, "nothing"], planned, strengths=(0.0, 1.0, 1.0))
    assert (dropped in at_first, dropped in c.kinds_of(plan)) == (is_used_at_first, False)


@pytest.mark.parametrize("part", ["python_random", "later_noise"])
def test_a_draw_for_the_whole_batch_is_not_made_for_each_part(part):
    def planned(model, optimizer, batch):
        return snugfit.nn.plan(model, optimizer, hostile.loss_fn, batch)

    with c.forcing(c.SPLIT):
        assert "a random draw is for the whole batch" in str(hostile.compare([part], planned))


@pytest.mark.slow
def test_a_pass_that_changes_harmlessly_is_tried_once_more_and_stays_split():
    def loss_fn(model, batch):
        return squared_loss(model, (batch[0].tanh().tanh() if batch[2] else batch[0], batch[1]))

    batches = [(*pairs(rows=6), later) for later in (False, False, True, False, True)]
    with mock.patch.object(Planner, "decide", autospec=True, side_effect=Planner.decide) as decide:
        plan = c.assert_same_steps(perceptron(), loss_fn, batches, c.ALL)
    assert (c.rows_of(plan), decide.call_count) == (3, 2)


@pytest.mark.slow
def test_a_step_that_starts_again_counts_its_batch_once():
    with c.forcing(c.UNSPLIT):
        parts = ["hidden_context", "counter", "batch_norm"]
        plan = hostile.compare(parts, _plan, strengths=(0.0, 1.0, 1.0))
    assert "computed something else" in str(plan)


@pytest.mark.slow
def test_an_error_that_only_a_technique_causes_drops_it_and_the_users_own_is_raised():
    def loss_fn(model, batch):
        if batch[2] == "wrong":
            raise KeyError("the user's own")
        if batch[2] == "pairs":
            assert len(batch[0]) % 2 == 0
        return squared_loss(model, batch)

    plain, model, batch = perceptron(), perceptron(), pairs(rows=6)
    theirs, ours = c.SGD(plain.parameters()), c.SGD(model.parameters())
    with c.forcing(c.ALL), snugfit.nn.plan(model, ours, loss_fn, (*batch, "")) as plan:
        with pytest.raises(KeyError, match="user's own"):
            plan.step((*batch, "wrong"))
        for kind, rows in (("", 3), ("pairs", 6)):
            plan.step((*batch, kind))
            c.plain_step(plain, theirs, squared_loss, batch)
            assert c.rows_of(plan) == rows
    assert "AssertionError" in str(plan)
    assert c.distance(c.state_of(ours), c.state_of(theirs)) < 1e-5


@pytest.mark.parametrize(
    ("call", "dropped"), [("write_at", c.ActivationOffload), ("allocate_on_disk", c.StateOffload)]
)
def test_a_disk_that_fills_up_drops_what_it_has_no_room_for(tmp_path, call, dropped):
    full = mock.patch.object(system, call, side_effect=OSError(errno.ENOSPC, "No space left"))

    def planned(*given):
        plan = _plan(*given, spill_dir=tmp_path)
        full.start()
        return plan

    try:
        with c.forcing(c.OFFLOADED | c.STATE_AWAY):
            plan = hostile.compare(["nothing"], planned)
    finally:
        full.stop()
    assert f"{dropped.name}: not used, as writing to {tmp_path} failed" in str(plan)


@pytest.mark.slow
def test_a_step_with_no_plan_left_is_refused_and_the_next_may_work(only_tensors_count):
    model = hostile.Model(["hidden_context", "batch_mean", "hidden_context"])
    batch = hostile.batch_of(0, 32)
    optimizer, step = c.SGD(model.parameters()), partial(hostile.gradients, model)
    for block in model.blocks:
        block.strength = 0
    limit = snugfit.nn.estimate(model, optimizer, hostile.loss_fn, batch).peak
    with (
        mock.patch("snugfit.nn.devices.disk.Disk.free_bytes", lambda _: 0),
        _plan(model, optimizer, batch, memory_limit=limit * 3 // 4) as plan,
    ):
        with pytest.raises(snugfit.MemoryLimitError, match="Checkpointing: not used"):
            step(optimizer, plan.step, [batch], [1.0])
        assert not optimizer.state
        assert step(optimizer, plan.step, [batch], [0.0])


LOG = {"losses": [], "tokens": 0}


@pytest.mark.parametrize("is_traceable", [True, False])
def test_planning_leaves_nothing_in_what_the_loss_function_can_reach(is_traceable):
    class Logger:
        steps = 0

        def __init__(self):
            self.rows, self.total, self.bank = [], torch.zeros(()), torch.zeros(2**17)

    logger, model, last = Logger(), perceptron(), None

    def loss_fn(model, batch):
        nonlocal last
        last = loss = squared_loss(model, batch)
        logger.rows.append({"loss": loss.item()})
        logger.total += loss.detach()
        logger.bank[:256] = batch[0][0]
        LOG["losses"].append(loss.item())
        LOG["tokens"] += batch[0].numel()
        Logger.steps += len(batch[0])
        assert is_traceable or not loss.isnan()
        return loss

    with (
        c.forcing(c.ALL),
        snugfit.nn.plan(model, c.SGD(model.parameters()), loss_fn, pairs()) as plan,
    ):
        assert ("could not be traced" not in str(plan), c.rows_of(plan)) == (is_traceable, 128)
    assert (logger.rows, Logger.steps, last, LOG) == ([], 0, None, {"losses": [], "tokens": 0})
    assert type(logger.total) is torch.Tensor
    assert not (logger.total or logger.bank.any())


def test_a_hook_that_steps_an_optimizer_does_so_once_and_not_in_a_trial():
    def hooked(model):
        def update(weight):
            weight.data -= weight.grad
            weight.grad = None

        model[0][0].weight.register_post_accumulate_grad_hook(update)
        return model, c.SGD(model.parameters())

    (plain, theirs), (model, ours) = hooked(perceptron()), hooked(perceptron())
    with c.forcing(c.ALL), snugfit.nn.plan(model, ours, squared_loss, pairs()) as plan:
        plan.step(pairs())
    c.plain_step(plain, theirs, squared_loss, pairs())
    assert c.checkpointed_blocks(plan)
    assert c.distance(list(model.parameters()), list(plain.parameters())) < 1e-6


def test_a_hook_that_the_optimizer_gets_later_sees_the_gradients():
    def clip(optimizer, *_):
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1e-3)

    plain, model = perceptron(), perceptron()
    theirs, ours = c.SGD(plain.parameters()), c.SGD(model.parameters())
    with c.forcing(c.STATE_AWAY), snugfit.nn.plan(model, ours, squared_loss, pairs()) as plan:
        for step in range(2):
            plan.step(pairs())
            c.plain_step(plain, theirs, squared_loss, pairs())
            for each in (ours, theirs)[: 2 * (step == 0)]:
                each.register_step_pre_hook(clip)
        with pytest.raises(snugfit.InputError) as refusal:
            plan.step(pairs(rows=0))
    assert not hasattr(refusal.value, "__notes__"), "no weight has changed"
    assert c.distance(c.state_of(ours), c.state_of(theirs)) < 1e-5


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_tensor_is_not_written_to(tmp_path):
    np.save(tmp_path / "scales.npy", np.ones(256, np.float32))
    scales = torch.from_numpy(np.load(tmp_path / "scales.npy", mmap_mode="r"))

    def loss_fn(model, batch):
        return squared_loss(model, (scales * batch[0], batch[1]))

    assert c.rows_of(c.assert_same_steps(perceptron(), loss_fn, [pairs(rows=6)], c.ALL)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_a_loss_function_that_keeps_a_result_sees_each_batch_once(first):
    kept, batches = [], [(*pairs(seed, 6), seed) for seed in range(3)]

    def loss_fn(model, batch):
        loss = squared_loss(model, batch)
        kept.extend([loss.item()] * (batch[2] >= first))
        return loss

    model = perceptron()
    with (
        c.forcing(c.ALL),
        snugfit.nn.plan(model, c.SGD(model.parameters()), loss_fn, batches[0]) as plan,
    ):
        losses = [plan.step(each).item() for each in batches]
    assert kept == losses[first:]

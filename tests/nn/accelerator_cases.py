"""The planner on an accelerator: a GPU if there is one, and else a simulated device.

Registering that device cannot be undone, so `test_accelerator.py` runs these in another process.
"""

import copy
import gc
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import prune

import snugfit.nn
from snugfit.nn.tracing.operators import OperatorCall
from snugfit.nn.training.batches import moved
from tests.nn import comparing as c
from tests.nn import hostile
from tests.nn.models import Tagger, own_loss, pairs, perceptron, squared_loss, tagging_loss, text

IS_REAL = torch.cuda.is_available()
if not IS_REAL:
    from tests.nn import simulated_device
DEVICE = torch.device("cuda:0" if IS_REAL else "sim:0")
MODULE, MB = torch.get_device_module(DEVICE), 10**6
WIDTH = 1024 if IS_REAL else 192  # CUDA's allocator has a coarse grain
ADAM = partial(torch.optim.AdamW, lr=1e-3, eps=1e-4)  # a smaller eps would magnify rounding
simulated = pytest.mark.skipif(IS_REAL, reason="it counts single bytes")


@contextmanager
def capacity(size):
    """The device has so much beside what it holds now. Yields the sum."""
    gc.collect()
    if IS_REAL:
        snugfit.nn.devices.accelerator.Accelerator(DEVICE, "auto", 0).held()
        total = torch.cuda.memory_reserved() + size
        torch.cuda.set_per_process_memory_fraction(total / torch.cuda.mem_get_info()[1])
        torch.cuda.reset_peak_memory_stats()
    else:
        memory = simulated_device.memory
        memory.capacity, memory.peak = (total := memory.live + size), memory.live
    try:
        yield total
    finally:
        if IS_REAL:
            torch.cuda.set_per_process_memory_fraction(1.0)
        else:
            memory.capacity = 10**12


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(vocab_size=500, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config)


def tokens(seed):
    ids = torch.randint(1, 500, (4, 24), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.where(ids % 7 > 0, -100)}


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def assert_alike(ours, theirs):
    """Each is a model and its optimizer."""
    assert c.distance(list(ours[0].parameters()), list(theirs[0].parameters())) < 1e-5
    assert c.distance(c.state_of(ours[1]), c.state_of(theirs[1])) < 1e-3


def with_optimizer(model, make=ADAM):
    return model, make(model.parameters())


def trained_plainly(model, loss_fn, batches, make=ADAM, **options):
    parts = with_optimizer(model, make)
    for batch in batches:
        c.plain_step(*parts, loss_fn, batch, **options)
    return parts


class Unknown(torch.optim.AdamW):
    pass


@pytest.mark.parametrize("make", [ADAM, partial(Unknown, eps=1e-4)], ids=["sliced", "whole"])
def test_weights_of_twice_the_capacity_train_save_resume_and_close(tmp_path, make):
    batches, options = list(map(tokens, range(4))), {"device": DEVICE, "max_grad_norm": 0.1}
    plain = trained_plainly(llama(), own_loss, batches, make, max_grad_norm=0.1)
    with capacity(weight_bytes(plain[0]) // 2):
        for own in (batches[:2], batches[2:]):
            parts = with_optimizer(llama(), make)
            with snugfit.nn.plan(*parts, own_loss, own[0], **options) as plan:
                if (tmp_path / "saved").exists():
                    for part, state in zip(parts, torch.load(tmp_path / "saved"), strict=True):
                        part.load_state_dict(state)
                for batch in own:
                    plan.step(batch)
                states = [part.state_dict() for part in parts]
                torch.save(moved(states, torch.device("cpu")), tmp_path / "saved")
                with torch.no_grad():
                    loss = own_loss(parts[0], batches[0])
    assert "weights in host memory, brought in as they are used, and updated there" in str(plan)
    assert {each.device.type for each in (*parts[0].parameters(), *c.state_of(parts[1]))} == {"cpu"}
    assert_alike(parts, plain)
    assert loss == pytest.approx(own_loss(plain[0], batches[0]).item(), rel=1e-4)
    c.plain_step(*parts, own_loss, batches[0])


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_trainer_on_the_cpu_trains_and_evaluates_on_a_small_device(tmp_path, accumulation):
    rows = [{"input_ids": row, "labels": row} for k in range(6) for row in tokens(k)["input_ids"]]

    def logs(limited, resume=None):
        every = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 2}
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=accumulation,
            use_cpu=True,
            adam_epsilon=1e-4,
            **every,
        )
        trainer = transformers.Trainer(llama(), arguments, None, rows, rows[:2])
        with capacity(weight_bytes(trainer.model) // 2):
            (snugfit.nn.limit(trainer, device=DEVICE) if limited else trainer).train(resume)
        keys = "loss", "grad_norm", "eval_loss"
        return [each[key] for each in trainer.state.log_history for key in keys if key in each]

    plain = logs(False)
    assert logs(True) == pytest.approx(plain, rel=1e-4)
    assert logs(True, str(tmp_path / "checkpoint-2")) == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "OFFLOADED",
        "GRADIENTS_AWAY",
        "STATE_AWAY",
        "STREAMED",
        "UNSPLIT",
        "ALL",
        "SELECTIVE",
        "STREAMED_TILES",
    ],
)
def test_each_technique(name):
    techniques = getattr(c, name)
    model = Tagger(0.0 if any(each.splits_batch for each in techniques) else 0.2).to(DEVICE)
    batches = [moved(text(seed), DEVICE) for seed in (0, 1)]
    plan = c.assert_same_steps(model, tagging_loss, batches, techniques)
    assert c.kinds_of(plan) == techniques.keys(), plan
    assert {each.device for each in model.parameters()} == {DEVICE}


def test_offloaded_state_loads_and_closes_on_a_device_that_has_no_room_for_it():
    batches, model = [moved(tokens(seed), DEVICE) for seed in range(3)], llama().to(DEVICE)
    plain = trained_plainly(llama(), own_loss, map(tokens, range(3)))
    parts = with_optimizer(model)
    with (
        capacity(weight_bytes(model) * 5 // 4),
        c.forcing(c.STATE_AWAY | c.GRADIENTS_AWAY),
        snugfit.nn.plan(*parts, own_loss, batches[0]) as plan,
    ):
        for batch in batches:
            plan.step(batch)
            parts[1].load_state_dict(copy.deepcopy(parts[1].state_dict()))
    assert {each.device for each in model.parameters()} == {DEVICE}
    assert {each.device.type for each in c.state_of(parts[1])} == {"cpu", DEVICE.type}
    assert not (IS_REAL and any(each.is_pinned() for each in c.state_of(parts[1])))
    assert_alike(parts, plain)


@pytest.mark.parametrize("when", ["before the step", "before the update", "in the update"])
def test_memory_that_goes_missing_starts_the_step_again(when):
    model, batches, ballast = llama().to(DEVICE), list(map(tokens, range(2))), []
    plain, parts, size = (
        trained_plainly(llama(), own_loss, batches),
        with_optimizer(model),
        weight_bytes(model),
    )

    def take(*_):
        if not ballast:
            ballast.append(torch.empty(4 * size, dtype=torch.uint8, device=DEVICE))

    with capacity(6 * size), snugfit.nn.plan(*parts, own_loss, moved(batches[0], DEVICE)) as plan:
        assert "The plain step fits" in str(plan)
        if when == "before the step":
            take()
        for batch in batches:
            name = "reserve" if when == "before the update" else "update_slices"
            own = getattr(plan._runner, name)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(plan._runner, name, lambda own=own: (take(), own()))
                plan.step(moved(batch, DEVICE))
        assert c.kinds_of(plan)
        assert not plan._stepper.decision.findings.unseen_bytes, "the ballast was counted twice"
    assert_alike(parts, plain)


def test_memory_that_no_trace_shows_makes_the_plan_smaller():
    model, batch = perceptron(width=4 * WIDTH).to(DEVICE), pairs(rows=4096, width=4 * WIDTH)
    plain = trained_plainly(perceptron(width=4 * WIDTH), squared_loss, [batch], c.SGD)
    parts, batch = with_optimizer(model, c.SGD), moved(batch, DEVICE)
    peak = snugfit.nn.estimate(*parts, squared_loss, batch).peak

    def loss_fn(model, batch):
        loss = squared_loss(model, batch)
        if type(loss) is torch.Tensor:  # as a kernel's workspace is
            torch.empty(peak * 7 // 5, dtype=torch.uint8, device=DEVICE)
        return loss

    with capacity(2 * peak), snugfit.nn.plan(*parts, loss_fn, batch) as plan:
        assert "The plain step fits" in str(plan)
        plan.step(batch)
        assert c.kinds_of(plan)
    assert_alike(parts, plain)


@pytest.mark.parametrize(("start", "share"), [("cpu", 0), ("cpu", 0.1), (DEVICE, 0.9)])
def test_each_limit_that_a_refusal_names_works(start, share):
    def steps(limit):
        parts = with_optimizer(llama().to(start))
        options = {"device": DEVICE, "device_memory_limit": limit}
        with snugfit.nn.plan(*parts, own_loss, moved(tokens(0), start), **options) as plan:
            for seed in range(2):
                plan.step(moved(tokens(seed), start))

    with capacity(0) as held:
        limit = held + int(share * weight_bytes(llama()))
    try:
        steps(limit)
    except snugfit.MemoryLimitError as error:
        advised = int(re.search(r"Raise the limit to (\d+)MB", str(error))[1]) * MB
        assert limit < error.needed <= advised
        limit = error.needed
    else:
        pytest.fail("it was not refused")
    with capacity(100_000 * MB if not IS_REAL else 20_000 * MB):
        steps(limit)
        assert MODULE.max_memory_reserved(DEVICE) <= limit


@simulated
def test_a_device_that_has_less_than_the_limit_is_not_met_with_advice_to_raise_that():
    with capacity(MB), pytest.raises(snugfit.MemoryLimitError, match="The device has only"):
        options = {"device": DEVICE, "device_memory_limit": "1GB"}
        snugfit.nn.plan(*with_optimizer(llama()), own_loss, tokens(0), **options)


def test_memory_limit_alone_warns_and_still_bounds_the_host():
    parts = *with_optimizer(llama().to(DEVICE)), own_loss, moved(tokens(0), DEVICE)
    with pytest.warns(UserWarning, match="memory_limit bounds only the host"):
        snugfit.nn.plan(*parts, "100GB").close()
    limit = f"+{weight_bytes(parts[0]) + 50 * MB * IS_REAL}"
    snugfit.nn.plan(*parts, "+20GB", device_memory_limit=limit).close()
    with pytest.raises(snugfit.MemoryLimitError, match="A higher memory_limit"):
        snugfit.nn.plan(*parts, "+1MB", device_memory_limit=limit)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = perceptron()

    def forward(self, x):
        weight = self.layers[1][0].weight
        x = x + torch.ones(256, device=next(self.parameters()).device)
        x = self.layers(x.to(weight.device).type_as(weight))
        return F.linear(x, weight.T)


def test_a_parent_sees_its_childrens_streamed_weights_on_the_device():
    batches = [moved(pairs(seed), DEVICE) for seed in (0, 1)]
    plan = c.assert_same_steps(Parent().to(DEVICE), squared_loss, batches, c.STREAMED)
    assert c.WeightStreaming in c.kinds_of(plan)


@pytest.mark.parametrize(
    "pick", [F.cross_entropy, lambda x, k: x[k, 0].mean(), lambda x, k: x.gather(0, k[None]).mean()]
)
def test_a_trial_sends_no_index_that_is_out_of_range_to_the_device(monkeypatch, pick):
    def loss_fn(model, batch):
        return pick(model(batch[0]) @ batch[1].T, batch[2])

    refused, check = [], OperatorCall.check_indices

    def noting(call):
        try:
            check(call)
        except IndexError:
            refused.append(call.name)
            raise

    monkeypatch.setattr(OperatorCall, "check_indices", noting)
    batch = moved((*pairs(), torch.arange(128).flip(0)), DEVICE)
    plan = c.assert_same_steps(perceptron().to(DEVICE), loss_fn, [batch], c.CHECKPOINTED)
    assert refused
    assert c.checkpointed_blocks(plan)


def test_a_streamed_weight_can_be_pruned_between_steps():
    plain, parts = with_optimizer(perceptron()), with_optimizer(perceptron())
    with (
        c.forcing(c.STREAMED),
        snugfit.nn.plan(*parts, squared_loss, pairs(), device=DEVICE) as plan,
    ):
        for _ in range(2):
            plan.step(pairs())
            c.plain_step(*plain, squared_loss, pairs())
            for model, _ in (plain, parts) if not prune.is_pruned(plain[0]) else ():
                prune.custom_from_mask(model[0][0], "weight", torch.eye(256))
    assert c.distance(c.state_of(parts[1]), c.state_of(plain[1])) < 1e-3


def test_a_recurrent_layer_with_dropout_is_not_run_again():
    class Recurrent(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.inner = nn.RNN(width, width, 2, dropout=0.5, batch_first=True)

        def forward(self, x):
            return self.inner(x)[0]

    model = nn.Sequential(Recurrent(256), *perceptron()).to(DEVICE)
    batch = moved(tuple(each.view(16, 8, 256) for each in pairs()), DEVICE)
    with (
        c.forcing(c.CHECKPOINTED),
        snugfit.nn.plan(*with_optimizer(model), squared_loss, batch) as plan,
    ):
        plan.step(batch)
    assert c.checkpointed_blocks(plan) == {1, 2, 3}


@simulated
def test_a_backward_pass_that_fails_leaves_nothing_on_the_device():
    def planned(model, optimizer, batch):
        return snugfit.nn.plan(model, optimizer, hostile.loss_fn, batch, device=DEVICE)

    gc.collect()
    before = simulated_device.memory.live
    with c.forcing(c.ALL):
        words = str(hostile.compare(["hidden_context"], planned, 8, DEVICE, (0.0, 1.0)))
    gc.collect()
    assert ("computed something else" in words, simulated_device.memory.live) == (True, before)


@simulated
def test_random_models_get_the_plain_gradients_under_a_limit_below_their_peak():
    def planned(model, optimizer, batch, share):
        memory = simulated_device.memory
        gc.collect()
        limit = memory.live + int(share * (memory.peak - memory.live))  # of the plain steps
        memory.peak, options = 0, {"device": DEVICE, "device_memory_limit": limit}
        return snugfit.nn.plan(model, optimizer, hostile.loss_fn, batch, same_masks=True, **options)

    simulated_device.memory.peak = 0
    used = hostile.try_random_models(range(200, 224), planned, DEVICE)
    # Streaming takes the gradients and the state along, so the search seldom needs the others.
    assert used.keys() >= {*c.SPLIT, *c.CHUNKED, *c.CHECKPOINTED, *c.OFFLOADED, c.WeightStreaming}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cpu"}, "Leave the model on the CPU"),
        ({"device": "gpu"}, "cannot use the device"),
    ],
)
def test_a_wrong_device_is_refused(options, words):
    with pytest.raises(snugfit.InputError, match=words):
        snugfit.nn.plan(*with_optimizer(perceptron().to(DEVICE)), squared_loss, pairs(), **options)

"""A loop of one's own, after `limit(model, optimizer=...)`, against the same loop without it."""

import copy
import gc
import io
import json
import re
import sys
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import snugfit.nn
from benchmarks import process
from benchmarks.fine_tunes import FineTune
from snugfit.memory.limits import parse_size
from snugfit.nn.search.constraints import StepBudget
from snugfit.nn.trainers.earlier_calls import EarlierCalls
from tests.helpers import thorough
from tests.nn import comparing as c
from tests.nn import hostile
from tests.nn.models import Tagger, pairs, perceptron, text, transformer
from tests.nn.test_tiling import Block, Tower, _pairs, in_batch_negatives

HOSTED = c.CHUNKED | c.CHECKPOINTED | c.OFFLOADED | c.STATE_AWAY | c.STREAMED | c.TRIMMED


def assert_same_loop(make_model, loop, techniques, make_optimizer=c.SGD, tolerance=1e-5):
    """`loop(model, optimizer)` yields what it sees."""

    def run(is_limited):
        torch.manual_seed(0)
        model = make_model()
        optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad])
        with c.forcing(techniques) if techniques and is_limited else nullcontext():
            if is_limited:
                assert snugfit.nn.limit(model, optimizer=optimizer) is model
            seen = [torch.as_tensor(each).detach().clone() for each in loop(model, optimizer)]
        return [*seen, *model.parameters(), *c.state_of(optimizer)]

    for ours, theirs in zip(run(True), run(False), strict=True):
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm() + 1e-7


def _usual_loop(model, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for number in range(4):
        output = model(**text(number))
        (output.loss / 2).backward()
        yield output.loss
        if number % 2:
            yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            yield model.lm_head.weight.grad
            scheduler.step()
            optimizer.zero_grad()
    yield output.logits  # of the weights before the update


@pytest.mark.slow
@pytest.mark.parametrize("techniques", [None, HOSTED, thorough(HOSTED | c.TOKEN_TILES)])
def test_accumulation_clipping_a_scheduler_and_the_outputs(capsys, techniques):
    assert_same_loop(lambda: transformer("gpt2"), _usual_loop, techniques)
    words = "the cross entropy in chunks" if techniques else "The plain step fits"
    assert capsys.readouterr().err.count(words) == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, logits):
        return 2 * logits

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def _cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_of",
    [
        _cross_entropy,
        lambda logits, labels: _cross_entropy(logits / 2, labels) + logits.square().mean(),
        lambda logits, labels: _cross_entropy(Doubled.apply(logits), labels),
    ],
    ids=["cross entropy", "more", "custom function"],
)
def test_a_loss_that_is_taken_outside_the_model_runs_once_for_each_batch(loss_of):
    def loop(model, optimizer):
        for batch in map(text, range(2)):
            optimizer.zero_grad()
            (loss := loss_of(logits := model(batch["input_ids"]), batch["labels"])).backward()
            optimizer.step()
            yield from (loss, logits.detach().amax(-1))

    assert_same_loop(Tagger, loop, HOSTED)


@pytest.mark.slow
def test_a_loss_that_is_a_module_is_taken_in_chunks(capsys):
    class WithLoss(nn.ModuleList):
        def forward(self, input_ids, labels, **_):
            return self[1](self[0](input_ids).flatten(0, 1), labels.flatten())

    def loop(model, optimizer):
        (loss := model(**text())).backward()
        optimizer.step()
        yield loss

    assert_same_loop(lambda: WithLoss([Tagger(), nn.CrossEntropyLoss()]), loop, c.CHUNKED)
    assert "the cross entropy in chunks" in capsys.readouterr().err


@pytest.mark.slow
def test_a_call_inside_the_loops_own_checkpoint():
    def loop(model, optimizer):
        inputs, targets = pairs()
        for part in model:
            inputs = checkpoint(lambda x, f=part: f(x).sin(), inputs, use_reentrant=False)
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        yield inputs

    assert_same_loop(perceptron, loop, HOSTED)


@pytest.mark.slow
def test_an_accuracy_leaves_the_loss_in_chunks():
    def loop(model, optimizer):
        for batch in map(text, range(2)):
            logits = model(batch["input_ids"])
            yield logits[:, 1:].argmax(-1)
            _cross_entropy(logits, batch["labels"]).backward()
            optimizer.step()
        assert ("Lazy" in type(logits).__name__) == ("_compiled_call_impl" in vars(model))

    assert_same_loop(Tagger, loop, c.CHUNKED)


@pytest.mark.slow
def test_two_backward_passes_and_a_gradient_penalty():
    def loop(model, optimizer):
        inputs = pairs()[0].requires_grad_()
        loss = F.cross_entropy(model(inputs), torch.arange(len(inputs)))
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
        (loss + 1e3 * slope.square().sum()).backward()
        optimizer.step()
        yield inputs.grad

    assert_same_loop(lambda: nn.Sequential(perceptron(), nn.Linear(256, 300)), loop, HOSTED)


@pytest.mark.parametrize("techniques", [c.CACHED, HOSTED])
def test_two_calls_before_one_backward_pass(techniques):
    def loop(model, optimizer):
        for rows in (8, 11):
            optimizer.zero_grad()
            (loss := in_batch_negatives(model, _pairs(rows))).backward()
            optimizer.step()
            yield loss

    assert_same_loop(Tower, loop, techniques)


def test_a_call_without_gradients_inside_the_loss_may_branch():
    class Teacher(nn.Sequential):
        def forward(self, x):
            x = super().forward(x)
            return x if self.training else torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    def loop(model, optimizer):
        found = model.train()(inputs := pairs()[0])
        with torch.no_grad():
            yield (wanted := model.eval()(inputs))
        F.mse_loss(found, wanted).backward()
        optimizer.step()

    assert_same_loop(lambda: Teacher(*perceptron()), loop, c.TRIMMED)


@pytest.mark.slow
def test_an_optimizer_is_freed_with_its_trainer(tmp_path):
    tune = FineTune("sft", tmp_path, rows=2, tokens=16, small=True)
    snugfit.nn.limit(tune.target).train()
    model, optimizer = tune.target.model, weakref.ref(tune.target.optimizer.optimizer)
    tune.target.accelerator.free_memory()
    del tune
    gc.collect()
    assert model and optimizer() is None


_SIX_CALLS = """
import torch, snugfit.nn
model = torch.nn.Sequential(torch.nn.Linear(8, 1000), torch.nn.Tanh())
snugfit.nn.limit(model, "+2GB", optimizer=torch.optim.SGD(model.parameters()))
sum(model(torch.ones(25_000, 8)).sum() for _ in range(6)).backward()  # each saves 100MB
"""


@pytest.mark.slow
def test_the_predicted_peak_counts_what_earlier_calls_have_saved():
    ran = process.run(sys.executable, "-c", _SIX_CALLS).checked()
    first, *_, last = re.findall(r"Predicted peak: (\S+)", ran.stderr)
    assert parse_size(last, "") - parse_size(first, "") == pytest.approx(500e6, abs=110e6)


_TWO_CALLS = """
import json, sys, torch, snugfit.nn
from torch import nn
from snugfit.nn.devices.disk import Disk
torch.set_num_threads(1)
torch.manual_seed(0)
blocks = (nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16)) for _ in range(8))
optimizer = torch.optim.SGD((model := nn.Sequential(*blocks)).parameters(), 0.1)
limit = snugfit.memory.meter.resident() + int(sys.argv[1])
snugfit.nn.limit(model, limit, optimizer=optimizer)
stash, written, losses = Disk.stash, [], []
Disk.stash = lambda disk, data: written.append(step) or stash(disk, data)
for step in range(3):
    optimizer.zero_grad()
    (loss := (model(torch.randn(6000, 16)) * model(torch.randn(6000, 16))).mean()).backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps([limit, sorted(set(written)), losses]))
"""


@pytest.mark.thorough
def test_calls_that_did_not_fit_side_by_side_are_planned_together_from_the_next_step():
    """Each saves 400MB, and it is cheaper to recompute that than to write it."""
    runs = [process.run(sys.executable, "-c", _TWO_CALLS, x * 10**6).checked() for x in (800, 4000)]
    (limit, steps_that_wrote, losses), (*_, expected) = (json.loads(x.stdout) for x in runs)
    assert runs[0].peak <= limit < runs[1].peak
    assert steps_that_wrote == [0]
    assert "It leaves room for 2 such calls" in runs[0].stderr
    assert losses == pytest.approx(expected, rel=1e-5)


def test_accumulated_batches_are_not_calls_before_one_backward_pass():
    stashes = mock.Mock(evict=lambda _: setattr(stashes.kept_bytes, "return_value", 0))
    decision = mock.Mock(room=0, budget=StepBudget(0, 0, 0, 0, 0), prediction=mock.Mock(growth=1))
    for left, repeats in ((10, 1), (100, 4)):  # of the 100 that a call saves
        calls = EarlierCalls(stashes)
        for number in range(4):
            stashes.kept_bytes.return_value = left * bool(number)
            calls.begin_call("encoder")
            calls.make_room("encoder", decision)
            stashes.kept_bytes.return_value = 100
            calls.end_call()
        assert calls.end_step() == {"encoder": repeats}


@pytest.mark.slow
def test_parts_of_the_model_called_one_by_one_under_autocast_with_loss_scaling():
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20)
        for inputs, targets in map(pairs, range(3)):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                for part in model:
                    inputs = part(inputs)
            scaler.scale(F.mse_loss(inputs.float(), targets)).backward()
            scaler.step(optimizer)
            scaler.update()
            yield scaler.get_scale()

    def fused(weights):
        return torch.optim.AdamW(weights, fused=True)

    assert_same_loop(perceptron, loop, HOSTED, fused)


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        *("auxiliary_loss", "counter", "batch_norm"),
        *map(thorough, ("tensor_hook", "weight_hook", "hidden_context", "batch_mean", "branch")),
    ],
)
def test_hostile_models(part):
    def loop(model, optimizer):
        for batch in map(hostile.batch_of, range(2)):
            optimizer.zero_grad()
            (loss := hostile.loss_fn(model, batch)).backward()
            optimizer.step()
            yield loss

    assert_same_loop(lambda: hostile.Model([part]), loop, HOSTED | c.ROW_TILES, tolerance=2e-4)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_the_models_own_checkpointing_is_taken_over_and_left_on():
    (model := transformer("llama")).gradient_checkpointing_enable()
    snugfit.nn.limit(model, optimizer=c.SGD(model.parameters()))
    loss, calls = model(**text()).loss, []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    loss.backward()
    assert (calls, model.model.layers[0].gradient_checkpointing) == ([], True)


def test_a_copy_and_a_pickle_are_plain_and_a_second_limit_replaces_the_first(capsys):
    model, inputs = perceptron(), pairs()[0]
    for limit in ("1MB", "+1GB"):
        snugfit.nn.limit(model, limit, optimizer=c.SGD(model.parameters()))
    expected = model(inputs)
    assert "The plain step fits" in capsys.readouterr().err
    torch.save(model, file := io.BytesIO())
    assert b"snugfit" not in file.getvalue()
    assert copy.deepcopy(model)(inputs).equal(expected)
    assert not capsys.readouterr().err


def test_what_is_not_supported_is_refused_by_name():
    model = perceptron()
    with pytest.raises(snugfit.InputError, match="does not work with DataParallel"):
        snugfit.nn.limit(nn.DataParallel(model), optimizer=c.SGD(model.parameters()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::bitsandbytes")
@pytest.mark.parametrize("bits", [4, 8])
def test_lora_on_quantised_weights_with_an_optimizer_of_8_bits(tmp_path, capsys, bits):
    import bitsandbytes
    import peft
    import transformers

    transformer("llama").save_pretrained(tmp_path)

    def quantised():
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        model = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu"
        )
        lora = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora).train()

    def loop(model, optimizer):
        for batch in map(text, range(2)):
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            yield from (each.grad for each in optimizer.param_groups[0]["params"])
            optimizer.step()
            yield loss

    assert_same_loop(
        quantised, loop, c.CHECKPOINTED | c.OFFLOADED | c.FROZEN, bitsandbytes.optim.AdamW8bit
    )
    told = capsys.readouterr().err
    assert "checkpointing of" in told
    assert "could not be traced" not in told


@pytest.mark.slow
def test_a_decoding_cache_carries_the_context_from_one_call_to_the_next():
    def loop(model, optimizer):
        first, second = text()["input_ids"].chunk(2, 1)
        cache = next(x for x in model(first).values() if not isinstance(x, torch.Tensor))
        (loss := model(second, cache, labels=second).loss).backward()
        optimizer.step()
        yield loss

    assert_same_loop(lambda: transformer("gpt2"), loop, HOSTED)


class Keeping(Block):
    """It keeps a term for the loop's loss, or mixes rows by a factor that starts at 0."""

    keeps, mix = False, 0.0

    def forward(self, x, positions):
        if self.keeps:
            self.penalty = self.mlp[0].weight.square().sum()
        return super().forward(x.lerp(x.flip(0), self.mix), positions)


@pytest.mark.parametrize("change", [{"keeps": True}, {"mix": 0.4}])
def test_what_a_tiled_block_begins_to_do_for_the_loop_is_kept(change):
    def tower():
        (model := Tower()).blocks[0] = Keeping()
        return model

    def loop(model, optimizer):
        for settings in ({}, change):
            vars(model.blocks[0]).update(settings)
            optimizer.zero_grad()
            loss = model(_pairs(8)[0])[:, 0].sum() + getattr(model.blocks[0], "penalty", 0)
            loss.backward()
            optimizer.step()
            yield loss

    assert_same_loop(tower, loop, c.ROW_TILES)


def test_a_second_derivative_through_tiles_fails_once_and_then_is_right():
    def loop(model, optimizer):
        inputs = _pairs(8)[0].requires_grad_()

        def slope():
            return torch.autograd.grad(model(inputs)[:, 0].sum(), inputs, create_graph=True)[0]

        if "_compiled_call_impl" in vars(model):
            with pytest.raises(Exception, match=r"(?s)gradient of a gradient.*repeat the step"):
                slope()
        (penalty := slope().square().sum()).backward()
        optimizer.step()
        yield penalty

    assert_same_loop(Tower, loop, c.CACHED)


@pytest.mark.slow
def test_lazy_logits_are_never_those_of_a_later_state():
    batch, model = text(), Tagger()
    expected = model(batch["input_ids"])[::2].contiguous()
    with c.forcing(c.CHUNKED):
        snugfit.nn.limit(model, optimizer=c.SGD(model.parameters()))
        first, second, third = (model(batch["input_ids"]) for _ in range(3))
    _cross_entropy(first, batch["labels"])
    with pytest.raises(snugfit.InputError, match="after the loss was taken"):
        first.register_hook(print)
    copied = second[::2].contiguous()
    second /= 10
    torch.testing.assert_close(copied.clone(), expected)
    with torch.no_grad():
        model.head.bias += 1
    with pytest.raises(snugfit.InputError, match="changed in place"):
        third.max()
